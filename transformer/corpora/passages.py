"""Running text as a stream of short passages, so that no document has to fit in memory."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from transformer.corpora.corpus import nfc
from transformer.corpora.text import File, read_chunks
from transformer.errors import UserError

Stream = Iterable[str | None]  # Pieces of text, with None after each document.

PASSAGE = 4096  # Characters.
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_BEFORE_THE_LAST_SPACE = re.compile(r".*\S(?= \S)|.*\S(?=\s)", re.DOTALL)


class Passage(NamedTuple):
    text: str
    starts: bool  # Its document.
    ends: bool


def read_plain(file: File, documents: str) -> Stream:
    """`documents` is file, paragraph or line. Whichever it is, a line with only an end token ends a document."""
    is_new_line, owed = True, ""  # A paragraph's last line break is not part of it.
    for number, chunk in enumerate(read_chunks(file)):
        if "\0" in chunk:
            raise UserError(f"{file} holds a NUL byte, so it is damaged or is not text.")
        text = (chunk if number else chunk.removeprefix("\ufeff")).rstrip("\r\n")
        ends_line = chunk[-1] in "\r\n"
        if is_new_line and ((bare := text.strip()) in _END_TOKENS or (documents == "paragraph" and not bare)):
            yield None
            owed = ""
        elif documents == "file":
            yield text + "\n" * ends_line
        else:
            yield owed + text
            owed = "\n" * (ends_line and documents == "paragraph")
            if ends_line and documents == "line":
                yield None
        is_new_line = ends_line
    yield None


def of_texts(texts: Iterable[str]) -> Stream:
    for text in texts:
        yield text
        yield None


def passages(stream: Stream) -> Iterator[Passage]:
    """In NFC, without blank documents. Where they are cut depends only on the document, and not on its format."""
    held, size, starts = list[str](), 0, True
    for piece in stream:
        if piece is None:
            if (text := "".join(held)).strip() or not starts:
                yield Passage(nfc(text), starts, True)
            held, size, starts = [], 0, True
            continue
        held.append(piece)
        if (size := size + len(piece)) >= 2 * PASSAGE:
            text, first = "".join(held), 0
            while len(text) - first >= 2 * PASSAGE:
                last = _cut(text, first)
                yield Passage(nfc(text[first:last]), starts, False)
                first, starts = last, False
            held, size = [text[first:]], len(text) - first


def whole_documents(parts: Iterable[Passage]) -> Iterator[str]:
    held = []
    for passage in parts:
        held.append(passage.text)
        if passage.ends:
            yield "".join(held)
            held = []


def _cut(text: str, first: int) -> int:
    """Before a space, where no token reaches across. A script without spaces is cut before a letter."""
    if found := _BEFORE_THE_LAST_SPACE.match(text, first + PASSAGE // 2, first + PASSAGE):
        return found.end()
    places = range(first + PASSAGE, first + PASSAGE // 2, -1)
    return next((place for place in places if not unicodedata.combining(text[place])), places[0])
