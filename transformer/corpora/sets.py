"""Validation and test text. Each named set is scored apart, and so is each of its directions."""

from collections.abc import Sequence
from typing import NamedTuple

from transformer.corpora.corpus import Corpus, is_blank
from transformer.corpora.languages import Languages, Record
from transformer.errors import UserError


class TextSet(NamedTuple):
    name: str  # Empty if it is the only one.
    languages: Languages
    records: list[Record]


def read_set(name: str, corpora: Sequence[Corpus], place: str) -> list[TextSet]:
    """One for each direction that has text. Every pair is kept, exactly as written."""
    by_direction: dict[Languages, list[Record]] = {}
    for corpus in corpora:
        by_direction.setdefault(corpus.languages, []).extend(corpus.examples())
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
