"""The values in a file of JSON Lines, or in one JSON document, within limits of size and depth."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from transformer.corpora.text import CHUNK, MAX_LINE, File, read_chunks, read_lines
from transformer.errors import UserError

MAX_NESTING = 100
# A document is loaded whole, unlike JSON Lines.
MAX_CHARACTERS = 50_000_000
MAX_CONTAINERS = 500_000
# Numbers stay as they are written: 1.50 is a sentence.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False)
_NEXT_BRACKET = re.compile(r'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+"?)*+([\[\]{}]|\Z)', re.DOTALL)


def read_values(file: File, longest_line: int = MAX_LINE, as_written: bool = True) -> Iterator[tuple[str, Any]]:
    """Each line's value, or each item of an array, after its place in the file. Numbers are text, if `as_written`."""
    decoder = _DECODER if as_written else json.JSONDecoder(strict=False)
    if _is_one_document(file):
        document = _parse(_whole(file), file, 1, decoder)
        values = document if isinstance(document, list) else [document]
        return ((f"record {number}", value) for number, value in enumerate(values, 1))
    lines = enumerate(read_lines(file, longest_line), 1)
    return (
        (f"line {number}", _parse(line.removeprefix("\ufeff"), file, number, decoder))
        for number, line in lines
        if line.strip()
    )


def _is_one_document(file: File) -> bool:
    """An array, an object over several lines, or a long line that no other follows."""
    chunks = filter(str.strip, read_chunks(file))
    first = next(chunks, "")
    if first.lstrip("\ufeff \t").startswith("["):
        return True
    if len(first) < CHUNK:
        return first.rstrip().endswith(("{", "[", ","))
    rest_of_line = itertools.islice(chunks, MAX_CHARACTERS // CHUNK)
    return not (any(chunk.endswith("\n") for chunk in rest_of_line) and any(chunks))


def _whole(file: File) -> str:
    text = io.StringIO(newline="")
    for chunk in read_chunks(file):
        text.write(chunk)
        if text.tell() > MAX_CHARACTERS:
            raise _too_large(file, f"{MAX_CHARACTERS:,} characters")
    return text.getvalue().lstrip("\ufeff")


def _parse(text: str, file: File, line: int, decoder: json.JSONDecoder) -> Any:
    if text.count("[") + text.count("{") > MAX_NESTING:
        _require_within_limits(text, file, line)
    try:
        return decoder.decode(text)
    except json.JSONDecodeError as error:
        place = f"line {line + error.lineno - 1}, column {error.colno}"
        raise UserError(f"{file}, {place}: not valid JSON ({error.msg}).") from None


def _require_within_limits(text: str, file: File, line: int) -> None:
    depth = containers = 0
    for match in _NEXT_BRACKET.finditer(text):
        opens = match[1] in ("[", "{")
        depth, containers = depth + (1 if opens else -1), containers + opens
        if depth < 0:
            return  # It has ended, or the decoder will name the fault.
        if depth > MAX_NESTING:
            raise UserError(f"{file}, line {line}: nested more than {MAX_NESTING} deep. A record needs two levels.")
        if containers > MAX_CONTAINERS:
            raise _too_large(file, f"{MAX_CONTAINERS:,} objects and arrays")


def _too_large(file: File, limit: str) -> UserError:
    return UserError(
        f"{file} is one JSON document of more than {limit}. Save it as JSON Lines, with one record a line and no "
        "limit on their number, as `jq -c '.[]'` does."
    )
