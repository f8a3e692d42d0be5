"""What a corpus name means."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from etils import epath

from transformer import storage
from transformer.corpora.conversations import SPEAKERS, Conversation
from transformer.corpora.download import SOURCES, Source, download
from transformer.corpora.files import Reading, find_file, find_readings, of_sides, offer_near
from transformer.corpora.formats.columns import require_columns
from transformer.corpora.formats.headerless import named_directions
from transformer.corpora.formats.huggingface import Dataset, find_commit, read_dataset
from transformer.corpora.formats.tfds import read_tfds
from transformer.corpora.languages import (
    UNLABELLED,
    Lacking,
    Languages,
    Pair,
    Record,
    flag,
    is_language,
    line_of,
    numbered,
)
from transformer.corpora.names import listed_names, resolve_name, stated_languages, ways_to_split
from transformer.corpora.preferences import Chosen
from transformer.corpora.templates import NO_TEMPLATES, SIDES, Templates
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
    revision: Callable[[], str] | None = None  # The commit of a dataset on the Hub.

    def as_written(self) -> Iterator[Pair]:
        return (example[:2] for example in self.examples())

    def __iter__(self) -> Iterator[Pair]:
        return ((nfc(example[0]), nfc(example[1])) for example in self.examples())


def nfc(text: str) -> str:
    if isinstance(text, Chosen):
        return Chosen(nfc(str(text)), nfc(text.rejected))
    return text if isinstance(text, Conversation) else unicodedata.normalize("NFC", text)


def is_blank(pair: Sequence[str], has_source: bool) -> bool:
    return not pair[1].strip() or (has_source and not pair[0].strip())


def open_corpora(
    names: str, languages: Languages, root: str = ".", source: str = "", templates: tuple[str, str] = NO_TEMPLATES
) -> list[Corpus]:
    return [
        dataclasses.replace(open_corpus(name, languages, root, source, templates), weight=weight)
        for name, weight in require_names(names, root)
    ]


def has_conversations(names: str, root: str = ".") -> bool:
    """A corpus that cannot be opened is refused later, with its cause."""
    with contextlib.suppress(UserError):
        first = next(iter(open_corpora(names, SPEAKERS, root)[0].examples()), None)
        return first is not None and isinstance(first[0], Conversation)
    return False


def require_names(names: str, root: str) -> list[tuple[str, float]]:
    if not (listed := list(listed_names(names, root))):
        raise UserError("No corpus is named. Set data.train, or --data, to a file or a prefix.")
    return listed


def open_corpus(
    name: str, languages: Languages, root: str = ".", source: str = "", templates: tuple[str, str] = NO_TEMPLATES
) -> Corpus:
    """docs/data.md lists what a name may be. Files of `source` that `root` lacks are fetched when read."""
    joining = Templates(*templates).for_reading(languages)
    _require_usable(languages, joining)
    if not any(joining):
        return _open(name, languages, root, source)
    corpus = _open(name, languages, root, source, joining if joining.columns else NO_TEMPLATES)

    def around_the_sides() -> Iterator[Record]:
        for record in corpus.examples():
            first, *others = (joining.fill((record[0], target), {}) for target in record[1:])
            further = [target for _, target in others]
            yield (first[0], first[1], *further) if further else numbered(first, line_of(record))

    examples = corpus.examples if joining.columns else around_the_sides
    return dataclasses.replace(corpus, examples=examples, fingerprint=lambda: [corpus.fingerprint(), *joining])


def _require_usable(languages: Languages, templates: Templates) -> None:
    if languages.source.casefold() == languages.target.casefold():
        raise UserError(f"The source and the target are both {languages.target!r}. Set {flag('target')}.")
    if templates.source and not languages.source:
        raise UserError(f"A source template needs a source. Set {flag('source')}, or use the target's template.")
    for side, name in zip(SIDES, languages, strict=True):
        if re.fullmatch(r"\w+( *[+,] *\w+)+", name) and not is_language(name):
            template = " ".join(f"{{{column}}}" for column in re.findall(r"\w+", name))
            raise UserError(
                f"{flag(side)} names one language or column, not {name!r}. "
                f"To join columns, write --{side}_template='{template}' (in a config, data.{side}_template)."
            )


def _open(name: str, languages: Languages, root: str, source: str, templates: Templates = NO_TEMPLATES) -> Corpus:
    """`templates` are those that need a table's columns."""
    bare_name, stated = stated_languages(name, root)
    if stated and templates.columns:
        raise UserError(f"The templates say which columns of {bare_name} are read. Leave out #{stated}.")
    if stated:
        return _turned(name, bare_name, stated, languages, root)
    scheme, _, rest = name.partition(":")
    if scheme == "hf":
        return _of_dataset(name, Dataset.of(rest), languages, templates, root)
    if templates.columns:
        return _of_tables(name, languages, templates, root)
    if scheme == "tfds":
        return Corpus(name, languages, lambda: read_tfds(rest, languages), lambda: name)
    if scheme == "toy":
        pairs = read_toy(rest, languages)
        return Corpus(name, languages, lambda: pairs, lambda: hashlib.sha256(repr(pairs).encode()).hexdigest())
    path = resolve_name(name, root)
    if source and (pinned := _downloadable(name, path, languages, SOURCES[source])):

        def fetch_and_read() -> Iterable[Record]:
            fetch(name, languages, root, source)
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


