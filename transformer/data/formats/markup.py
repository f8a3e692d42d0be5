"""Streams XML safely. libxml2 refuses external entities, runaway expansion, and nesting deeper than 256."""

from collections.abc import Iterator
from typing import Any

from lxml import etree

from transformer.data.text import MAX_LINE, File, read_chunks
from transformer.errors import UserError


def elements(file: File, tag: str) -> Iterator[Any]:
    """Each complete element with this tag, in any namespace. It is freed when the next is asked for."""
    # The text is decoded already, and a declaration often names the encoding that the file had before it was saved.
    parser = etree.XMLPullParser(
        tag=f"{{*}}{tag}", encoding="utf-8", resolve_entities="internal", no_network=True, remove_comments=True
    )
    has_started = False
    try:
        for chunk in read_chunks(file):
            chunk = chunk if has_started else chunk.lstrip("\ufeff \t\r\n")
            has_started = has_started or bool(chunk)
            parser.feed(chunk.encode())
            for _, element in parser.read_events():
                yield element
                element.clear()
                while element.getprevious() is not None and element.getparent() is not None:
                    del element.getparent()[0]
        parser.close()
    except etree.XMLSyntaxError as error:
        cause = error.msg.rpartition(", line ")[0].strip() or error.msg
        raise UserError(f"{file}, line {error.lineno or 1}: not well-formed XML ({cause}).") from None


def sentence(text: str, file: File, line: int) -> str:
    """A segment's text, without the line breaks and indentation that only lay the markup out."""
    if len(text) > MAX_LINE:
        raise UserError(f"{file}, line {line}: a segment is longer than {MAX_LINE:,} characters.")
    if "\n" not in text:
        return text
    return " ".join(filter(None, (part.strip(" \t\r") for part in text.split("\n"))))
