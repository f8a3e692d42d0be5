"""Tables whose rows name their own languages, in one column such as WMT's `lp`, or in two."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from transformer.corpora.languages import ROLES, Languages, Pair, Unlabelled, means

Cells = Sequence[str] | Mapping[int, str]

_HEADINGS = (
    [r"lp|lang(uage)?[ _-]?pair"],
    [rf"({'|'.join(roles)})[ _-]?lang(uage)?" for roles in ROLES.values()],
)
_TAG = r"[a-z]{2,3}(?:[-_](?:[A-Z][a-z]{3}|[A-Z]{2}|\d{3}))*"
_DIRECTIONS = (re.compile(rf"({_TAG})[-_2]({_TAG})"), re.compile(r"(\w+)-(\w+)"))


class RowLanguages(NamedTuple):
    columns: tuple[int, ...]
    asked: Languages  # An empty side may be in any language.
    may_turn: bool = True
    has_source: bool = True

    def of(self, row: Cells) -> tuple[str, ...]:
        """The row's two languages, or nothing if it does not say."""
        codes = tuple(row[column].strip() for column in self.columns)
        return _split(codes[0]) if len(codes) == 1 else codes

    def directed(self, pair: Pair, row: Cells) -> Pair | None:
        if (codes := self.of(row)) and not _serves(codes, self.asked):
            if not (self.may_turn and _serves(codes[::-1], self.asked)):
                return None
            pair = pair[1], pair[0]
        return pair if self.has_source else ("", pair[1])


def find_code_columns(names: Sequence[str]) -> tuple[int, ...]:
    for patterns in _HEADINGS:
        found = [[i for i, name in enumerate(names) if re.fullmatch(one, name.strip().lower())] for one in patterns]
        if all(found):
            return tuple(indices[0] for indices in found)
    return ()


def row_languages(columns: tuple[int, ...], sides: Sequence[str], languages: Languages) -> RowLanguages | None:
    """`sides` names the columns that are read. One that was asked for by its name is read in any language."""
    if not columns:
        return None
    if isinstance(languages, Unlabelled):
        return RowLanguages(columns, languages)
    asked = Languages(
        *(
            wanted if name and not means(name, wanted) and wanted not in roles else ""
            for name, wanted, roles in zip(sides, languages, ROLES.values(), strict=True)
        )
    )
    return RowLanguages(columns, asked, asked == languages and all(sides), bool(languages.source))


@functools.lru_cache(4096)
def _split(direction: str) -> tuple[str, ...]:
    return next((match.groups() for one in _DIRECTIONS if (match := one.fullmatch(direction))), ())


@functools.lru_cache(4096)
def _serves(codes: tuple[str, ...], asked: Languages) -> bool:
    return all(not wanted or means(code, wanted) for code, wanted in zip(codes, asked, strict=True))
