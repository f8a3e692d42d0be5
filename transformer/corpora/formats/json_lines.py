"""JSON Lines, or one JSON array: flat records, or with Hugging Face's `translation` field."""

import functools
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from transformer.corpora.formats.columns import find_columns, has_own_id, require_columns, without_id
from transformer.corpora.languages import Languages, Pair, find_label, means
from transformer.corpora.text import File, read_chunks, read_lines
from transformer.errors import UserError

MAX_NESTING = 100
# Numbers stay as they are written: 1.50 is a sentence.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False)
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]')
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_json(file: File, languages: Languages) -> Iterator[Pair]:
    """A record that lacks a language has a blank side, unless every record does."""
    keys_for = functools.lru_cache(256)(lambda names: find_columns(names, languages, file))
    seen: set[str] = set()
    has_pair = False
    # Decided for the whole file, or a record that lacks its Indonesian would give its id instead.
    skips_id = any(means(side, "id") for side in languages) and any(
        has_own_id(record) for _, record in _flat_records(file, languages)
    )
    for place, record in _flat_records(file, languages):
        names, values = without_id(record) if skips_id else tuple(record), list(record.values())
        if columns := keys_for(names):
            has_pair = True
            source, target = columns
            yield "" if source is None else _text(values[source], file, place), _text(values[target], file, place)
        else:
            seen.update(() if has_pair else names)
            found = (find_label(side, names, file, "source") if side else None for side in languages)
            source_text, target_text = ("" if key is None else _text(values[key], file, place) for key in found)
            yield source_text, target_text
    if seen and not has_pair:
        require_columns(sorted(seen), languages, file)


def _flat_records(file: File, languages: Languages) -> Iterator[tuple[str, dict[str, Any]]]:
    """A document with a list of records, such as a dialogue's turns, stands for those unless it is a pair itself."""
    for place, record in _records(file):
        if not isinstance(record, dict):
            raise UserError(f'{file}, {place}: expected an object such as {{"{languages.target}": "..."}}.')
        record = _flatten(record)
        lists = [one for one in record.values() if isinstance(one, list) and one and isinstance(one[0], dict)]
        is_document = len(lists) == 1 and not find_columns(list(record), languages, file)
        yield from ((place, _flatten(one)) for one in (lists[0] if is_document else [record]) if isinstance(one, dict))


def _flatten(record: dict[str, Any]) -> dict[str, Any]:
    for key, value in record.items():
        if key.lower() == "translation" and isinstance(value, dict):
            return value
    return record


def _records(file: File) -> Iterator[tuple[str, Any]]:
    first = next(filter(str.strip, read_chunks(file)), "").lstrip("\ufeff").strip()
    if first.startswith("[") or first == "{":
        document = _parse("".join(read_chunks(file)).lstrip("\ufeff"), file, 1)
        records = document if isinstance(document, list) else [document]
        return ((f"record {number}", record) for number, record in enumerate(records, 1))
    lines = enumerate(read_lines(file), 1)
    return (
        (f"line {number}", _parse(line.removeprefix("\ufeff"), file, number)) for number, line in lines if line.strip()
    )


def _parse(text: str, file: File, line: int) -> Any:
    if text.count("[") + text.count("{") > MAX_NESTING:
        steps = ((token[0] in "[{") - (token[0] in "]}") for token in _STRING_OR_BRACKET.finditer(text))
        if any(depth > MAX_NESTING for depth in itertools.accumulate(steps)):
            raise UserError(f"{file}, line {line}: nested more than {MAX_NESTING} deep. A record needs two levels.")
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        place = f"line {line + error.lineno - 1}, column {error.colno}"
        raise UserError(f"{file}, {place}: not valid JSON ({error.msg}).") from None


def _text(value: Any, file: File, place: str) -> str:
    if isinstance(value, list | dict):
        raise UserError(f"{file}, {place}: a sentence must be text, not a list or an object.")
    text = "" if value is None else json.dumps(value) if isinstance(value, bool) else value
    if _SURROGATE.search(text):
        raise UserError(f"{file}, {place}: holds half of a \\u escape pair, which is no character.")
    return text
