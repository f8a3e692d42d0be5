"""Finds the sentences in a table that does not name its columns, among scores, ids, addresses and language codes."""

import posixpath
import re
from typing import NamedTuple

from transformer.console import warn_once
from transformer.corpora.formats.columns import require_columns
from transformer.corpora.formats.headers import is_header, names_in
from transformer.corpora.formats.row_languages import RowLanguages
from transformer.corpora.formats.rows import Row, code_columns, column, is_category, is_label, is_text, usual_width
from transformer.corpora.formats.selection import Selection, require_field
from transformer.corpora.languages import AS_IT_STANDS, Languages, flag, is_language, means
from transformer.corpora.templates import SIDES, Templates
from transformer.errors import UserError


class Layout(NamedTuple):
    start: int  # The first row of data.
    width: int
    selection: Selection


def lay_out(sample: list[Row], languages: Languages, templates: Templates, place: object) -> Layout:
    width = usual_width(sample)
    start = _first_row_of_data(sample, width, place)
    if templates.columns or any(side.isdecimal() for side in languages):
        return Layout(start, width, _numbered(sample[start:], width, languages, templates, place))
    rows = sample[start:]
    codes = code_columns(rows, languages)
    if not codes and is_header(names := [name.strip() for name in names_in(rows) if name.strip()], languages):
        require_columns(names, languages, f"{place}, line {rows[0][0]},")
    if not codes and not languages.source:
        return Layout(start, width, Selection(None, 0))

    columns = [column([row for row in rows if len(row[1]) > 1] or rows, index) for index in range(width)]
    source, target, is_mined = _sentence_columns(columns, codes, languages, place)
    if codes:
        stated = RowLanguages(tuple(codes), languages, has_source=bool(languages.source))
        return Layout(start, width, Selection(source, target, row_languages=stated))
    if languages != AS_IT_STANDS:
        # Mined corpora follow their names. Plain lists often do not: PMIndia's hi-en has English first.
        if is_mined and (named := named_languages(place, languages)):
            source, target = ((source, target)[index or 0] for index in require_columns(named, languages, place))
        _show_first_pair(columns[source][0], columns[target][0], source < target, is_mined, languages, place)
    return Layout(start, width, Selection(source, target))


def named_directions(name: object) -> list[tuple[str, str]]:
    """What may be two languages in a file's name, as in WikiMatrix.de-en.tsv."""
    return re.findall(r"(?<![a-z])(?=([a-z]{2,3})[-_]([a-z]{2,3})(?![a-z]))", posixpath.basename(str(name)).lower())


def named_languages(name: object, asked: Languages) -> Languages | None:
    """Those two, if at least one is asked for."""

    def is_asked(code: str) -> bool:
        return any(means(code, side) for side in asked)

    pairs = [pair for pair in named_directions(name) if all(is_asked(code) or is_language(code) for code in pair)]
    best = max(pairs, key=lambda pair: sum(map(is_asked, pair)), default=())
    return Languages(*best) if any(map(is_asked, best)) else None


def is_named_backwards(name: object, asked: Languages) -> bool:
    named = named_languages(name, asked)
    return named is not None and means(named.source, asked.target) and means(named.target, asked.source)


def _first_row_of_data(sample: list[Row], width: int, place: object) -> int:
    """A title is a row with a single cell of text above the table. pandas numbers the columns that have no name."""
    if len(sample) > 1 and [cell for cell in sample[0][1] if cell] in (["0", "1"], ["0", "1", "2"]):
        return int(is_text(sample[1][1][-1:]))
    start = next((index for index, (_, cells) in enumerate(sample) if sum(map(bool, cells)) >= min(width, 2)), 0)
    if start:
        warn_once(f"{place}: the text above line {sample[start][0]} is skipped as a title.")
    return start