def fetch(name: str, languages: Languages, root: str, source: str) -> None:
    """Those files of `source` that the name stands for, if they are missing."""
    path = resolve_name(name, root)
    for file in _downloadable(name, path, languages, SOURCES[source]):
        download(SOURCES[source], file, path.parent)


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
        corpus = open_corpus(bare_name, UNLABELLED, root)
    except Lacking:
        raise has_its_own from None

    def examples() -> Iterator[Pair]:
        try:
            for record in corpus.examples():
                yield numbered(("" if source is None else record[source], record[target]), line_of(record))
        except Lacking:
            raise has_its_own from None

    return Corpus(name, languages, examples, lambda: [corpus.fingerprint(), source, target], revision=corpus.revision)


def _of_tables(name: str, languages: Languages, templates: Templates, root: str) -> Corpus:
    readings = find_readings(resolve_name(name, root), languages)
    if not (readings or name.startswith(("tfds:", "toy:")) or two_files(name, root)):
        raise _not_found(name, languages, root)
    if not (joins := [reading.join for reading in readings if reading.join]) or len(joins) < len(readings):
        raise UserError(
            f"The template has {{{templates.columns[0]}}}, but {name} is not a table, and has only {{source}} and "
            "{target}. Name a table, or change the template."
        )
    return Corpus(
        name, languages, lambda: (record for join in joins for record in join(templates)), lambda: _hashes(readings)
    )


def _of_the_hub(name: str, dataset: Dataset, languages: Languages, templates: Templates) -> Corpus:
    """Every pass reads one commit. One that the name gives needs no network until then."""
    found = functools.cache(functools.partial(find_commit, dataset))

    def revision() -> str:
        return dataset.commit or found()

    def examples() -> Iterator[Pair]:
        return read_dataset(dataset._replace(revision=found()), languages, templates)

    return Corpus(name, languages, examples, lambda: [dataset[:3], revision()], revision=revision)


def _of_dataset(name: str, dataset: Dataset, languages: Languages, templates: Templates, root: str) -> Corpus:
    folder = Path(resolve_name(dataset.name, root))
    if not folder.is_dir():
        return _of_the_hub(name, dataset.on_the_hub(), languages, templates)
    local = dataset._replace(name=str(folder))

    def fingerprint() -> object:
        files = sorted(file for file in folder.rglob("*") if file.is_file() and ".git" not in file.parts)
        return [dataset.config, dataset.split, [sha256(epath.Path(file)) for file in files]]

    return Corpus(name, languages, lambda: read_dataset(local, languages, templates), fingerprint)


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
    return [[plain_name(file).suffix, sha256(file), *map("-".join, named_directions(file))] for file in files]


def sha256(file: File) -> str:
    with explaining_damage(file), file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[arg-type]
