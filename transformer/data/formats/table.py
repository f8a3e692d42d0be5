"""TSV and CSV, as people and spreadsheets save them."""

import collections
import contextlib
import itertools
import re
from collections.abc import Iterator

from transformer.console import warn_once
from transformer.data.formats.columns import Columns, find_columns, require_columns
from transformer.data.formats.rows import Row, is_quoted_tsv, plain_rows, quoted_rows
from transformer.data.languages import Languages, Pair, flag, is_language, means
from transformer.data.text import File, plain_name, read_lines
from transformer.errors import UserError

# Rarest in prose first, which settles a tie.
_DELIMITERS = "\t|;,"
_SAMPLE_LINES = 200
_MOST_TITLE_ROWS = 10


def read_table(file: File, languages: Languages) -> Iterator[Pair]:
    delimiter = _choose_delimiter(file, languages)
    if delimiter == "\t" and not is_quoted_tsv(read_lines(file)):
        rows = plain_rows(read_lines(file), delimiter)
    else:
        rows = quoted_rows(read_lines(file), delimiter, file)
    rows = filter(_has_text, rows)
    sample = list(itertools.islice(rows, _SAMPLE_LINES))
    if not sample:
        return
    start, width, (source, target) = _lay_out(sample, languages, file)
    header = sample[start - 1][1] if start else None
    for number, cells in itertools.chain(sample[start:], rows):
        if len(cells) > width and any(cell.strip() for cell in cells[width:]):
            raise UserError(
                f"{file}, line {number}: {len(cells)} cells in a table of {width} columns. "
                f"Put quotes around a sentence that holds {delimiter!r}."
            )
        if cells != header:  # Tables joined end to end repeat it.
            cells += [""] * (width - len(cells))
            yield "" if source is None else cells[source], cells[target]


def _choose_delimiter(file: File, languages: Languages) -> str:
    """The one that reveals a header, or else the one that gives most rows the same number of cells."""
    lines = list(itertools.islice(filter(str.strip, read_lines(file)), _SAMPLE_LINES))
    is_declared_table = plain_name(file).suffix in (".csv", ".tsv")

    def merit(delimiter: str) -> tuple[bool, float]:
        rows = list(plain_rows(lines, delimiter))
        with contextlib.suppress(UserError):  # Quotes that do not parse leave the plain split to be judged.
            rows = list(quoted_rows(lines, delimiter, file))
        if _find_header(rows, languages, file):
            return True, 1
        width = _usual_width(rows)
        # Prose has commas too, so without a header only a file that calls itself a table may be split at them.
        if width == 1 or not (is_declared_table or delimiter == "\t"):
            return False, 0
        return False, 1 if delimiter == "\t" else sum(len(cells) == width for _, cells in rows) / len(rows)

    if not lines:
        return "\t"
    merits = {delimiter: merit(delimiter) for delimiter in _DELIMITERS}
    best = max(merits, key=merits.__getitem__)
    if merits[best] == (False, 0) and languages.source:
        raise UserError(
            f"{file} has only one column, but a pair needs two, separated by a tab or in a .csv file. "
            f"For one file a language, such as train.{languages.source} and train.{languages.target}, "
            "name only what they share: train."
        )
    return best


def _lay_out(sample: list[Row], languages: Languages, file: File) -> tuple[int, int, Columns]:
    """The first row of data, the number of columns, and the two to read."""
    width = _usual_width(sample)
    if found := _find_header(sample, languages, file):
        index, columns = found
        return index + 1, len(sample[index][1]), columns

    # A title is a row with a single cell of text above the table.
    start = next((index for index, (_, cells) in enumerate(sample) if sum(map(bool, cells)) >= min(width, 2)), 0)
    number, cells = sample[start]
    if all(side.isdecimal() for side in languages if side):
        if not all(1 <= int(side) <= width for side in languages if side):
            raise UserError(f"{file} has {width} columns, numbered from 1. Choose two with {flag('source')}.")
        return start, width, (int(languages.source) - 1 if languages.source else None, int(languages.target) - 1)
    names = [cell.strip() for cell in cells if cell.strip()]
    if _is_header(names, languages):
        require_columns(names, languages, f"{file}, line {number},")
    elif all(re.fullmatch(r"\w+", name) for name in names) and any(" " in "".join(row) for _, row in sample[start:]):
        warn_once(
            f"{file}, line {number} ({', '.join(names)}) is read as a pair. "
            f"If it is a header, name its columns with {flag('source')} and {flag('target')}."
        )
    if not languages.source:
        return start, width, (None, 0)
    # Spreadsheets keep the empty columns to the left of a table.
    filled = [column for column in range(width) if any("".join(row[column : column + 1]) for _, row in sample[start:])]
    source, target = filled[:2] if len(filled) >= 2 else (0, 1)
    return start, width, (source, target)


def _find_header(rows: list[Row], languages: Languages, file: File) -> tuple[int, Columns] | None:
    for index, (number, cells) in enumerate(itertools.islice(filter(_has_text, rows), _MOST_TITLE_ROWS + 1)):
        if columns := find_columns(cells, languages, f"{file}, line {number}"):
            return index, columns
    return None


def _is_header(names: list[str], languages: Languages) -> bool:
    """Whether a row without both of our columns is a header all the same. "No" and "Hi" are sentences."""
    wanted = [name for name in (*languages, "source", "target") if name]
    is_partly_ours = any(means(name, want) for name in names for want in wanted) and " " not in "".join(names)
    codes = [name for name in names if (len(name) > 3 or not name.istitle()) and is_language(name)]
    return is_partly_ours or len(set(codes)) >= 2


def _has_text(row: Row) -> bool:
    return any(cell.strip() for cell in row[1])


def _usual_width(rows: list[Row]) -> int:
    widths = collections.Counter(len(cells) for _, cells in rows)
    # Among equally common widths, a lone cell is a title and extra cells are stray delimiters.
    return max(widths, key=lambda width: (widths[width], width > 1, -width))
