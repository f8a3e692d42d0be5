"""TSV and CSV, as people, spreadsheets and crawlers save them."""

import itertools
from collections.abc import Iterable, Iterator

from transformer.corpora.formats.headerless import Layout, lay_out
from transformer.corpora.formats.headers import find_header, names_in, warn_of_a_wide_title
from transformer.corpora.formats.rows import (
    BARS,
    SAMPLE_ROWS,
    Row,
    column,
    has_text,
    is_quoted_tsv,
    is_text,
    plain_rows,
    quoted_rows,
    usual_width,
)
from transformer.corpora.formats.selection import Selection, note_unread, pairs_of, require_field, select
from transformer.corpora.languages import Languages, Pair
from transformer.corpora.templates import NO_TEMPLATES, Templates
from transformer.corpora.text import File, plain_name, read_lines
from transformer.errors import UserError

# Rarest in prose first, which settles a tie.
_DELIMITERS = ("\t", BARS, "|", ";", ",")


class OneColumn(UserError):
    """It may be one side of a corpus."""


def read_table(file: File, languages: Languages, templates: Templates = NO_TEMPLATES) -> Iterator[Pair]:
    delimiter = _choose_delimiter(file, languages, templates)
    if delimiter == BARS or (delimiter == "\t" and not is_quoted_tsv(_lines(file))):
        rows = plain_rows(_lines(file), delimiter)
    else:
        rows = quoted_rows(_lines(file), delimiter, file)
    yield from pairs_in(filter(has_text, rows), languages, templates, file, delimiter)


def pairs_in(
    rows: Iterator[Row], languages: Languages, templates: Templates, place: object, delimiter: str = ""
) -> Iterator[Pair]:
    if not (sample := list(itertools.islice(rows, SAMPLE_ROWS))):
        return
    if (index := find_header(sample, languages, templates, place)) is not None:
        header, names = sample[index][1], names_in(sample[index:])
        usable = [cell if cell.strip() in templates.columns else name for cell, name in zip(header, names, strict=True)]
        layout = Layout(index + 1, len(header), select(usable, languages, templates, place))
        warn_of_a_wide_title(sample[: index + 1], layout.selection[:2], place)
    else:
        first_row = next(cells for _, cells in sample if len(cells) == usual_width(sample))
        for name in templates.columns:
            require_field(name, first_row, place)
        header, usable, layout = [], [], lay_out(sample, languages, templates, place)
    labels, body = header or [str(n + 1) for n in range(layout.width)], sample[layout.start :]
    read = layout.selection.columns
    note_unread((label for n, label in enumerate(labels) if n not in read and is_text(column(body, n))), place)

    def selected() -> Iterator[tuple[Selection, list[str], int]]:
        selection, words = layout.selection, _names(header)
        for line, row in _evened(itertools.chain(body, rows), layout.width, place, delimiter):
            # Tables joined end to end repeat their header, and not always in one order.
            if words and row[read[0]].strip().casefold() in words and _names(row) == words:
                again = [cell if _names([cell]) <= _names(usable) else "" for cell in row]
                selection = select(again, languages, templates, place)
            else:
                yield selection, row, line

    yield from pairs_of(selected(), languages, place)


def _lines(file: File) -> Iterator[str]:
    return (line.removeprefix("\ufeff") for line in read_lines(file))  # Joined tables keep their marks.


def _names(cells: list[str]) -> set[str]:
    return {cell.strip().casefold() for cell in cells}


def _evened(rows: Iterable[Row], width: int, place: object, delimiter: str) -> Iterator[Row]:
    for number, cells in rows:
        if len(cells) > width and any(cell.strip() for cell in cells[width:]):
            remedy = "Take it out of" if delimiter == BARS else "Put quotes around"
            raise UserError(
                f"{place}, line {number}: {len(cells)} cells in a table of {width} columns. "
                f"{remedy} a sentence that holds {delimiter!r}."
            )
        yield number, cells + [""] * (width - len(cells))


def _choose_delimiter(file: File, languages: Languages, templates: Templates) -> str:
    """The one that reveals a header, or else the one that splits the rows most like a table."""
    lines = list(itertools.islice(filter(str.strip, _lines(file)), SAMPLE_ROWS))
    is_declared_table = plain_name(file).suffix in (".csv", ".tsv")

    def merit(delimiter: str) -> tuple[float, ...]:
        try:
            parsed = plain_rows(lines, BARS) if delimiter == BARS else quoted_rows(lines, delimiter, file)
            rows, parses = list(parsed), True
        except UserError:
            rows, parses = list(plain_rows(lines, delimiter)), False
        width = usual_width(rows)
        if find_header(list(filter(has_text, rows)), languages, templates, file) is not None:
            return (4,)
        if width > 1 and delimiter in ("\t", BARS):
            return (3 if delimiter == "\t" else 2,)
        # Prose has commas too, so without a header only a file that calls itself a table may be split at them.
        if width == 1 or not is_declared_table:
            return (0,)
        is_punctuation = sum(line.count(f"{delimiter} ") * 2 - line.count(delimiter) for line in lines) > 0
        return 1, parses, not is_punctuation, sum(len(cells) == width for _, cells in rows) / len(rows)

    if not lines:
        return "\t"
    merits = {delimiter: merit(delimiter) for delimiter in _DELIMITERS}
    best = max(merits, key=merits.__getitem__)
    if merits[best] == (0,) and languages.source:
        raise OneColumn(
            f"{file} has only one column, but a pair needs two, separated by a tab or in a .csv file. "
            f"For one file a language, such as train.{languages.source} and train.{languages.target}, "
            "name only what they share: train."
        )
    return best
