"""What a corpus name means for running text: files, a folder of them, or a dataset."""

import collections
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

from transformer import storage
from transformer.console import warn_once
from transformer.corpora import corpus, files
from transformer.corpora.archives import is_archive, members
from transformer.corpora.formats.json_lines import read_json
from transformer.corpora.formats.sgml import is_sgml
from transformer.corpora.languages import Lacking, Languages, Record, is_language, means
from transformer.corpora.layouts import USUAL_LAYOUTS, groups_among
from transformer.corpora.names import named_sets, resolve_name
from transformer.corpora.passages import Passage, Stream, passages, read_plain, whole_documents
from transformer.corpora.sets import TextSet
from transformer.corpora.templates import Templates
from transformer.corpora.text import File, HeldFile, first_text, plain_name
from transformer.errors import UserError

_MOST_HASHED = 64_000_000  # Bytes. A larger corpus is known by its files' names, sizes and times.
_STATS_AT_ONCE = 32
_PREVIEWED = 1000  # Pairs.
_PROSE = ("", ".txt", ".text", ".md", ".rst", ".raw")
_NOT_TEXT = re.compile(
    r"(readme|licen[cs]e)(\..*)?|citation\.(cff|bib)|(dataset_infos?|metadata)\.(csv|jsonl?)|_success|sha256sums"
    r"|desktop\.ini|thumbs\.db|.*\.(jpe?g|png|gif|svg|webp)"
)


class Format(NamedTuple):
    """How text is found in a corpus. The fields are keys of the config's `data` group."""

    target_language: str = "en"
    text: str = ""
    documents: Literal["file", "paragraph", "line"] = "file"
    target_template: str = ""


class Part(NamedTuple):
    """What can be read by itself: a file, or all of a dataset."""

    size: int  # Bytes as it is stored, or 0 if that is not known.
    stream: Callable[[], Stream]


class Documents(NamedTuple):
    name: str
    parts: list[Part]
    fingerprint: Callable[[], object]
    weight: float = 1.0
    revision: Callable[[], str] | None = None

    def passages(self) -> Iterator[Passage]:
        return (passage for part in self.parts for passage in passages(part.stream()))


def open_documents(names: str, form: Format, root: str = ".", source: str = "") -> list[Documents]:
    return [
        _open(name, form, root, source)._replace(weight=weight) for name, weight in corpus.require_names(names, root)
    ]


def read_sets(names: str, form: Format) -> list[TextSet]:
    return [
        text_set(name, open_documents(one, form), form) for name, one in (named_sets(names, ".") or {"": ""}).items()
    ]


def text_set(name: str, corpora: Sequence[Documents], form: Format) -> TextSet:
    records: list[Record] = [("", text) for one in corpora for text in whole_documents(one.passages())]
    if not records:
        raise UserError(f"{corpora[0].name} holds no text. Name another corpus.")
    return TextSet(name, Languages("", form.target_language), records)


def looks_like_documents(names: str, languages: Languages) -> bool:
    """For a preview: it has no pairs in these languages, and is prose with few tabs, or records with a `text`."""
    try:
        for one in corpus.open_corpora(names, languages):
            collections.deque(itertools.islice(one, _PREVIEWED), 0)
        return False
    except UserError:
        pass
    try:
        found = [file for name, _ in corpus.require_names(names, ".") for file in _files(name, languages.source, ".")]
        if any(plain_name(file).suffix not in (*_PROSE, *files.TABLES) for file in found):
            return False
        text = next(open_documents(names, Format(text="text"))[0].passages()).text
    except (UserError, StopIteration):
        return False
    separators = len(re.findall(r"\S *(\t|\|\|\|)", text))
    return not found or plain_name(found[0]).suffix in files.TABLES or 2 * separators <= text.count("\n")


