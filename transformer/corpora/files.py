"""Finds the files that a corpus name stands for, and the reader for them."""

import fnmatch
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from etils import epath

from transformer.corpora.archives import files_in, is_archive, members
from transformer.corpora.formats.aligned import read_aligned, read_one_sided
from transformer.corpora.formats.json_lines import read_json
from transformer.corpora.formats.markup import read_tmx, read_wmt_xml
from transformer.corpora.formats.parquet import read_parquet
from transformer.corpora.formats.sgml import is_sgml, read_sgml
from transformer.corpora.formats.table import OneColumn, read_table
from transformer.corpora.formats.workbook import read_workbook
from transformer.corpora.languages import Lacking, Languages, Record, flag, is_language, lacking, means
from transformer.corpora.layouts import LAYOUTS, USUAL_LAYOUTS, Group, groups_among, offer_two_files
from transformer.corpora.pipes import rereadable
from transformer.corpora.templates import NO_TEMPLATES, Templates
from transformer.corpora.text import File, first_text, plain_name
from transformer.errors import UserError

TABLES: dict[str, Callable[[File, Languages, Templates], Iterable[Record]]] = {
    ".csv": read_table,
    ".tsv": read_table,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
}
_MARKUP: dict[str, Callable[[File, Languages], Iterable[Record]]] = {".tmx": read_tmx, ".xml": read_wmt_xml}
READERS: dict[str, Callable[..., Iterable[Record]]] = {**TABLES, **_MARKUP}
_REMEDIES = {
    ".xls .ods .numbers": "Save it as .xlsx, CSV or TSV",
    ".doc .docx .pdf": "Save its table as CSV or TSV",
    ".7z .rar": "Unpack it",
    ".po .pot": "It is a gettext catalogue: convert it to TMX, as the Translate Toolkit's po2tmx does",
    ".xlf .xliff .sdlxliff .mqxliff": "It is XLIFF: export it as TMX from your translation tool",
    ".srt .vtt .ass": "It is subtitles, in one language: align them with their translation first, and save a TSV",
}
_UNREADABLE = {suffix: remedy for suffixes, remedy in _REMEDIES.items() for suffix in suffixes.split()}
_NOT_DATA = re.compile(r"[._].*|(readme|licen[cs]e|citation|info|dataset_infos?)(\..*)?")


class Reading(NamedTuple):
    """Files that are read together, and how."""

    files: list[File]
    read: Callable[[], Iterable[Record]]
    join: Callable[[Templates], Iterable[Record]] | None = None  # Only a table has columns to join.


def find_readings(path: epath.Path, languages: Languages) -> list[Reading]:
    """A file, else a prefix, else a folder, else a pattern of shards. Empty if nothing has that name."""
    if path.exists() and not path.is_dir():
        return [reading_of(rereadable(path), lambda: files_in(path.parent), languages)]
    neighbours = files_in(path.parent)
    if reading := _of_prefix(neighbours, path.name, languages, path):
        return [reading]
    if (inside := files_in(path)) or path.is_dir():
        return [_of_folder(inside, languages, path)]
    readings = (reading_of(file, lambda: neighbours, languages) for file in matching(path))
    return list(
        {tuple(map(str, reading.files)): reading for reading in readings}.values()
    )  # Each SGML file finds its twin.


def find_file(path: epath.Path) -> File | None:
    """On a disk, from a pipe or in an archive."""
    if path.exists():
        return None if path.is_dir() else rereadable(path)
    found = [file for file in files_in(path.parent) if file.name == path.name]
    return found[0] if len(found) == 1 else None


def find_prefixed(path: epath.Path, languages: Languages) -> list[File]:
    reading = _of_prefix(files_in(path.parent), path.name, languages, path)
    return reading.files if reading else []


def matching(pattern: epath.Path) -> list[File]:
    """A folder's name may be a pattern too, and ** stands for any number of folders."""
    found = (file for folder in _matching_folders(pattern.parent) for file in files_in(folder))
    return [file for file in found if fnmatch.fnmatchcase(file.name, pattern.name)]


def _matching_folders(pattern: epath.Path) -> list[epath.Path]:
    if not re.search(r"[*?[]", str(pattern)) or pattern.exists():
        return [pattern]
    found = [one for one in matching(pattern) if isinstance(one, epath.Path) and one.is_dir() and not is_hidden(one)]
    if pattern.name != "**":
        return found
    return [*_matching_folders(pattern.parent), *(below for one in found for below in _matching_folders(one / "**"))]


def files_below(folder: epath.Path) -> list[File]:
    """In order of name, with those in its folders and archives. Hidden folders are left out."""

    def within(entry: File) -> list[File]:
        if isinstance(entry, epath.Path) and entry.is_dir():
            return [] if is_hidden(entry) else files_below(entry)
        return members(entry) if is_archive(entry) else [entry]

    return [file for entry in files_in(folder) for file in within(entry)]


def is_hidden(file: File) -> bool:
    return file.name.startswith((".", "__MACOSX"))


def is_data(file: File) -> bool:
    return not _NOT_DATA.fullmatch(file.name.lower())


