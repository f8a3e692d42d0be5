"""TMX translation memories."""

from collections.abc import Iterator
from typing import Any

from transformer.data.formats.columns import require_columns
from transformer.data.formats.markup import elements, sentence
from transformer.data.languages import Languages, Pair, find_label
from transformer.data.text import File

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
# These hold the original document's formatting codes. Others, such as <hi>, hold text.
_CODES = ("bpt", "ept", "it", "ph", "ut")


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
