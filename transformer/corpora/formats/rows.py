"""A table's rows, and what each column holds, judged by a sample of its cells."""

import collections
import csv
import re
from collections.abc import Iterable, Iterator, Sequence

from transformer.corpora.languages import Languages, is_language, means
from transformer.corpora.text import MAX_LINE
from transformer.errors import UserError

Row = tuple[int, list[str]]

SAMPLE_ROWS = 200
BARS = "|||"  # Word aligners' delimiter, with spaces around it.
_CELL = r'(?:"(?:[^"]++|"")*+"|[^"\t\n]*+)'
_SPREADSHEET_ROW = re.compile(rf"{_CELL}(?:\t{_CELL})*+")
# The csv module ends a row at a bare CR. Our lines never hold a NUL, so one can stand in for it.
_HIDDEN_CR = "\0"
CODE = re.compile(r"([a-z]{2,3}|[A-Z]{2,3})([-_]\w{2,8}){0,2}")  # "No" and "Hi" are sentences.
_NOT_TEXT = re.compile(
    r"""[-+]?\d*[.,]?\d+(e[-+]?\d+)?       # A score or a number
    | \w+://\S+ | ([\w-]+\.)+[a-z]{2,}     # An address
    | [0-9a-f]{8,}                         # A hash
    | [a-z][\w.:/\#-]*\d                   # An id, such as SNT.80188.1
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_LONGEST_NOT_TEXT = 500
_ONE_WORD = re.compile(r"\S{0,29}[^\s.!?。！？।]")


def has_text(row: Row) -> bool:
    return any(cell.strip() for cell in row[1])


def usual_width(rows: Iterable[Row]) -> int:
    widths = collections.Counter(len(cells) for _, cells in rows)
    # Among equally common widths, a lone cell is a title and extra cells are stray delimiters.
    return max(widths, key=lambda width: (widths[width], width > 1, -width))


def plain_rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """Quotes are ordinary text."""
    if delimiter == BARS:
        return ((number, [cell.strip(" ") for cell in line.split(BARS)]) for number, line in enumerate(lines, 1))
    return ((number, line.split(delimiter)) for number, line in enumerate(lines, 1))


def quoted_rows(lines: Iterable[str], delimiter: str, name: object) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    hidden = (line.replace("\r", _HIDDEN_CR) + "\n" for line in lines)
    reader = csv.reader(hidden, delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t")
    number = 1
    try:
        for cells in reader:
            yield number, [cell.replace(_HIDDEN_CR, "\r") for cell in cells]
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {number}: a quote is not closed properly ({error}). "
            'Enclose the cell in quotes, and write each quote inside it as "".'
        ) from None


def is_quoted_tsv(lines: Iterable[str]) -> bool:
    """Whether every cell with a quote is validly quoted, as a spreadsheet writes it and as plain text never is."""
    parts: list[str] = []
    quotes = size = widest_line = widest_joined = 0
    for line in lines:
        parts.append(line)
        quotes, size = quotes + line.count('"'), size + len(line) + 1
        if quotes % 2:
            if size > MAX_LINE:
                return False
            continue
        row = "\n".join(parts)
        if quotes and not _SPREADSHEET_ROW.fullmatch(row):
            return False
        if len(parts) == 1:
            widest_line = max(widest_line, row.count("\t"))
        else:
            widest_joined = max(widest_joined, row.count("\t"))
        parts, quotes, size = [], 0, 0
    # A quote that opens in one whole row and closes in another would make one row of twice the width.
    return not parts and widest_joined <= max(widest_line, 1)


def column(rows: Sequence[Row], index: int) -> list[str]:
    return ["".join(cells[index : index + 1]).strip() for _, cells in rows]


def is_text(cells: Sequence[str]) -> bool:
    cells = [cell for cell in cells if cell]
    others = sum(len(cell) < _LONGEST_NOT_TEXT and bool(_NOT_TEXT.fullmatch(cell)) for cell in cells)
    return others < 0.9 * len(cells)


def is_category(cells: Sequence[str]) -> bool:
    """A few short words, again and again."""
    return all(re.fullmatch(r"[!-~]{0,12}", cell) for cell in cells) and len(set(cells)) < 0.75 * len(cells)


def is_label(cells: Sequence[str]) -> bool:
    """Single words, or a few phrases again and again, and so hardly sentences."""
    cells = [cell for cell in cells if cell]
    is_repeated = len(cells) > 1 and len(set(cells)) <= max(1, len(cells) / 10)
    return is_repeated or sum(bool(_ONE_WORD.fullmatch(cell)) for cell in cells) >= 0.9 * len(cells)


def code_columns(rows: Sequence[Row], languages: Languages) -> list[int]:
    """The two in which the rows name the languages of its sentences, if the table has such."""
    if not rows or (width := usual_width(rows)) < 4:
        return []
    whole = [row for row in rows if sum(map(bool, row[1])) >= 4]
    matching = {index: list(filter(CODE.fullmatch, column(whole, index))) for index in range(width)}
    codes = {index: cells for index, cells in matching.items() if len(cells) > len(whole) / 2}
    certain = [
        index
        for index, (first, *_) in codes.items()
        if is_language(first) or any(means(first, wanted) for wanted in languages)
    ]
    if len(certain) == 2:
        return certain
    are_first = list(codes) == [0, 1] and all(map(is_category, codes.values()))
    return list(codes) if len(codes) == 2 and (certain or are_first) else []
