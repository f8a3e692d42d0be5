"""TSV and CSV, as people, spreadsheets and crawlers save them."""

import itertools
from collections.abc import Iterable, Iterator

from transformer.console import warn_once
from transformer.corpora.formats.columns import require_columns
from transformer.corpora.formats.headerless import Layout, lay_out
from transformer.corpora.formats.headers import find_header, names_in, warn_of_a_wide_title
from transformer.corpora.formats.rows import BARS, Row, has_text, is_quoted_tsv, plain_rows, quoted_rows, usual_width
from transformer.corpora.languages import Languages, Pair, lacking, means
from transformer.corpora.text import File, plain_name, read_lines
from transformer.errors import UserError

SAMPLE_ROWS = 200
# Rarest in prose first, which settles a tie.
_DELIMITERS = ("\t", BARS, "|", ";", ",")


class OneColumn(UserError):
    """It may be one side of a corpus."""


def read_table(file: File, languages: Languages) -> Iterator[Pair]:
    delimiter = _choose_delimiter(file, languages)
    if delimiter == BARS or (delimiter == "\t" and not is_quoted_tsv(_lines(file))):
        rows = plain_rows(_lines(file), delimiter)
    else:
        rows = quoted_rows(_lines(file), delimiter, file)
    yield from pairs_in(filter(has_text, rows), languages, file, delimiter)


def pairs_in(rows: Iterator[Row], languages: Languages, place: object, delimiter: str = "") -> Iterator[Pair]:
    if not (sample := list(itertools.islice(rows, SAMPLE_ROWS))):
        return
    if found := find_header(sample, languages, place):
        index, columns = found
        warn_of_a_wide_title(sample[: index + 1], columns, place)
        header, names = sample[index][1], names_in(sample[index:])
        layout = Layout(index + 1, len(header), columns)
    else:
        header, names, layout = [], [], lay_out(sample, languages, place)
    cells = _evened(itertools.chain(sample[layout.start :], rows), layout.width, place, delimiter)
    if layout.codes:
        yield from _by_their_codes(cells, layout, languages, place)
        return
    (source, target), words = layout.columns, _names(header)
    for row in cells:
        # Tables joined end to end repeat their header, and not always in one order.
        if words and row[target].strip().casefold() in words and _names(row) == words:
            usable = [cell if _names([cell]) <= _names(names) else "" for cell in row]
            source, target = require_columns(usable, languages, place)
        else:
            yield "" if source is None else row[source], row[target]


def _lines(file: File) -> Iterator[str]:
    return (line.removeprefix("\ufeff") for line in read_lines(file))  # Joined tables keep their marks.


def _names(cells: list[str]) -> set[str]:
    return {cell.strip().casefold() for cell in cells}


def _evened(rows: Iterable[Row], width: int, place: object, delimiter: str) -> Iterator[list[str]]:
    for number, cells in rows:
        if len(cells) > width and any(cell.strip() for cell in cells[width:]):
            remedy = "Take it out of" if delimiter == BARS else "Put quotes around"
            raise UserError(
                f"{place}, line {number}: {len(cells)} cells in a table of {width} columns. "
                f"{remedy} a sentence that holds {delimiter!r}."
            )
        yield cells + [""] * (width - len(cells))


def _by_their_codes(rows: Iterable[list[str]], layout: Layout, languages: Languages, place: object) -> Iterator[Pair]:
    """Each row names its own two languages."""
    seen, kept, skipped = set[str](), 0, 0
    for row in rows:
        codes, texts = ([row[column] for column in columns] for columns in (layout.codes, layout.texts))
        seen.update(codes)
        for source, target in ((0, 1), (1, 0)):
            if means(codes[target], languages.target) and (
                not languages.source or means(codes[source], languages.source)
            ):
                kept += 1
                yield texts[source] if languages.source else "", texts[target]
                break
        else:
            skipped += 1
    if not kept:
        require_columns(sorted(seen), languages, place)
        raise lacking(place, "target", str(languages), seen)
    if skipped:
        warn_once(f"{place}: {skipped:,} rows are in other languages than {languages}, and are skipped.")


def _choose_delimiter(file: File, languages: Languages) -> str:
    """The one that reveals a header, or else the one that splits the rows most like a table."""
    lines = list(itertools.islice(filter(str.strip, _lines(file)), SAMPLE_ROWS))
    is_declared_table = plain_name(file).suffix in (".csv", ".tsv")

    def merit(delimiter: str) -> tuple[float, ...]:
        try:
            parsed = plain_rows(lines, BARS) if delimiter == BARS else quoted_rows(lines, delimiter, file)
            rows, parses = list(parsed), True
        except UserError:
            rows, parses = list(plain_rows(lines, delimiter)), False
        if find_header(list(filter(has_text, rows)), languages, file):
            return (4,)
        width = usual_width(rows)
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
