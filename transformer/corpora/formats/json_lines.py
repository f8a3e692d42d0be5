"""JSON records: flat, with Hugging Face's `translation` field, in lists or under their ids."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from transformer.corpora.conversations import as_a_pair, checked_text, find_turns
from transformer.corpora.formats.columns import find_columns, find_side, has_own_id, without_id
from transformer.corpora.formats.json_values import MAX_CHARACTERS, read_values
from transformer.corpora.formats.rows import SAMPLE_ROWS, is_text
from transformer.corpora.formats.selection import Selection, find_field, note_unread, pairs_of, require_field, select
from transformer.corpora.languages import Lacking, Languages, Pair, means, numbered
from transformer.corpora.preferences import is_beyond_a_table, read_record
from transformer.corpora.templates import NO_TEMPLATES, SIDES, Templates
from transformer.corpora.text import MAX_LINE, File
from transformer.errors import UserError

Fields = dict[str, Any]

_MOST_COLUMNS = 1000  # More keys than these are ids, which would be slow to match with languages.
_TURN_KEYS = ({"role", "content"}, {"from", "value"})


def read_json(file: File, languages: Languages, templates: Templates = NO_TEMPLATES) -> Iterator[Pair]:
    """A record that lacks a column is blank there, unless every record does."""
    values = read_values(file, MAX_LINE if languages.source else MAX_CHARACTERS)
    first = next(values, ("", None))[1]
    if isinstance(first, dict) and not templates.columns:
        if is_beyond_a_table(first, languages):
            return _whole_records(file, lambda value, place: read_record(value, languages, place))
        if languages.source and find_turns(first) is not None:
            return _whole_records(file, _conversation)
    return _pairs(file, languages, templates)


def _conversation(value: Any, place: str) -> Pair:
    return as_a_pair(find_turns(value) if isinstance(value, dict) else None, place)


def _whole_records(file: File, read: Callable[[Any, str], Pair]) -> Iterator[Pair]:
    for place, value in read_values(file):
        line = int(number) if (number := place.removeprefix("line ")).isdecimal() else None
        yield numbered(read(value, f"{file}, {place}"), line)


def _pairs(file: File, languages: Languages, templates: Templates) -> Iterator[Pair]:
    def records() -> Iterator[tuple[str, Fields]]:
        for place, value in read_values(file, MAX_LINE if languages.source else MAX_CHARACTERS):  # It may be a book.
            if not isinstance(value, dict):
                raise UserError(f'{file}, {place}: expected an object such as {{"{languages.target}": "..."}}.')
            yield from ((place, record) for record in _records_in(value, languages, templates, file))

    # Decided for the whole file, or a record that lacks its Indonesian would give its id instead.
    skips_id = any(means(side, "id") for side in languages) and any(has_own_id(record) for _, record in records())
    if templates.columns:
        _require_fields(records(), templates, file)

    @functools.lru_cache(256)
    def selection_for(keys: tuple[str, ...]) -> tuple[Selection, list[int], bool]:
        """With the columns that it reads, and whether the record has both sides."""
        names = [*(without_id(keys) if skips_id else keys)]
        names += [name for name in templates.columns if find_field(name, names) is None]
        try:
            selection, is_whole = select(names, languages, templates, file), True
        except Lacking:
            source, target = (
                find_side(names, languages, side, file) if getattr(languages, side) else None for side in SIDES
            )
            selection, is_whole = Selection(source, target if target != source else None), False
        return selection, selection.columns, is_whole

    def rows() -> Iterator[tuple[Selection, dict[int, str], int | None]]:
        stream, seen, has_pair = records(), set[str](), False
        sample = list(itertools.islice(stream, SAMPLE_ROWS))
        whole = [(one, selection_for(tuple(one))[1]) for _, one in sample if selection_for(tuple(one))[2]]
        note_unread(_unread(whole), file)
        for place, record in itertools.chain(sample, stream):
            selection, columns, is_whole = selection_for(tuple(record))
            if not (has_pair := has_pair or is_whole):
                seen.update(without_id(record) if skips_id else record)
            values, number = dict(enumerate(record.values())), place.removeprefix("line ")
            line = int(number) if number.isdecimal() else None
            yield selection, {index: _text(values.get(index), file, place) for index in columns}, line
        if seen and not has_pair:
            select(sorted(seen), languages, templates, file)

    yield from pairs_of(rows(), languages, file)


def _records_in(value: Fields, languages: Languages, templates: Templates, file: File) -> Iterator[Fields]:
    """What is not a record itself may hold them: in one list, as a dialogue its turns, or each under its id."""
    record = _flatten(value, templates)
    lists = [one for one in record.values() if isinstance(one, list) and one and isinstance(one[0], dict)]
    is_keyed = record and all(isinstance(one, dict) for one in record.values())
    inner = lists[0] if len(lists) == 1 else list(record.values()) if is_keyed else []
    if not inner or _has_our_columns(list(record)[:_MOST_COLUMNS], languages, templates, file):
        yield record
    elif any(inner[0].keys() >= keys for keys in _TURN_KEYS):
        raise UserError(
            f"{file} holds conversations. They are read as pairs, with a source language and no template of columns, "
            'from records that are all such as {"messages": [...]}.'
        )
    else:
        for one in inner:
            yield from _records_in(one, languages, templates, file) if isinstance(one, dict) else ()


def _has_our_columns(names: list[str], languages: Languages, templates: Templates, file: File) -> bool:
    named = [name for name in templates.columns if not name.isdecimal()]
    return any(find_field(name, names) is not None for name in named) or bool(find_columns(names, languages, file))


def _flatten(record: Fields, templates: Templates) -> Fields:
    """Beside `translation`, a field is read only for a template, since "id" there is not Indonesian."""
    for key, inner in record.items():
        if key.lower() == "translation" and isinstance(inner, dict):
            return {name: one for name, one in record.items() if name in templates.columns} | inner
    return record


def _require_fields(records: Iterator[tuple[str, Fields]], templates: Templates, file: File) -> None:
    """Before any pair is made, since a misspelt name would pass for a blank column."""
    keys: dict[str, None] = {}
    for _, record in records:
        if not keys.keys() >= record.keys():
            keys |= dict.fromkeys(record)
            if all(find_field(name, list(keys)) is not None for name in templates.columns):
                return
    for name in templates.columns:
        require_field(name, list(keys), file)


def _unread(records: Sequence[tuple[Fields, list[int]]]) -> list[str]:
    """The keys that hold text, apart from the columns that are read in each record."""
    cells: dict[str, list[str]] = {}
    for record, columns in records:
        for index, (key, value) in enumerate(record.items()):
            if index not in columns and isinstance(value, str):
                cells.setdefault(key, []).append(value)
    return [key for key, values in cells.items() if is_text(values)]


def _text(value: Any, file: File, place: str) -> str:
    if isinstance(value, list | dict):
        raise UserError(f"{file}, {place}: a sentence must be text, not a list or an object.")
    text = "" if value is None else json.dumps(value) if isinstance(value, bool) else value
    return checked_text(text, f"{file}, {place}") if not text.isascii() else text
