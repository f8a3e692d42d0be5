"""What outputs are scored against, and how references and other systems' outputs are read from files."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from transformer import storage
from transformer.corpora.files import find_file, of_sides
from transformer.corpora.formats.markup import read_wmt_xml
from transformer.corpora.formats.sgml import is_sgml
from transformer.corpora.languages import Languages, Record
from transformer.corpora.text import File, plain_name, read_lines
from transformer.errors import UserError
from transformer.storage import Location


@dataclasses.dataclass(frozen=True)
class References:
    """A sentence that lacks one of the further references has None there."""

    streams: Sequence[Sequence[Any]]  # One for each reference, as long as the text.
    language: str
    sources: Sequence[str] | None = None
    tokenize: str | None = None  # sacreBLEU's tokeniser, if not the language's usual one.

    @classmethod
    def of(cls, examples: Sequence[Record], language: str, tokenize: str | None = None) -> "References":
        sources, *streams = itertools.zip_longest(*examples)
        return cls([list(stream) for stream in streams], language, list(sources), tokenize)

    @property
    def first(self) -> Sequence[str]:
        return self.streams[0]

    def of_each(self) -> list[list[str]]:
        return [[one for one in row if one is not None] for row in zip(*self.streams, strict=True)]

    def among(self, indices: Sequence[int]) -> "References":
        streams = [[stream[index] for index in indices] for stream in self.streams]
        sources = self.sources and [self.sources[index] for index in indices]
        return dataclasses.replace(self, streams=streams, sources=sources)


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
        return [_lines(file)]
    return list(map(list, itertools.zip_longest(*read_wmt_xml(file, Languages("", language)))))[1:]


def read_system(path: Location, references: References, place: object) -> list[str]:
    """`place` is where the references came from."""
    lines = _lines(_file(path))
    _require_as_many(lines, path, references, place)
    return lines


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
