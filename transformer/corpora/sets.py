"""Validation and test text. Each named set is scored apart, and so is each of its directions."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from transformer.console import log
from transformer.corpora.corpus import Corpus, is_blank
from transformer.corpora.languages import Languages, Record
from transformer.errors import UserError


class TextSet(NamedTuple):
    name: str  # Empty if it is the only one.
    languages: Languages
    records: list[Record]


def first_set(sets: Sequence[TextSet]) -> list[TextSet]:
    """In each of its directions. It is the one that chooses the best checkpoint."""
    return [one for one in sets if one.name == sets[0].name]


def read_set(name: str, corpora: Sequence[Corpus], place: str) -> list[TextSet]:
    """One for each direction that has text. Every sentence is kept, exactly as written."""
    by_direction: dict[Languages, list[Record]] = {}
    for corpus in corpora:
        by_direction.setdefault(corpus.languages, []).extend(_records(corpus))
    sets = [
        TextSet(name, languages, records)
        for languages, records in by_direction.items()
        if not all(is_blank(example, bool(languages.source)) for example in records)
    ]
    if not sets:
        raise UserError(f"{place} holds no pairs. Name another corpus.")
    return sets


def with_references(records: Sequence[Record], references: Sequence[tuple[str, Sequence[str]]]) -> list[Record]:
    """Further references, each after its name. One that is the records' own target is not counted twice."""
    for name, lines in references:
        if len(lines) != len(records):
            raise UserError(f"{name} has {len(lines):,} lines, but the corpus has {len(records):,} pairs.")
    targets = [example[1] for example in records]
    further = [lines for _, lines in references if list(lines) != targets]
    return [(*example, *others) for example, *others in zip(records, *further, strict=True)]


def _records(corpus: Corpus) -> list[Record]:
    """Test sets repeat a sentence now and then. Only where most sources come in runs are those their references."""
    rows = list(corpus.examples())
    runs = [list(run) for _, run in itertools.groupby(rows, key=lambda row: row[0].strip() or object())]
    repeated = sum(len({row[1] for row in run}) > 1 for run in runs)
    if not repeated:
        return rows
    sources = sum(bool(run[0][0].strip()) for run in runs)
    found = f"{corpus.name}: {repeated:,} of its {sources:,} sources have several targets on consecutive rows"
    if 2 * repeated <= sources:
        log.info(f"{found}. That is not most, so each of the {len(rows):,} rows is a sentence of its own.")
        return rows
    log.info(f"{found}, so those are read as several references for one sentence.")
    return [_merged(run) for run in runs]


def _merged(run: list[Record]) -> Record:
    first, *others = [target for row in run for target in row[1:] if target.strip()] or [""]
    return run[0][0], first, *others
