"""How corpora with one file a language name their files."""

import collections
import difflib
import heapq
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from transformer.corpora.archives import folder_of
from transformer.corpora.formats.columns import find_columns
from transformer.corpora.formats.headerless import is_named_backwards
from transformer.corpora.languages import AS_IT_STANDS, ROLES, Languages, is_language, means
from transformer.corpora.text import File, HeldFile, plain_name
from transformer.errors import UserError

_PARTS = {
    "PREFIX": r"(?P<prefix>.+?)",
    "LABEL": r"(?P<label>(?!(?:txt|sgml?|xml)$)[\w-]+)",
    "WORD": "(?P<label>[a-z]+)",
}
# A label is a language or a role. The usual layouts win where a folder has others too.
USUAL_LAYOUTS = (
    r"PREFIX\.LABEL(\.txt)?",  # train.en, train.en.txt, train.src, val.target
    r"PREFIX([-.](src|ref))?\.LABEL\.(sgml?|xml)",  # WMT's newstest2013-src.en.sgm, IWSLT's tst2010.en-de.en.xml
    r"PREFIX[-._](src|ref)\.LABEL(\.txt)?",  # NTREX's newstest2019-src.eng.txt
)
LAYOUTS = (
    *USUAL_LAYOUTS,
    r"LABEL\.PREFIX(\.txt)?",  # FLORES's eng_Latn.dev, english.txt
    r"WORD[-_]PREFIX(\.txt)?",  # OpenNMT's src-train.txt
    r"PREFIX[-_]WORD(\.txt)?",  # train_en.txt
)
_MOST_CANDIDATES = 50


class Group(NamedTuple):
    """Files whose names differ only in their labels."""

    prefix: str
    folder: str  # Only where an archive has the same names in several.
    files: dict[str, File]

    def sides(self, languages: Languages, place: object) -> list[File]:
        """The source's file, if there is a source, and the target's. Empty if it lacks either."""
        labels, files = list(self.files), list(self.files.values())
        chosen = [index for index in find_columns(labels, languages, place) or () if index is not None]
        if chosen and labels[chosen[-1]] in ROLES["target"] and languages != AS_IT_STANDS:
            if any(means(label, side) for label in labels for side in languages if is_language(side)):
                return []  # Its files name languages too, and not both of ours.
            if any(is_named_backwards(name, languages) for name in (files[0], folder_of(files[0]))):
                turned = Languages(*languages[::-1])
                raise UserError(
                    f"{place} is asked for as {languages}, but its name says {turned}. If {files[chosen[0]].name} is "
                    f"in {turned.source}, add #{turned} to the corpus's name, and otherwise #{languages}."
                )
        return [files[index] for index in chosen]


def groups_among(files: Sequence[File], layouts: Sequence[str]) -> Iterator[Group]:
    """Where a file lies beside its compressed copy, the plain one is read."""
    names = [(str(plain_name(file)), file) for file in sorted(files, key=lambda file: (len(file.name), file.name))]
    uses = collections.Counter(file.name for file in files)
    for layout in layouts:
        pattern = re.compile(re.sub("|".join(_PARTS), lambda part: _PARTS[part[0]], layout))
        groups: dict[tuple[str, str], dict[str, File]] = {}
        for name, file in names:
            if match := pattern.fullmatch(name):
                folder = folder_of(file) if uses[file.name] > 1 else ""
                groups.setdefault((match["prefix"], folder), {}).setdefault(match["label"], file)
        yield from (Group(*key, labelled) for key, labelled in groups.items())


def offer_two_files(files: Sequence[File], name: str, languages: Languages) -> str:
    """A sentence with the SOURCE+TARGET that was most likely meant."""

    def likeness(file: File, other: str) -> float:
        return difflib.SequenceMatcher(None, other.lower(), file.name.lower()).ratio()

    def is_of(file: File, side: str) -> bool:
        words = re.findall(r"[^\W\d_]+", file.name.lower())
        return any(word in ROLES[side] or means(word, getattr(languages, side)) for word in words)

    def leaning(file: File) -> int:
        return is_of(file, "target") - is_of(file, "source")

    if not languages.source:
        return ""
    nearest = heapq.nlargest(_MOST_CANDIDATES, files, key=lambda file: likeness(file, name))
    files = [file for file in nearest if isinstance(file, HeldFile) or not file.is_dir()]
    if len(files) < 2:
        return " Any two files of aligned lines can be named as SOURCE+TARGET."
    first = max(files, key=lambda file: (name.lower() in file.name.lower(), abs(leaning(file)), likeness(file, name)))
    others = [file for file in files if file is not first]
    second = max(others, key=lambda file: likeness(file, first.name) - leaning(file) * leaning(first) / 4)
    source, target = sorted([first, second], key=lambda file: (leaning(file), file.name))
    return f" Any two files of aligned lines can be named as SOURCE+TARGET, such as {source}+{target}"
