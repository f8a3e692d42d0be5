"""Finds the references in a table, which may also hold sources, ids and other columns."""

import contextlib
import itertools

from transformer.console import log
from transformer.corpora.files import READERS
from transformer.corpora.formats.table import OneColumn, read_table
from transformer.corpora.languages import AS_IT_STANDS, Lacking, Languages
from transformer.corpora.text import File, plain_name, read_lines
from transformer.errors import UserError

_SAMPLE_LINES = 200


def is_table(file: File) -> bool:
    """By its name, or by a tab between two texts in every line."""
    if plain_name(file).suffix in READERS.keys() - {".xml"}:
        return True
    lines = itertools.islice(filter(None, map(str.strip, read_lines(file))), _SAMPLE_LINES)
    has_tab = ["\t" in line for line in lines]
    return len(has_tab) > 1 and all(has_tab)


def targets_in(file: File, language: str) -> list[str]:
    """The column that `language` names, or else the second side of the table's pairs."""
    targets = _read(file, Languages("", language or "target"))
    if not _is_named(targets, file, language):
        try:
            targets = _read(file, AS_IT_STANDS)
        except OneColumn:
            pass
        except UserError:
            if language != "target":
                raise UserError(
                    f"Cannot tell which column of {file} has the references. "
                    "Give its name, or its number in a table with no header, with --target_language."
                ) from None
    if targets:
        log.info(f"{file} is a table. Its first reference is {targets[0][:60]!r}. --target_language picks the column.")
    return targets


def _is_named(targets: list[str], file: File, language: str) -> bool:
    """Asked for one side, a reader falls back on the column `text` or on the first, and either may be the source."""
    if language == "text" or language.isdecimal():
        return True
    with contextlib.suppress(Lacking):
        return targets != _read(file, Languages("", "target"))
    return True


def _read(file: File, languages: Languages) -> list[str]:
    return [record[1] for record in READERS.get(plain_name(file).suffix, read_table)(file, languages)]
