"""What a corpus name means."""

import dataclasses
import hashlib
import itertools
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from etils import epath

from transformer import storage
from transformer.corpora.download import SOURCES, Source, download
from transformer.corpora.files import Reading, find_file, find_readings, of_sides, offer_near
from transformer.corpora.formats.columns import require_columns
from transformer.corpora.formats.headerless import named_directions
from transformer.corpora.formats.huggingface import Dataset, read_dataset
from transformer.corpora.formats.tfds import read_tfds
from transformer.corpora.languages import AS_IT_STANDS, Lacking, Languages, Pair, Record, flag
from transformer.corpora.names import listed_names, resolve_name, stated_languages, ways_to_split
from transformer.corpora.text import File, explaining_damage, plain_name
from transformer.corpora.toy import read_toy
from transformer.errors import UserError


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Pairs that can be read many times. The fingerprint changes when they do, and is found without parsing them."""

    name: str
    languages: Languages
    examples: Callable[[], Iterable[Record]]
    fingerprint: Callable[[], object]
    weight: float = 1.0
    is_synthetic: bool = False

    def as_written(self) -> Iterator[Pair]:
        return (example[:2] for example in self.examples())

    def __iter__(self) -> Iterator[Pair]:
        return ((nfc(example[0]), nfc(example[1])) for example in self.examples())


def nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def is_blank(pair: Sequence[str], has_source: bool) -> bool:
    return not pair[1].strip() or (has_source and not pair[0].strip())


def open_corpora(names: str, languages: Languages, root: str = ".", source: str = "") -> list[Corpus]:
    listed = require_names(names, root)
    return [dataclasses.replace(open_corpus(name, languages, root, source), weight=weight) for name, weight in listed]


def require_names(names: str, root: str) -> list[tuple[str, float]]:
    if not (listed := list(listed_names(names, root))):
        raise UserError("No corpus is named. Set data.train, or --data, to a file or a prefix.")
    return listed


def open_corpus(name: str, languages: Languages, root: str = ".", source: str = "") -> Corpus:
    """docs/data.md lists what a name may be. Files of `source` that `root` lacks are fetched when read."""
    if languages.source.casefold() == languages.target.casefold():
        raise UserError(f"The source and the target are both {languages.target!r}. Set {flag('target')}.")
    bare_name, stated = stated_languages(name, root)
    if stated:
        return _turned(name, bare_name, stated, languages, root)
    scheme, _, rest = name.partition(":")
    if scheme == "tfds":
        return Corpus(name, languages, lambda: read_tfds(rest, languages), lambda: name)
    if scheme == "hf":
        return _of_dataset(name, Dataset.of(rest), languages, root)
    if scheme == "toy":
        pairs = read_toy(rest, languages)
        return Corpus(name, languages, lambda: pairs, lambda: hashlib.sha256(repr(pairs).encode()).hexdigest())
    path = resolve_name(name, root)
    if source and (pinned := _downloadable(name, path, languages, SOURCES[source])):

        def fetch_and_read() -> Iterable[Record]:
            for file in pinned:
                download(SOURCES[source], file, path.parent)
            return open_corpus(name, languages, root).examples()

        hashes = [[plain_name(path.parent / file).suffix, SOURCES[source].sha256[file]] for file in pinned]
        return Corpus(name, languages, fetch_and_read, lambda: hashes)

    if not path.exists() and (sides := two_files(name, root)):
        readings = [of_sides(*sides[not languages.source :])]
    elif not (readings := find_readings(path, languages)):
        raise _not_found(name, languages, root)
    return Corpus(
        name,
        languages,
        lambda: itertools.chain.from_iterable(reading.read() for reading in readings),
        lambda: _hashes(readings),
    )


def two_files(name: str, root: str) -> list[File]:
    """SOURCE+TARGET, or nothing. The target's may be named as it lies beside the source's."""
    for source_name, target_name in ways_to_split(name):
        if source := find_file(path := resolve_name(source_name, root)):
            for folder in (root, str(path.parent)):
                if target := find_file(resolve_name(target_name, folder)):
                    return [source, target]
    return []


def _turned(name: str, bare_name: str, stated: Languages, languages: Languages, root: str) -> Corpus:
    source, target = require_columns(stated, languages, name)
    has_its_own = UserError(f"{bare_name} names its languages itself. Leave out #{stated}.")
    try:
        corpus = open_corpus(bare_name, AS_IT_STANDS, root)
    except Lacking:
        raise has_its_own from None

    def examples() -> Iterator[Pair]:
        try:
            yield from (("" if source is None else pair[source], pair[target]) for pair in corpus.as_written())
        except Lacking:
            raise has_its_own from None

    return Corpus(name, languages, examples, lambda: [corpus.fingerprint(), source, target])


def _of_dataset(name: str, dataset: Dataset, languages: Languages, root: str) -> Corpus:
    folder = Path(resolve_name(dataset.name, root))
    if not folder.is_dir():
        return Corpus(name, languages, lambda: read_dataset(dataset, languages), lambda: name)

    def fingerprint() -> object:
        files = sorted(file for file in folder.rglob("*") if file.is_file() and ".git" not in file.parts)
        return [dataset.config, dataset.split, [_sha256(epath.Path(file)) for file in files]]

    return Corpus(name, languages, lambda: read_dataset(dataset._replace(name=str(folder)), languages), fingerprint)


def _not_found(name: str, languages: Languages, root: str) -> UserError:
    halves = next(iter(ways_to_split(name)), ())
    missing = next((half for half in halves if not find_file(resolve_name(half, root))), name)
    path = resolve_name(missing, root)
    message = f"Found no corpus {name!r}: {path.parent} has no file {path.name}"
    if not halves:
        message += ", nor " + " and ".join(f"{path.name}.{language}" for language in languages if language)
    if path != resolve_name(missing, "."):
        message += f". It was looked for in data.root; for the current directory, write ./{missing}"
    return UserError(f"{message}.{offer_near(path, languages)}")


def _downloadable(name: str, path: epath.Path, languages: Languages, source: Source) -> list[str]:
    """The corpus's files if some are missing. A user's own files of that name are never mixed with them."""
    pinned = {file.removesuffix(".gz"): file for file in source.sha256}
    wanted = [pinned.get(f"{name}.{language}", "") for language in languages if language]
    if not all(wanted):
        return []
    present = {file.name for file in storage.listing(path.parent) if file.name.lower().partition(".")[0] == name}
    return wanted if source.sha256.keys() >= present and not present.issuperset(wanted) else []


def _hashes(readings: list[Reading]) -> list[list[str]]:
    """With all in a file's name that bears on how it is read."""
    files = [file for reading in readings for file in reading.files]
    return [[plain_name(file).suffix, _sha256(file), *map("-".join, named_directions(file))] for file in files]


def _sha256(file: File) -> str:
    with explaining_damage(file), file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[arg-type]