def _sentence_columns(
    columns: list[list[str]], codes: list[int], languages: Languages, place: object
) -> tuple[int, int, bool]:
    """The two, and whether other data comes before or between them, as in a mined corpus."""
    # Spreadsheets keep the empty columns to the left of a table.
    filled = [index for index, cells in enumerate(columns) if any(cells) and index not in codes]
    source, target = filled[:2] if len(filled) >= 2 else (0, 1)
    texts = [index for index in filled if is_text(columns[index][1:] or columns[index])]
    if len(filled) <= 2 or texts[:2] == [source, target]:
        if len(texts) > 2 and not _starts_with_a_pair([columns[index] for index in texts]):
            raise _ambiguous(columns, texts, languages, place)
        return source, target, False
    has_other_header = any(is_text(columns[index][:1]) for index in filled if index not in texts)
    sentences = [index for index in texts if not is_category(columns[index])]
    # In a task of the user's own, such as pinyin to characters, what looks like an id may be the text.
    is_own_task = languages != AS_IT_STANDS and not all(len(side) <= 3 or is_language(side) for side in languages)
    if len(sentences) > 2 or has_other_header or (is_own_task and columns[source][-1].isdecimal()):
        raise _ambiguous(columns, texts, languages, place)
    is_mined = len(sentences) == 2 and not is_own_task
    return (sentences[0], sentences[1], True) if is_mined else (source, target, False)


def _starts_with_a_pair(columns: list[list[str]]) -> bool:
    """Of three or more columns of text, the first two must be sentences, or words that no two sentences follow."""
    first, second, *others = map(is_label, columns)
    if first and second:
        return others.count(False) < 2
    has_other_header = all(is_label(cells[:1]) for cells in columns)
    return not (first or second or has_other_header)


def _show_first_pair(
    source: str, target: str, is_in_order: bool, is_mined: bool, languages: Languages, place: object
) -> None:
    doubt = "Its name has them the other way round. " if not is_mined and is_named_backwards(place, languages) else ""
    turned = Languages(*languages[::-1]) if is_in_order else languages
    warn_once(
        f"{place} has no header for {languages.source} and {languages.target}, so its first pair is "
        f"{source[:40]!r} → {target[:40]!r}. {doubt}To turn it round, add #{turned} to its name. "
        "For other columns, give their numbers as the languages."
    )


def _numbered(rows: list[Row], width: int, languages: Languages, templates: Templates, place: object) -> Selection:
    """Sides that have no number take the other columns in order, if just as many are left."""
    fields = {name: require_field(name, [str(n + 1) for n in range(width)], place) for name in templates.columns}
    wanted = {side: name for side, name in zip(SIDES, languages, strict=True) if name and templates.reads(side)}
    sides = {side: int(name) - 1 for side, name in wanted.items() if name.isdecimal()}
    unnumbered = [side for side in wanted if side not in sides]
    left = [
        index for index in range(width) if any(column(rows, index)) and index not in (*sides.values(), *fields.values())
    ]
    faulty = [side for side, index in sides.items() if not 0 <= index < width]
    if faulty := faulty or (unnumbered if len(left) != len(unnumbered) else []):
        raise UserError(
            f"{place} has no header, and {width} columns, numbered from 1. Give the number of the {faulty[0]}'s "
            f"with {flag(faulty[0])}, or in a template such as --{faulty[0]}_template='{{{width}}}'."
        )
    sides |= zip(unnumbered, left, strict=False)
    return Selection(sides.get("source"), sides.get("target"), templates, fields)


def _ambiguous(columns: list[list[str]], likely: list[int], languages: Languages, place: object) -> UserError:
    """The longest are the likeliest to be the sentences."""
    longest = sorted(range(len(columns)), key=lambda index: (index not in likely, -sum(map(len, columns[index]))))
    source, target = sorted(longest[:2])
    first_row = ", ".join(f"{index}: {cells[0][:25]!r}" for index, cells in enumerate(columns[:12], 1))
    return UserError(
        f"{place} has no header for {languages.source} and {languages.target}, and its sentences could be in several "
        f"columns. Its first row is {first_row}. Join columns with --source_template, or give the names or numbers of "
        f"two with {flag('source')} and {flag('target')}, "
        f"such as --source_language={source + 1} --target_language={target + 1}"
    )
