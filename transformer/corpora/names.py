"""The grammar of corpus names: [SET=]NAME[#en-de][@WEIGHT], with commas between."""

import fnmatch
import re
from collections.abc import Iterator

from etils import epath

from transformer import storage
from transformer.config.fields import listed
from transformer.corpora.languages import Languages
from transformer.errors import UserError

_MOST_WEIGHT = 1000
_SCHEME = re.compile("(tfds|hf|toy|holdout):")


def resolve_name(name: str, root: str) -> epath.Path:
    return storage.locate(name if stands_alone(name) else storage.locate(root) / name)


def stands_alone(name: str) -> bool:
    """Whether a name means the same whatever `data.root` is."""
    return storage.is_remote(name) or name.startswith(("/", "./", "~"))


def listed_names(names: str, root: str) -> Iterator[tuple[str, float]]:
    """Each with its weight: big.tsv,small.tmx@3."""
    for item in _items(names, root):
        weighted = re.fullmatch(r"(.+)@(-?\d*\.?\d+)", item)
        name, weight = (weighted[1], float(weighted[2])) if weighted else (item, 1.0)
        if not 0 < weight <= _MOST_WEIGHT:
            raise UserError(f"The weight in {item!r} must be above 0 and at most {_MOST_WEIGHT}.")
        yield name, weight


def named_sets(names: str, root: str) -> dict[str, str]:
    """news=a,b,captions=c is two sets, and the first joins two corpora. With no such name, there is one set, ''."""
    sets: dict[str, list[str]] = {}
    current = ""
    for item in _items(names, root):
        if (named := re.fullmatch(r"([\w-]+)=(.*)", item)) and not _is_there(item, root):
            current, item = named[1], named[2].strip()
            if current.casefold() in map(str.casefold, sets) or "" in sets or not item:
                raise UserError(f"In {names!r}, each set needs a name of its own and a corpus, as in news=a,talks=b.")
        sets.setdefault(current, []).append(item)
    return {name: ",".join(items) for name, items in sets.items()}


def stated_languages(name: str, root: str) -> tuple[str, Languages | None]:
    """pairs.tsv#de-en says that a corpus which does not name its languages has German first."""
    stated = re.fullmatch(r"(.+)#(\w+)-(\w+)", name)
    return (stated[1], Languages(stated[2], stated[3])) if stated and not _is_there(name, root) else (name, None)


def ways_to_split(name: str) -> list[tuple[str, str]]:
    """As SOURCE+TARGET. Either file may have a + of its own."""
    splits = [(name[: plus.start()].strip(), name[plus.end() :].strip()) for plus in re.finditer(r"\+", name)]
    return [split for split in splits if all(split)]


def paths_named(names: str, root: str) -> Iterator[str]:
    """The files, folders and prefixes behind a config's key, as they are spelt. Nothing need be there."""
    items = listed(names) if storage.is_remote(root + names) else [names]  # So that no bucket is asked.
    for corpora in (one for item in items for one in named_sets(item, root).values()):
        for name, _ in listed_names(corpora, root):
            name, _ = stated_languages(name, root)
            if name.startswith("hf:") and stands_alone(name[3:]):
                yield name.split(":")[1]
            elif not _SCHEME.match(name):
                splits = ways_to_split(name)
                yield from splits[0] if len(splits) == 1 and not _is_there(name, root) else [name]


def _items(names: str, root: str) -> list[str]:
    is_one_file = "," in names and not _SCHEME.match(names) and _is_there(names, root)
    return [names] if is_one_file else listed(names)


def _is_there(name: str, root: str) -> bool:
    """A file, a prefix or a pattern that really has this name wins over the grammar."""
    if storage.is_remote(re.sub(r"^\w+://", "", name)):  # An address within it, as in news=gs://bucket/news.
        return False
    path = resolve_name(name, root)
    if path.exists():
        return True
    names = (file.name for file in storage.listing(path.parent))
    return any(one.startswith(f"{path.name}.") or fnmatch.fnmatchcase(one, path.name) for one in names)