def _open(name: str, form: Format, root: str, source: str) -> Documents:
    languages = Languages("", form.text or form.target_language)
    template = form.target_template or (f"{{{form.text}}}" if form.text else "")
    is_dataset = name.partition(":")[0] in ("hf", "tfds", "toy")
    if source and not is_dataset:
        corpus.fetch(name, Languages("", form.target_language), root, source)
    if not is_dataset and not form.target_template and (found := _files(name, form.target_language, root)):
        return _of_files(name, found, form, Templates("", template))
    has_columns = form.target_template or name.startswith("hf:")
    records = corpus.open_corpus(name, languages, root, templates=("", template if has_columns else ""))
    part = Part(0, functools.partial(_of_records, name, records.examples))
    return Documents(name, [part], lambda: [records.fingerprint(), form], revision=records.revision)


def _files(name: str, language: str, root: str) -> list[File]:
    """Empty if the name is neither a file, a prefix, a folder nor a pattern."""
    path = resolve_name(name, root)
    file = files.find_file(path)
    if file is not None and not is_archive(file):
        return [] if is_sgml(file) else [file]
    if not path.exists() and (of_prefix := files.find_prefixed(path, Languages("", language))):
        return [] if any(map(is_sgml, of_prefix)) or plain_name(of_prefix[0]).suffix == ".xml" else of_prefix
    found = members(file) if file is not None else files.files_below(path) or files.matching(path)
    if others := [one.name for one in found if _NOT_TEXT.fullmatch(one.name.lower())]:
        warn_once(f"{name}: {len(others):,} of its files are not read as text, such as {others[0]}.")
    return _in_language(
        [one for one in found if not (files.is_hidden(one) or _NOT_TEXT.fullmatch(one.name.lower()))], language
    )


def _in_language(found: list[File], language: str) -> list[File]:
    """If some are named as train.en is, those that are named for another language are left out."""
    labelled = [item for group in groups_among(found, USUAL_LAYOUTS[:1]) for item in group.files.items()]
    if not any(means(label, language) for label, _ in labelled):
        return found
    others = {str(file) for label, file in labelled if is_language(label) and not means(label, language)}
    return [file for file in found if str(file) not in others]


def _of_files(name: str, found: list[File], form: Format, templates: Templates) -> Documents:
    languages = Languages("", form.target_language)

    def of_plain(file: File) -> Stream:
        """WikiExtractor's JSON Lines have no suffix."""
        if not plain_name(file).suffix and first_text(file).startswith('{"'):
            return _of_records(file, functools.partial(read_json, file, languages, templates))
        return read_plain(file, form.documents)

    def stream(file: File) -> Callable[[], Stream]:
        reading = files.reading_of(file, lambda: found, languages)
        if plain_name(file).suffix not in files.READERS:
            return functools.partial(of_plain, file)
        read = functools.partial(reading.join, templates) if reading.join and form.text else reading.read
        return functools.partial(_of_records, file, read)

    with ThreadPoolExecutor(_STATS_AT_ONCE) as pool:  # In a bucket, each is a request.
        stats = list(pool.map(_size_and_time, found))

    def fingerprint() -> object:
        if sum(size for size, _ in stats) <= _MOST_HASHED:
            return [form, [[plain_name(file).suffix, corpus.sha256(file)] for file in found]]
        return [form, [[str(file), *stat] for file, stat in zip(found, stats, strict=True)]]

    parts = [Part(size, stream(file)) for file, (size, _) in zip(found, stats, strict=True)]
    return Documents(name, parts, fingerprint)


def _size_and_time(file: File) -> tuple[int, int]:
    if isinstance(file, HeldFile):
        return file.size_and_stamp
    if storage.is_remote(file):
        return (status := file.stat()).length, status.mtime
    return (local := os.stat(file)).st_size, local.st_mtime_ns


def _of_records(name: object, read: Callable[[], Iterable[Record]]) -> Stream:
    blank = 0
    try:
        for record in read():
            blank += not record[1]
            yield from (record[1], None)
    except Lacking as error:
        cause = str(error).partition(" Choose with")[0]
        raise Lacking(f"{cause} Name the column of text with --text (in a config, data.text).") from None
    if blank:
        warn_once(f"{blank:,} records of {name} have nothing in their column of text, and are skipped.")