def of_sides(*files: File) -> Reading:
    """A source's file and a target's, or the target's alone."""
    for file in files:
        _require_readable(file)
    *sources, target = files
    if is_sgml(target) or (plain_name(target).suffix == ".xml" and first_text(target).startswith("<")):
        return Reading([*files], functools.partial(read_sgml, sources[0] if sources else None, target))
    return Reading([*files], functools.partial(read_aligned if sources else read_one_sided, *files))


def offer_near(path: epath.Path, languages: Languages) -> str:
    return offer_two_files(_plain_text(files_in(path.parent)), path.name, languages)


def reading_of(file: File, neighbours: Callable[[], Sequence[File]], languages: Languages) -> Reading:
    suffix = plain_name(file).suffix
    _require_readable(file)
    if is_archive(file):
        return _of_folder(members(file), languages, file)
    if is_sgml(file):
        prefixes = [group.prefix for group in groups_among([file], USUAL_LAYOUTS)]
        twins = [other for other in neighbours() if plain_name(other).suffix == suffix]
        if prefixes and (reading := _of_prefix(twins, prefixes[-1], languages, file)):
            return reading
        offer = offer_two_files(twins, file.name, languages)
        raise UserError(f"{file}: this markup comes as two files, such as test-src.en.sgm and test-ref.de.sgm.{offer}")
    if suffix in _MARKUP:
        return Reading([file], functools.partial(_MARKUP[suffix], file, languages))

    def read(templates: Templates = NO_TEMPLATES) -> Iterable[Record]:
        try:
            yield from TABLES.get(suffix, read_table)(file, languages, templates)
        except OneColumn as error:
            alike = [one for one in neighbours() if plain_name(one).suffix == suffix or suffix not in READERS]
            raise UserError(f"{error}{offer_two_files(alike, file.name, languages)}") from None

    is_plain_text = suffix not in READERS and not languages.source
    return Reading([file], functools.partial(read_one_sided, file) if is_plain_text else read, read)


def _of_prefix(files: Sequence[File], prefix: str, languages: Languages, place: object) -> Reading | None:
    text = _plain_text(files)
    every_layout = [[one for one in groups_among(text, [layout]) if one.prefix == prefix.lower()] for layout in LAYOUTS]
    for groups in every_layout:
        if reading := _the_one(groups, languages, place):
            return reading
    for group in (group for groups in every_layout for group in groups):
        if any(is_language(label) or label in map(str.lower, languages) for label in group.files):
            raise _lack_in(group, languages, place)
    return None


def _of_folder(files: Sequence[File], languages: Languages, place: object) -> Reading:
    """The one corpus in a folder or an archive, among its READMEs and metadata."""
    files = [file for file in files if is_data(file)]
    text = _plain_text(files)
    for layouts in (USUAL_LAYOUTS, LAYOUTS):
        # news-ref.eng-GB and news-ref.deu are references of news, and no corpus of their own.
        groups = [one for one in groups_among(text, layouts) if not re.search("[-._](src|ref)$", one.prefix)]
        if reading := _the_one(groups, languages, place):
            return reading
    if len(files) == 1 and not is_archive(files[0]):
        return reading_of(files[0], lambda: files, languages)
    for group in groups_among(text, LAYOUTS):
        if sum(map(is_language, group.files)) > 1:
            raise _lack_in(group, languages, place)
    names = ", ".join([str(file).removeprefix(f"{place}/") for file in files][:20]) or "no files"
    raise UserError(
        f"Found no corpus in {place}, which has: {names}. Name one of its files, as {place}/NAME, or set "
        f"{flag('source')} and {flag('target')} to the codes in their names.{offer_two_files(text, '', languages)}"
    )


def _the_one(groups: Sequence[Group], languages: Languages, place: object) -> Reading | None:
    whole = {tuple(map(str, sides)): (one, sides) for one in groups[::-1] if (sides := one.sides(languages, place))}
    if len(whole) > 1:
        names = sorted(f"{group.folder or place}/{group.prefix}" for group, _ in whole.values())
        raise UserError(f"{place} holds {len(names)} corpora. Name one of them: {', '.join(names[:20])}")
    return next((of_sides(*sides) for _, sides in whole.values()), None)


def _lack_in(group: Group, languages: Languages, place: object) -> Lacking:
    has_source = not languages.source or any(means(label, languages.source) for label in group.files)
    side = "target" if has_source else "source"
    return lacking(place, side, getattr(languages, side), group.files)


def _plain_text(files: Sequence[File]) -> list[File]:
    """Those that may hold one side of a corpus."""
    whole_corpora = READERS.keys() - {".xml"}
    return [
        file
        for file in files
        if plain_name(file).suffix not in whole_corpora
        and not (is_archive(file) or file.name.startswith(".") or file.name.lower().startswith("readme"))
    ]


def _require_readable(file: File) -> None:
    if remedy := _UNREADABLE.get(suffix := plain_name(file).suffix):
        raise UserError(f"{file}: {suffix} files cannot be read. {remedy}.")
