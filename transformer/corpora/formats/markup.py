"""XML: TMX translation memories, and WMT's test sets since 2021.

libxml2 streams them, and refuses external entities, runaway expansion, and nesting deeper than 256.
"""

from collections.abc import Iterator
from typing import Any

from lxml import etree

from transformer.corpora.formats.columns import require_columns
from transformer.corpora.languages import Languages, Pair, Record, find_label, means
from transformer.corpora.text import MAX_LINE, File, read_chunks
from transformer.errors import UserError

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
# These hold the original document's formatting codes. Others, such as <hi>, hold text.
_CODES = ("bpt", "ept", "it", "ph", "ut")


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


def read_tmx(file: File, languages: Languages) -> Iterator[Pair]:
    """A unit that lacks a language has a blank side, unless every unit does."""
    seen: set[str] = set()
    matched = {""}
    for unit in elements(file, "tu"):
        segments: dict[str, Any] = {}
        for variant in unit.iterfind("{*}tuv"):
            segments.setdefault(variant.get(_XML_LANG) or variant.get("lang", ""), variant.find("{*}seg"))
        labels, texts = list(segments), {"source": "", "target": ""}
        seen.update(labels)
        for side, wanted in languages._asdict().items():
            index = find_label(wanted, labels, f"{file}, line {unit.sourceline}", side) if wanted else None
            if index is not None and (segment := segments[labels[index]]) is not None:
                texts[side] = sentence(_text(segment), file, unit.sourceline)
                matched.add(wanted)
        yield texts["source"], texts["target"]
    if not matched.issuperset(languages):
        require_columns(sorted(seen), languages, file)


def _text(element: Any) -> str:
    def inner(child: Any) -> str:
        return _text(child) if isinstance(child.tag, str) and child.tag.rpartition("}")[2] not in _CODES else ""

    return (element.text or "") + "".join(inner(child) + (child.tail or "") for child in element)


def read_wmt_xml(file: File, languages: Languages) -> Iterator[Record]:
    """Segments are matched by id. A document that lacks a language, as a test suite does, is left out."""
    seen: set[str] = set()
    has_pair = False
    for document in elements(file, "doc"):
        versions = [child for child in document if child.tag in ("src", "ref")]
        seen.update(version.get("lang", "") for version in versions)
        sources, targets = (_in_language(versions, language, file) for language in languages)
        if targets and (sources or not languages.source):
            has_pair = True
            source, target, others = sources[0] if sources else {}, targets[0], targets[1:]
            for key in source | target:
                yield source.get(key, ""), target.get(key, ""), *(other[key] for other in others if other.get(key))
    if not seen:
        raise UserError(
            f"{file} is XML, but has no <doc> with a <src> or a <ref>, as WMT's test sets have. "
            "If it is TMX, end its name in .tmx. If it is XLIFF, export it as TMX from your translation tool."
        )
    if not has_pair:
        require_columns(sorted(seen), languages, file)


def _in_language(versions: list[Any], language: str, file: File) -> list[dict[str, str]]:
    matches = [version for version in versions if language and means(version.get("lang", ""), language)]
    return [segments for version in matches if (segments := _segments(version, file))]


def _segments(version: Any, file: File) -> dict[str, str]:
    return {
        segment.get("id", str(index)): sentence("".join(segment.itertext()), file, segment.sourceline)
        for index, segment in enumerate(version.iter("seg"), 1)
    }
