"""Excel's .xlsx."""

import datetime
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

from transformer.corpora.formats.headers import find_header
from transformer.corpora.formats.rows import SAMPLE_ROWS, Row, has_text
from transformer.corpora.formats.table import pairs_in
from transformer.corpora.languages import Languages, Pair
from transformer.corpora.templates import NO_TEMPLATES, Templates
from transformer.corpora.text import File, open_bytes
from transformer.errors import UserError


def read_workbook(file: File, languages: Languages, templates: Templates = NO_TEMPLATES) -> Iterator[Pair]:
    """Its only sheet with text, or else every sheet that has a header for these languages."""
    import openpyxl

    with open_bytes(file) as stream:
        with warnings.catch_warnings(action="ignore"):  # Of styles and extensions, which are not read.
            workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        samples = {sheet: list(itertools.islice(_rows(sheet), SAMPLE_ROWS)) for sheet in workbook.worksheets}
        filled = [sheet for sheet, sample in samples.items() if sample]
        chosen = [
            sheet
            for sheet in filled
            if len(filled) == 1 or find_header(samples[sheet], languages, templates, file) is not None
        ]
        if filled and not chosen:
            raise UserError(
                f"{file} has the sheets {', '.join(sheet.title for sheet in filled)}, and none has a header for "
                f"{', '.join(templates.columns) or languages}. Add one to each sheet of pairs, or save one sheet "
                "by itself."
            )
        for sheet in chosen:
            width = max(len(cells) for _, cells in samples[sheet])
            rows = ((number, (cells + [""] * width)[:width]) for number, cells in _rows(sheet))
            yield from pairs_in(rows, languages, templates, f"{file}, sheet {sheet.title}")


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # The stated ones are often wrong.
    rows = ((number, list(map(_text, cells))) for number, cells in enumerate(sheet.values, 1) if cells)
    return filter(has_text, rows)


def _text(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else unescape(str(value))
