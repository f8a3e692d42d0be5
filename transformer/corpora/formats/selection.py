"""Which columns of a table are read, and how one of its rows becomes a pair."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from transformer.console import log, warn_once
from transformer.corpora.formats.columns import find_columns, find_side, require_columns
from transformer.corpora.formats.row_languages import Cells, RowLanguages, find_code_columns, row_languages
from transformer.corpora.languages import Lacking, Languages, Pair, flag, lacking, numbered
from transformer.corpora.preferences import Chosen, require_unlabelled
from transformer.corpora.templates import NO_TEMPLATES, SIDES, Templates
from transformer.errors import UserError

_MOST_NAMED = 20


class Selection(NamedTuple):
    source: int | None
    target: int | None
    templates: Templates = NO_TEMPLATES
    fields: Mapping[str, int] = {}  # The columns that the templates name.
    sequel: int | None = None  # A column that follows the source: the input of an instruction.
    row_languages: RowLanguages | None = None
    rejected: int | None = None  # Beside a target that is named `chosen`.

    @property
    def columns(self) -> list[int]:
        codes = self.row_languages.columns if self.row_languages else ()
        columns = (self.source, self.target, self.sequel, self.rejected, *self.fields.values(), *codes)
        return sorted({column for column in columns if column is not None})

    def pair(self, row: Cells) -> Pair | None:
        """None for a row in other languages."""
        pair: Pair | None
        pair = "" if self.source is None else row[self.source], "" if self.target is None else row[self.target]
        if self.sequel is not None and row[self.sequel].strip():
            pair = f"{pair[0]}\n\n{row[self.sequel]}", pair[1]
        if self.row_languages:
            pair = self.row_languages.directed(pair, row)
        if pair and self.fields:
            pair = self.templates.fill(pair, {name: row[index] for name, index in self.fields.items()})
        return (pair[0], Chosen(pair[1], row[self.rejected])) if pair and self.rejected is not None else pair


def select(names: Sequence[str], languages: Languages, templates: Templates, place: object) -> Selection:
    """Among named columns."""
    fields = {name: require_field(name, names, place) for name in templates.columns}
    codes = find_code_columns(names)
    if fields:
        source, target = (_require_side(names, languages, templates, side, place) for side in SIDES)
    else:
        # Where rows name their languages, even one-sided text may be in the source's column.
        both = codes and not languages.source and find_columns(names, languages._replace(source="source"), place)
        source, target = both or require_columns(names, languages, place)
    sides = ["" if index is None else names[index] for index in (source, target)]
    sequel = find_field("input", names) if sides[0].strip().casefold() == "instruction" else None
    sequel = None if templates.source or sequel in (target, *fields.values()) else sequel
    rejected = find_field("rejected", names) if languages.source and sides[1].strip().casefold() == "chosen" else None
    if languages.source and sides[1].strip().casefold() == "completion":
        require_unlabelled(names, languages, place)
    of_rows = row_languages(codes, sides, languages)
    of_rows = of_rows._replace(may_turn=False) if of_rows and rejected is not None else of_rows
    return Selection(source, target, templates, fields, sequel, of_rows, rejected)


def pairs_of(
    rows: Iterable[tuple[Selection, Cells, int | None]], languages: Languages, place: object
) -> Iterator[Pair]:
    """Each row's pair, with its line if it has one. Those in other languages are skipped and counted."""
    others, has_pair, skipped = set[str](), False, 0
    for selection, row, line in rows:
        if pair := selection.pair(row):
            has_pair = True
            yield numbered(pair, line)
        elif selection.row_languages:
            skipped += 1
            if len(others) < _MOST_NAMED:
                others.add("-".join(selection.row_languages.of(row))[:40])
    if skipped and not has_pair:
        raise Lacking(
            f"{place} has no rows in {languages}. It has: {', '.join(sorted(others))}. "
            f"Choose with {flag('source')} and {flag('target')}."
        )
    if skipped:
        warn_once(f"{place}: {skipped:,} rows are in other languages than {languages}, and are skipped.")


def find_field(name: str, names: Sequence[str]) -> int | None:
    """A template's column: by its name, in any case, or else by its number."""
    tidied = [one.strip().casefold() for one in names]
    if name in names or name.casefold() in tidied:
        return names.index(name) if name in names else tidied.index(name.casefold())
    return int(name) - 1 if name.isdecimal() and 1 <= int(name) <= len(names) else None


def require_field(name: str, names: Sequence[str], place: object) -> int:
    if (index := find_field(name, names)) is None:
        raise UserError(
            f"The template has {{{name}}}, but {place} has no such column. Its columns are: {_listed(names)}. "
            "Those of a file with no header are numbered from 1."
        )
    return index


def note_unread(names: Iterable[str], place: object) -> None:
    if listed := _listed(names):
        _note(
            f"{place}: these columns of text are not read: {listed}. "
            "--source_template (in a config, data.source_template) joins columns."
        )


@functools.cache
def _note(message: str) -> None:
    """Once, though a file is read in several passes."""
    log.info(message)


def _listed(names: Iterable[str]) -> str:
    names = [name.strip()[:40] for name in names if name.strip()]
    return ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)


def _require_side(
    names: Sequence[str], languages: Languages, templates: Templates, side: str, place: object
) -> int | None:
    wanted = getattr(languages, side)
    if not wanted or not templates.reads(side):
        return None
    if (index := find_side(names, languages, side, place)) is None:
        raise lacking(place, side, wanted, names)
    return index
