"""Matches the language that a user asks for to the labels that a file has."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import langcodes

from transformer.errors import UserError

Pair = tuple[str, str]
Record = tuple[str, str, *tuple[str, ...]]  # A pair, and any further references.

# What a file calls its sides when it does not name their languages.
ROLES = {"source": ("source", "src"), "target": ("target", "tgt", "trg")}
_ALIASES = {"pob": "pt-br"}  # OPUS's own code.
# The written standards that langcodes does not know as such. No other variety stands in for its whole language.
_STANDARDS = {"nb": "no", "pbt": "ps", "quy": "qu", "fuv": "ff"}
_CODE = re.compile(r"(?P<base>[a-z]{2,3}(?:-[a-z]{4})?)(?:-(?P<region>[a-z]{2}|\d{3}))?")
_NAME = re.compile(r"[^\W\d]+(?:[-(),]+[^\W\d]+){0,2}\)?")


class Languages(NamedTuple):
    """With no source language, the text is one-sided and every pair's source is ''."""

    source: str
    target: str

    def __str__(self) -> str:
        return "-".join(filter(None, self))


class Unlabelled(Languages):
    """Asks for a corpus that names no languages, not even in a column beside `source` and `target`."""


AS_IT_STANDS = Languages("source", "target")
UNLABELLED = Unlabelled(*AS_IT_STANDS)


class NumberedPair(tuple[str, str]):
    """From a file in which some lines are not pairs, such as a table with a header and empty rows."""

    line: int


def numbered(pair: Pair, line: int | None) -> Pair:
    if line is None:
        return pair
    (with_line := NumberedPair(pair)).line = line
    return with_line


def line_of(record: Record) -> int | None:
    return getattr(record, "line", None)


class Lacking(UserError):
    """A corpus or a model does not have the language that was asked for."""


class _Tag(NamedTuple):
    language: str
    usual: str  # zh for Mandarin, since people name the whole language for its standard variety.
    script: str = ""
    region: str = ""
    is_known: bool = False


def flag(side: str) -> str:
    return f"--{side}_language (in a config, data.{side}_language)"


def find_label(wanted: str, labels: Sequence[str], place: object, side: str) -> int | None:
    """The index of the label that is `wanted`, or else of the nearest that means it: eng, en-US or English for en."""
    for spelling in (str.strip, lambda label: label.strip().replace("_", "-"), _tidy):
        if matches := [index for index, label in enumerate(labels) if spelling(label) == spelling(wanted)]:
            break
    if not matches:
        distances = {index: _distance(label, wanted) for index, label in enumerate(labels) if means(label, wanted)}
        matches = [index for index, distance in distances.items() if distance == min(distances.values())]
    if len(matches) > 1:
        found = " and ".join(labels[index] for index in matches)
        raise UserError(f"{place}: {found} both match {wanted!r}. Name just one of them with {flag(side)}.")
    return matches[0] if matches else None


@functools.lru_cache(4096)
def means(label: str, wanted: str) -> bool:
    """A script or a region serves a request for the whole language and the reverse, but not one for another."""
    have, want = _tag(label), _tag(wanted)
    details = [(have.script, want.script), (have.region, want.region)]
    return want.usual in (have.usual, _STANDARDS.get(have.usual)) and all(a == b or not (a and b) for a, b in details)


def language_code(label: str) -> str:
    """zh for zh-CN, zho, cmn_Hans and Chinese."""
    return _tag(label).usual


def script_of(label: str) -> str:
    """Such as Hans or Thai: the one that the label names, or else the language's usual one. Empty for a column."""
    tag = _tag(label)
    return tag.script or (langcodes.get(tag.usual).maximize().script if tag.is_known else None) or ""


def is_language(label: str) -> bool:
    """Nearly any three letters are some language's code, so those count only with a script or a shorter code."""
    tag = _tag(label)
    return tag.is_known and (len(tag.usual) == 2 or len(label) == 2 or bool(tag.script))


def lacking(place: object, side: str, wanted: str, present: Iterable[str], most: int = 40) -> Lacking:
    labels = sorted({label.strip() for label in present if label.strip()})
    listed = ", ".join(labels[:most]) + (f" and {len(labels) - most} more" if len(labels) > most else "")
    return Lacking(f"{place} has no {wanted!r}. It has: {listed or 'none'}. Choose with {flag(side)}.")


def _tidy(label: str) -> str:
    return re.sub(r"[\s_]+", "-", label.strip().casefold())


def _distance(label: str, wanted: str) -> tuple[bool, ...]:
    have, want = _tag(label), _tag(wanted)
    return (
        have.usual != want.usual,
        have.region != want.region,
        have.language != want.language,
        have.script != want.script,
    )


@functools.lru_cache(4096)
def _tag(label: str) -> _Tag:
    name = _ALIASES.get(_tidy(label), _tidy(label))
    found = None if any(name in roles for roles in ROLES.values()) else _by_code(name) or _by_name(name)
    if found is None or not found.language:
        return _Tag(name, name)
    script = found.script or (found.maximize().script if found.territory else None)
    return _Tag(found.language, str(found.prefer_macrolanguage().language), script or "", found.territory or "", True)


def _by_code(name: str) -> langcodes.Language | None:
    if not (code := _CODE.fullmatch(name)) or not langcodes.tag_is_valid(code["base"]):
        return None
    return langcodes.get(code["base"] if code["region"] == "xx" else name)  # mBART's en_XX is of no region.


def _by_name(name: str) -> langcodes.Language | None:
    """In English, or in the language itself."""

    def find(words: str, in_language: str | None) -> langcodes.Language | None:
        try:
            return langcodes.find(words.replace("-", " "), in_language)
        except LookupError:
            return None

    if len(name) <= 3 or not _NAME.fullmatch(name):
        return None
    # The library also takes whatever starts with a name, such as "English sentence".
    if (found := find(name, "en")) and find(name[:-1], "en") != found:
        return found
    found = found or find(name, None)
    return found if found and name in map(_tidy, [found.display_name(), found.autonym()]) else None
