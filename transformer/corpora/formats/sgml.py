"""WMT's SGML test sets, used until 2020, and IWSLT's, which have the same tags in XML: one file a language."""

import collections
import re
from collections.abc import Iterator
from html.parser import HTMLParser

from transformer.corpora.formats.markup import sentence
from transformer.corpora.languages import Pair
from transformer.corpora.text import File, first_text, plain_name, read_lines
from transformer.errors import UserError

# These files do not escape text reliably, and an HTML parser would take "AT&T" or "x<y" for markup.
_BARE_AMPERSAND = re.compile(r"&(?!#\d+;|#x[0-9a-f]+;|[a-z]+;)", re.IGNORECASE)
_BARE_BRACKET = re.compile(r"<(?!/?(?:seg|doc)\b)", re.IGNORECASE)

Key = tuple[str, str]


def is_sgml(file: File) -> bool:
    suffix = plain_name(file).suffix
    return suffix in (".sgm", ".sgml") or (suffix == ".xml" and bool(re.search("<(src|ref)set", first_text(file))))


def read_sgml(source: File | None, target: File) -> Iterator[Pair]:
    """Segments are matched by document and id, so the files may order their documents differently."""
    targets = _segments(target)
    sources = dict.fromkeys(targets, "") if source is None else _segments(source)
    if unmatched := sources.keys() ^ targets.keys():
        document, segment = min(unmatched)
        raise UserError(
            f"{source} has {len(sources):,} segments and {target} has {len(targets):,}. "
            f"Only one of them has segment {segment} of the document {document!r}."
        )
    return ((sources[key], targets[key]) for key in sources)


def _segments(file: File) -> dict[Key, str]:
    parser = _SegmentParser(file)
    for line in read_lines(file):
        parser.feed(_BARE_BRACKET.sub("&lt;", _BARE_AMPERSAND.sub("&amp;", line)) + "\n")
    parser.close()
    parser.require_closed()
    if not parser.segments:
        raise UserError(f"{file} has no <seg>, so it is not one side of a test set as WMT and IWSLT write them.")
    return parser.segments


class _SegmentParser(HTMLParser):
    def __init__(self, file: File) -> None:
        super().__init__()
        self.file, self.document = file, ""
        self.segments: dict[Key, str] = {}
        self.repeats: collections.Counter[str] = collections.Counter()
        self.open_key: Key | None = None
        self.parts: list[str] = []
        self.first_line = 0

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.require_closed()
        if tag == "doc":
            name = dict(attrs).get("docid") or ""
            self.document = f"{name} ({self.repeats[name]})" if self.repeats[name] else name
            self.repeats[name] += 1
        else:
            self.open_key = (self.document, dict(attrs).get("id") or str(len(self.segments) + 1))
            self.parts, self.first_line = [], self.getpos()[0]
            if self.open_key in self.segments:
                raise UserError(f"{self.file}, line {self.first_line}: a second segment with id {self.open_key[1]}.")

    def handle_data(self, data: str) -> None:
        if self.open_key:
            self.parts.append(data)

    def handle_endtag(self, tag: str) -> None:
        if tag == "seg" and self.open_key:
            self.segments[self.open_key] = sentence("".join(self.parts), self.file, self.first_line).strip(" ")
            self.open_key = None

    def require_closed(self) -> None:
        if self.open_key:
            raise UserError(f"{self.file}, line {self.first_line}: this <seg> has no </seg>.")
