"""Picks the source and target among named columns, or among labelled files."""

import itertools
from collections.abc import Iterable, Sequence

from transformer.corpora.languages import ROLES, Languages, find_label, lacking, means

Columns = tuple[int | None, int]


def find_columns(names: Sequence[str], languages: Languages, place: object) -> Columns | None:
    """Both by language, or else both by their roles. One-sided text has no source column."""
    if languages.source:
        by_role = itertools.product(ROLES["source"], ROLES["target"])
    else:
        by_role = itertools.product([""], ["target", "text", *ROLES["target"]])
    for source_name, target_name in (languages, *by_role):
        source = _find(source_name, target_name, names, place, "source")
        target = _find(target_name, source_name, names, place, "target")
        if target is not None and source != target and (source is not None or not source_name):
            return source, target
    return None


def require_columns(names: Sequence[str], languages: Languages, place: object) -> Columns:
    if columns := find_columns(names, languages, place):
        return columns
    if languages.source and all(
        find_label(name, names, place, "source") is None for name in (languages.source, *ROLES["source"])
    ):
        raise lacking(place, "source", languages.source, names)
    raise lacking(place, "target", languages.target, names)


def has_own_id(names: Iterable[str]) -> bool:
    """Beside another name for Indonesian, "id" names the record and not that language."""
    return sum(means(name, "id") for name in names) > 1


def without_id(names: Iterable[str]) -> tuple[str, ...]:
    return tuple("" if name.strip().lower() == "id" else name for name in names)


def _find(wanted: str, other: str, names: Sequence[str], place: object, side: str) -> int | None:
    """Two names for one language are a fault only beside the other side's. Alone, they are a pair of words."""
    has_other = not other or any(means(name, other) for name in names)
    names = without_id(names) if has_own_id(names) else names
    return find_label(wanted, names, place, side) if wanted and has_other else None
