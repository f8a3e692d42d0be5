"""Picks the source and target among named columns."""

from collections.abc import Sequence

from transformer.data.languages import Languages, find_label, lacking

Columns = tuple[int | None, int]


def find_columns(names: Sequence[str], languages: Languages, place: object) -> Columns | None:
    """Both by language, or else both by the names `source` and `target`. One-sided text has no source column."""
    alternatives = [("source", "target")] if languages.source else [("", "target"), ("", "text")]
    for source_name, target_name in (languages, *alternatives):
        source = find_label(source_name, names, place, "source") if source_name else None
        target = find_label(target_name, names, place, "target")
        if target is not None and source != target and (source is not None or not source_name):
            return source, target
    return None


def require_columns(names: Sequence[str], languages: Languages, place: object) -> Columns:
    if columns := find_columns(names, languages, place):
        return columns
    if languages.source and all(
        find_label(name, names, place, "source") is None for name in (languages.source, "source")
    ):
        raise lacking(place, "source", languages.source, names)
    raise lacking(place, "target", languages.target, names)
