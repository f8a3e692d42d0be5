"""Picks the source and target among named columns, or among labelled files."""

import itertools
from collections.abc import Iterable, Sequence

from transformer.corpora.languages import ROLES, Languages, find_label, is_language, lacking, means
from transformer.corpora.preferences import PROMPTS

Columns = tuple[int | None, int]

# What tables call their sides: by role, and as Simple Transformers, Alpaca and TRL do.
_KNOWN_NAMES = (
    ROLES,
    {"source": ("input_text",), "target": ("target_text",)},
    {"source": ("instruction",), "target": ("output",)},
    {"source": PROMPTS, "target": ("chosen", "completion")},
)


def find_columns(names: Sequence[str], languages: Languages, place: object) -> Columns | None:
    """Both by language, or else both by their roles. One-sided text has no source column."""
    if languages.source:
        candidates = [_stand_ins(names, languages, side) for side in ROLES]
        by_role = [pair for sides in zip(*candidates, strict=True) for pair in itertools.product(*sides)]
        by_role.append((languages.source, "chosen"))
    else:
        by_role = [("", name) for name in ("target", "text", *ROLES["target"])]
    for source_name, target_name in (languages, *by_role):
        source = _find(source_name, target_name, names, place, "source")
        target = _find(target_name, source_name, names, place, "target")
        if target is not None and source != target and (source is not None or not source_name):
            return source, target
    return None


def find_side(names: Sequence[str], languages: Languages, side: str, place: object) -> int | None:
    """One side alone, where a template makes the other."""
    candidates = (getattr(languages, side), *(name for known in _KNOWN_NAMES for name in known[side]))
    found = (_find(name, "", names, place, side) for name in candidates)
    return next((index for index in found if index is not None), None)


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


def _stand_ins(names: Sequence[str], languages: Languages, side: str) -> list[Sequence[str]]:
    """The known names for a side, unless a column was asked for by its own name, such as original_target."""
    wanted = getattr(languages, side)
    is_column = len(wanted) > 3 and not is_language(wanted) and any(means(name, wanted) for name in names)
    return [[wanted] if is_column else known[side] for known in _KNOWN_NAMES]


def _find(wanted: str, other: str, names: Sequence[str], place: object, side: str) -> int | None:
    """Two names for one language are a fault only beside the other side's. Alone, they are a pair of words."""
    has_other = not other or any(means(name, other) for name in names)
    names = without_id(names) if has_own_id(names) else names
    return find_label(wanted, names, place, side) if wanted and has_other else None
