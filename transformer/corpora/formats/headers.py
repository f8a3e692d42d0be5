"""Tells a table's header from its title and its pairs."""

import re

from transformer.console import warn_once
from transformer.corpora.formats.columns import Columns, find_columns
from transformer.corpora.formats.rows import CODE, Row, code_columns, column, is_text
from transformer.corpora.formats.selection import find_field
from transformer.corpora.languages import ROLES, Languages, is_language, means
from transformer.corpora.templates import Templates

_MOST_TITLE_ROWS = 10
_OF_ROW_NUMBERS = ("id", "no")  # Or Indonesian and Norwegian.


def find_header(rows: list[Row], languages: Languages, templates: Templates, place: object) -> int | None:
    """Among rows with text: the index of the one that names our columns."""
    if named := [name for name in templates.columns if not name.isdecimal()]:
        counts = [sum(find_field(name, row[1]) is not None for name in named) for row in rows[: _MOST_TITLE_ROWS + 1]]
        return counts.index(max(counts)) if any(counts) else None
    codes = code_columns(rows, languages)
    title_rows = 0 if languages.target.isdecimal() else _MOST_TITLE_ROWS
    for index, (number, _) in enumerate(rows[: title_rows + 1]):
        columns = find_columns(names_in(rows[index:]), languages, f"{place}, line {number}")
        if columns and columns[1] not in codes and not _is_among_pairs(rows[: index + 1], columns):
            return index
    # A template may number one side's columns, and leave the header to name only the other's.
    sides = [side for side in languages if side and not side.isdecimal() and templates.columns and rows and not codes]
    return 0 if any(find_field(side, rows[0][1]) is not None for side in sides) else None


def names_in(rows: list[Row]) -> list[str]:
    """The first row's cells, but for one that heads row numbers and might be taken for a language."""

    def heads_numbers(index: int, name: str) -> bool:
        return name.strip().lower() in _OF_ROW_NUMBERS and any(below := column(rows[1:], index)) and not is_text(below)

    return ["" if heads_numbers(index, name) else name for index, name in enumerate(rows[0][1])]


def is_header(names: list[str], languages: Languages) -> bool:
    """Whether a row without both of our columns is a header all the same."""
    wanted = [name for name in (*languages, *ROLES["source"], *ROLES["target"], "prompt") if name]
    is_partly_ours = any(means(name, want) for name in names for want in wanted) and " " not in "".join(names)
    is_partly_ours = is_partly_ours or {"chosen", "rejected"} <= {name.lower() for name in names}
    codes = [name for name in names if (len(name) > 3 or not name.istitle()) and is_language(name)]
    # As in "English sentence" and "German (DE)".
    words = [re.findall(r"\w{4,}", name) for name in names]
    mentions = [{i for i, cell in enumerate(words) if any(means(word, side) for word in cell)} for side in languages]
    return is_partly_ours or len(set(codes)) >= 2 or (all(mentions) and mentions[0] != mentions[1])


def warn_of_a_wide_title(rows: list[Row], columns: tuple[int | None, int | None], place: object) -> None:
    if _could_be_a_pair(rows, columns):
        warn_once(
            f"{place}: line {rows[-1][0]} is read as the header, and the rows above it are skipped as a title. "
            "If all are pairs, add --source_language=1 --target_language=2."
        )


def _is_among_pairs(rows: list[Row], columns: Columns) -> bool:
    """A list may have "Source" and "Target" among its pairs. Then those above are sentences, or several words."""
    if not _could_be_a_pair(rows, columns):
        return False
    above = [[cell.strip() for cell in cells[:2]] for _, cells in rows[:-1]]
    has_sentences = any(all(re.search(r"\s.*\s|[.!?。！？।]$", cell) for cell in pair) for pair in above)
    return has_sentences or (len(above) >= 3 and not any(re.search(r"\d", "".join(pair)) for pair in above))


def _could_be_a_pair(rows: list[Row], columns: tuple[int | None, int | None]) -> bool:
    """The last row could, if it is words in the usual order, straight below full rows that have no labels."""
    *above, (number, names) = rows
    if not above or columns != (0, 1) or CODE.fullmatch(names[1].strip()) or above[-1][0] < number - 1:
        return False
    return all(len(cells) == len(names) and all(cells[:2]) and not cells[0].endswith(":") for _, cells in above)
