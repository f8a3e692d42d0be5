"""From a file, compressed or not, to lines of text."""

import codecs
import contextlib
import dataclasses
import io
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import IO, Any, TypeAlias

import chardet
from etils import epath
from xopen import xopen

from transformer.console import warn_once
from transformer.errors import UserError, one_line

MAX_LINE = 1_000_000  # Characters.
MAX_BLANK_LINES = 2_000_000  # More than the empty rows that a spreadsheet can save.
CHUNK = 1 << 16  # Characters.
_BLANKS = ' \t\r\n,;|"'  # An empty row keeps its delimiters.
_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_DETECTION_BYTES = 200_000
# Plain ASCII can look like these, and no corpus is saved in them.
_NEVER = ("utf-7", "hz", "iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "iso2022_kr")


@dataclasses.dataclass(frozen=True)
class HeldFile:
    """What is read like a file but has no path of its own: an archive's member, or what came from a pipe."""

    name: str
    place: str
    opener: Callable[[], contextlib.AbstractContextManager[IO[bytes]]]
    size_and_stamp: tuple[int, int] = (0, 0)  # The stamp changes with the content.

    def open(self, mode: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        return self.opener()

    def __str__(self) -> str:
        return self.place


File: TypeAlias = epath.Path | HeldFile


def plain_name(file: File) -> PurePath:
    """The file's name in lower case, without its compression."""
    name = PurePath(file.name.lower())
    return name.with_suffix("") if name.suffix in _COMPRESSIONS else name


@contextlib.contextmanager
def open_bytes(file: File) -> Iterator[Any]:
    with explaining_damage(file), file.open("rb") as stored, xopen(stored, "rb", threads=0) as content:
        yield content


@contextlib.contextmanager
def explaining_damage(file: File) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UserError(f"Cannot read {file}: {error.strerror or 'no such file'}.") from None
    except Exception as error:  # Each decompressor has its own kind.
        raise UserError(
            f"Cannot read {file}: {one_line(error, 200)}. If it is damaged or cut short, fetch it again."
        ) from None


def decode(stream: IO[bytes], name: object) -> IO[str]:
    """Strictly decoded text. Lines end at LF alone, unless the file has only CRs, as old Mac files do."""
    buffered = io.BufferedReader(stream, _DETECTION_BYTES)  # type: ignore[type-var]
    head = buffered.peek()
    encoding = chardet.detect(
        head, encoding_era=chardet.EncodingEra.MODERN_WEB, exclude_encodings=_NEVER, no_match_encoding="utf-8"
    )["encoding"]
    # Only the head was seen, so "ascii" means UTF-8.
    encoding = "utf-8" if encoding in (None, "ascii") else encoding
    if not encoding.lower().startswith("utf"):
        if _is_damaged_utf8(head):
            encoding = "utf-8"  # So the bad line is refused. Any other encoding would garble the good ones.
        else:
            warn_once(f"{name} is not UTF-8, and is read as {encoding}. If letters look wrong, save it as UTF-8.")
    return io.TextIOWrapper(buffered, encoding, newline="\r" if b"\r" in head and b"\n" not in head else "\n")


def read_lines(file: File, longest: int = MAX_LINE) -> Iterator[str]:
    with open_bytes(file) as stream:
        yield from split_lines(decode(stream, file), file, longest)


def first_text(file: File) -> str:
    """Enough of the start to tell one kind of markup from another."""
    with open_bytes(file) as stream, contextlib.suppress(UnicodeDecodeError):
        return decode(stream, file).read(1000).lstrip("\ufeff \t\r\n")
    return ""


def split_lines(text: IO[str], name: object, longest: int = MAX_LINE) -> Iterator[str]:
    """Each line without its ending."""
    number = 0
    try:
        for number, line in enumerate(_pieces(text, longest + 3, name), 1):
            line = line.rstrip("\r\n") if len(line) <= longest + 2 else line
            if len(line) > longest:
                raise UserError(f"{name}, line {number}: longer than {longest:,} characters. Put one record a line.")
            if "\0" in line:
                raise UserError(f"{name}, line {number}: holds a NUL byte, so it is damaged or is not text.")
            yield line.removeprefix("\ufeff") if number == 1 else line
    except UnicodeDecodeError as error:
        raise _undecodable(error, name, number) from None


def read_chunks(file: File) -> Iterator[str]:
    """The text in pieces, for markup, where a whole document may be one line."""
    lines = 0
    with open_bytes(file) as stream:
        text = decode(stream, file)
        try:
            for chunk in _pieces(text, CHUNK, file):
                lines += chunk.endswith("\n")
                yield chunk
        except UnicodeDecodeError as error:
            raise _undecodable(error, file, lines) from None


def _pieces(text: IO[str], size: int, name: object) -> Iterator[str]:
    """Lines, cut at `size`. A small compressed file can hold more blank ones than anyone would wait for."""
    blank = 0
    for count, piece in enumerate(iter(lambda: text.readline(size), ""), 1):
        if not piece.lstrip(_BLANKS):
            blank += 1
            if blank > MAX_BLANK_LINES and blank > 0.99 * count:
                raise UserError(f"{name} has over {MAX_BLANK_LINES:,} blank lines, and little else. Take them out.")
        yield piece


def _is_damaged_utf8(head: bytes) -> bool:
    """Text in an old encoding forms valid UTF-8 only by chance, and far less often than it fails to."""
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(head)
    invalid = text.count("\ufffd") - head.count("\ufffd".encode())
    return 0 < invalid <= sum(not letter.isascii() for letter in text) - invalid


def _undecodable(error: UnicodeDecodeError, name: object, lines_read: int) -> UserError:
    line = lines_read + 1 + error.object[: error.start].decode(error.encoding, "ignore").count("\n")
    return UserError(
        f"{name}, line {line}: not valid {error.encoding} ({error.reason}). Mend it, or save the file as UTF-8."
    )
