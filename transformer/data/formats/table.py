"""TSV and CSV, as people and spreadsheets save them."""

import collections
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
    """The one that reveals a header, or else the one that splits the rows most like a table."""
    lines = list(itertools.islice(filter(str.strip, read_lines(file)), _SAMPLE_LINES))
    is_declared_table = plain_name(file).suffix in (".csv", ".tsv")

    def merit(delimiter: str) -> tuple[float, ...]:
        try:
            rows, parses = list(quoted_rows(lines, delimiter, file)), True
        except UserError:
            rows, parses = list(plain_rows(lines, delimiter)), False
        if _find_header(rows, languages, file):
            return (3,)
        width = _usual_width(rows)
        # Prose has commas too, so without a header only a file that calls itself a table may be split at them.
        if width == 1 or not (is_declared_table or delimiter == "\t"):
            return (0,)
        if delimiter == "\t":
            return (2,)
        is_punctuation = sum(line.count(f"{delimiter} ") * 2 - line.count(delimiter) for line in lines) > 0
        return 1, parses, not is_punctuation, sum(len(cells) == width for _, cells in rows) / len(rows)

    if not lines:
        return "\t"
    merits = {delimiter: merit(delimiter) for delimiter in _DELIMITERS}
    best = max(merits, key=merits.__getitem__)
    if merits[best] == (0,) and languages.source:
        raise UserError(
            f"{file} has only one column, but a pair needs two, separated by a tab or in a .csv file. "
            f"For one file a language, such as train.{languages.source} and train.{languages.target}, "
            "name only what they share: train."
        )
    return best


def _lay_out(sample: list[Row], languages: Languages, file: File) -> tuple[int, int, Columns]:
    """The first row of data, the number of columns, and the two to read."""
    if found := _find_header(sample, languages, file):
        index, columns = found
        return index + 1, len(sample[index][1]), columns
    width = _usual_width(sample)
    # A title is a row with a single cell of text above the table.
    start = next((index for index, (_, cells) in enumerate(sample) if sum(map(bool, cells)) >= min(width, 2)), 0)
    if start:
        warn_once(f"{file}: the text above line {sample[start][0]} is skipped as a title.")
    if not all(side.isdecimal() for side in languages if side):
        return start, width, _first_columns(sample[start:], width, languages, file)
    if not all(1 <= int(side) <= width for side in languages if side):
        raise UserError(f"{file} has {width} columns, numbered from 1. Choose two with {flag('source')}.")
    return start, width, (int(languages.source) - 1 if languages.source else None, int(languages.target) - 1)


def _first_columns(rows: list[Row], width: int, languages: Languages, file: File) -> Columns:
    """For a table with no header of ours, unless it seems to have another header or a column of ids."""
    (number, cells), both_flags = rows[0], f"{flag('source')} and {flag('target')}"
    names = [cell.strip() for cell in cells if cell.strip()]
    if _is_header(names, languages):
        require_columns(names, languages, f"{file}, line {number},")
    if not languages.source:
        return None, 0
    columns = [["".join(row[column : column + 1]).strip() for _, row in rows] for column in range(width)]
    # Spreadsheets keep the empty columns to the left of a table.
    filled = [index for index, column in enumerate(columns) if any(column)]
    source, target = filled[:2] if len(filled) >= 2 else (0, 1)
    if len(filled) > 2 and len(rows) > 1 and any(all(map(str.isdecimal, columns[i][1:])) for i in (source, target)):
        raise UserError(
            f"{file} has no header for {languages.source} and {languages.target}, and one of its first two columns "
            f"holds only numbers. Give the names or numbers of the columns with {both_flags}."
        )
    warn_once(
        f"{file} has no header for {languages.source} and {languages.target}, so its first pair is "
        f"{columns[source][0][:40]!r} → {columns[target][0][:40]!r}. "
        f"For other columns, give their names or numbers with {both_flags}."
    )
    return source, target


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
    # As in "English sentence" and "German (DE)".
    words = [re.findall(r"\w{4,}", name) for name in names]
    mentions = [{i for i, cell in enumerate(words) if any(means(word, side) for word in cell)} for side in languages]
    return is_partly_ours or len(set(codes)) >= 2 or (all(mentions) and mentions[0] != mentions[1])


def _has_text(row: Row) -> bool:
    return any(cell.strip() for cell in row[1])


def _usual_width(rows: list[Row]) -> int:
    widths = collections.Counter(len(cells) for _, cells in rows)
    # Among equally common widths, a lone cell is a title and extra cells are stray delimiters.
    return max(widths, key=lambda width: (widths[width], width > 1, -width))
