"""WMT's XML test sets, used since 2021."""

from collections.abc import Iterator
from typing import Any

from transformer.console import warn_once
from transformer.data.formats.columns import require_columns
from transformer.data.formats.markup import elements, sentence
from transformer.data.languages import Languages, Pair, means
from transformer.data.text import File


def read_wmt_xml(file: File, languages: Languages) -> Iterator[Pair]:
    """Segments are matched by id. A document that lacks a language, as a test suite does, is left out."""
    seen: set[str] = set()
    has_pair = False
    for document in elements(file, "doc"):
        versions = [child for child in document if child.tag in ("src", "ref")]
        seen.update(version.get("lang", "") for version in versions)
        source, target = (_segments(versions, language, file) for language in languages)
        if target and (source or not languages.source):
            has_pair = True
            yield from ((source.get(key, ""), target.get(key, "")) for key in source | target)
    if not has_pair:
        require_columns(sorted(seen), languages, file)


def _segments(versions: list[Any], language: str, file: File) -> dict[str, str]:
    matches = [version for version in versions if language and means(version.get("lang", ""), language)]
    if len(matches) > 1:
        warn_once(f"{file} has several references in {language}. The first of each document is used.")
    segments = matches[0].iter("seg") if matches else ()
    return {
        segment.get("id", str(index)): sentence("".join(segment.itertext()), file, segment.sourceline)
        for index, segment in enumerate(segments, 1)
    }
