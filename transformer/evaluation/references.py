"""What outputs are scored against, and how references and other systems' outputs are read from files."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from transformer import storage
from transformer.corpora.files import find_file, of_sides
from transformer.corpora.formats.markup import elements, read_wmt_xml
from transformer.corpora.formats.sgml import is_sgml
from transformer.corpora.languages import Languages, Record
from transformer.corpora.text import File, plain_name, read_lines
from transformer.errors import UserError
from transformer.evaluation.scripts import Writing, writing_of
from transformer.evaluation.tables import is_table, targets_in
from transformer.storage import Location


@dataclasses.dataclass(frozen=True)
class References:
    """A sentence that lacks one of the further references has None there."""

    streams: Sequence[Sequence[Any]]  # One for each reference, as long as the text. There may be none.
    language: str
    sources: Sequence[str] | None = None
    tokenize: str | None = None  # sacreBLEU's tokeniser, if not the language's usual one.
    part_of: "References | None" = dataclasses.field(default=None, repr=False, compare=False)

    @classmethod
    def of(cls, examples: Sequence[Record], language: str, tokenize: str | None = None) -> "References":
        sources, *streams = itertools.zip_longest(*examples)
        return cls([list(stream) for stream in streams], language, list(sources), tokenize)

    @property
    def first(self) -> Sequence[str]:
        return self.streams[0] if self.streams else ()

    @functools.cached_property
    def writing(self) -> Writing:
        """A part of a text is read as the whole is."""
        return self.part_of.writing if self.part_of else writing_of(self.first)

    def of_each(self) -> list[list[str]]:
        return [[one for one in row if one is not None] for row in zip(*self.streams, strict=True)]

    def among(self, indices: Sequence[int]) -> "References":
        streams = [[stream[index] for index in indices] for stream in self.streams]
        sources = self.sources and [self.sources[index] for index in indices]
        return dataclasses.replace(self, streams=streams, sources=sources, part_of=self)


def read_references(
    paths: Sequence[Location], language: str, source: Location | None = None, tokenize: str | None = None
) -> References:
    streams = [(path, stream) for path in paths for stream in reference_streams(path, language)]
    references = References([stream for _, stream in streams], language, tokenize=tokenize)
    for path, stream in streams:
        _require_as_many(stream, path, references, paths[0])
    return dataclasses.replace(references, sources=read_system(source, references, paths[0])) if source else references


def reference_streams(path: Location, language: str) -> list[list[Any]]:
    """WMT's XML may have several."""
    file = _file(path)
    if plain_name(file).suffix != ".xml" or is_sgml(file):
        return [targets_in(file, language) if is_table(file) else _lines(file)]
    language = language or _only_language(file)
    return list(map(list, itertools.zip_longest(*read_wmt_xml(file, Languages("", language)))))[1:]


def read_system(path: Location, references: References, place: object) -> list[str]:
    """`place` is where the references came from."""
    _require_as_many(lines := _column(path), path, references, place)
    return lines


def read_unreferenced(path: Location, language: str, source: Location | None) -> tuple[list[str], References]:
    """A system's outputs, with no more than their sources to score them against."""
    lines = _column(path)
    return lines, References([], language, read_system(source, References([lines], language), path) if source else None)


def _column(path: Location) -> list[str]:
    if is_table(file := _file(path)):
        raise UserError(f"{path} is a table. Give just its column of text, one sentence a line, in a .txt file.")
    return _lines(file)


def _only_language(file: File) -> str:
    found = {version.get("lang", "") for document in elements(file, "doc") for version in document.iterfind("ref")}
    if len(found) > 1:
        raise UserError(f"{file} has references in {', '.join(sorted(found))}. Choose with --target_language.")
    return "".join(found)


def _file(path: Location) -> File:
    return find_file(located := storage.locate(path)) or located


def _lines(file: File) -> list[str]:
    return [pair[1] for pair in of_sides(file).read()] if is_sgml(file) else list(read_lines(file))


def _require_as_many(lines: Sequence[object], path: Location, references: References, place: object) -> None:
    if len(lines) != len(references.first):
        raise UserError(
            f"{path} has {len(lines):,} lines but {place} has {len(references.first):,}. "
            "They must match line by line, blank lines included."
        )
