"""Templates: format strings that make a side's text from a record's columns."""

import functools
import string
from collections.abc import Mapping
from typing import NamedTuple

from transformer.corpora.languages import Languages, Pair
from transformer.errors import UserError

SIDES = ("source", "target")
_LABELS = ("source_language", "target_language")


class Templates(NamedTuple):
    """A side whose template is empty is read as it is."""

    source: str = ""
    target: str = ""

    @property
    def columns(self) -> list[str]:
        """Those that only a table has."""
        return list(dict.fromkeys(name for one in self for name in _fields(one) if name not in SIDES))

    def reads(self, side: str) -> bool:
        """Whether that side's own text is needed. If it is not, its language is only a label."""
        return not getattr(self, side) or any(side in _fields(one) for one in self)

    def for_reading(self, languages: Languages) -> "Templates":
        """With the languages filled in, and without a frame, which is the tokenizer's to apply."""

        def labelled(template: str) -> str:
            texts = [text.replace("{", "{{").replace("}", "}}") for text in parts(template, languages)]
            return _woven(texts, [f"{{{name}}}" for name in _fields(template)])

        return Templates("" if is_frame(self.source) else labelled(self.source), labelled(self.target))

    def fill(self, pair: Pair, columns: Mapping[str, str]) -> Pair:
        """A side whose columns are all blank is blank, whatever words its template adds."""
        values = {**columns, "source": pair[0], "target": pair[1]}

        def filled(template: str) -> str:
            texts, names = _parse(template)
            cells = [values[name] for name in names]
            return _woven(texts, cells) if any(map(str.strip, cells)) else ""

        return filled(self.source or "{source}"), filled(self.target or "{target}")


NO_TEMPLATES = Templates()


def is_frame(template: str) -> bool:
    """Whether {source} is its only column, so that it suits any input, with or without a corpus."""
    return set(_fields(template)) == {"source"}


def parts(template: str, languages: tuple[str, str]) -> list[str]:
    """The texts before, between and after the columns, with the languages filled in."""
    labels, (texts, names) = dict(zip(_LABELS, languages, strict=True)), _parse(template)
    found = [texts[0]]
    for name, text in zip(names, texts[1:], strict=True):
        found.append(found.pop() + labels[name] + text if name in labels else text)
    return found


def _fields(template: str) -> list[str]:
    return [name for name in _parse(template)[1] if name not in _LABELS]


def _woven(texts: list[str], between: list[str]) -> str:
    return "".join(text + one for text, one in zip(texts, [*between, ""], strict=True))


@functools.cache
def _parse(template: str) -> tuple[list[str], list[str]]:
    """The fields, and the texts around them. A field is a column's whole name, so it reaches no attribute or item."""
    advice = "Write each column as {NAME} or {NUMBER}, and a brace that is text as {{ or }}."
    try:
        pieces = list(string.Formatter().parse(template))
    except ValueError as error:
        raise UserError(f"The template {template!r} is malformed ({error}). {advice}") from None
    texts, names = [""], []
    for text, name, form, conversion in pieces:
        texts[-1] += text
        if name == "" or form or conversion:
            raise UserError(f"The template {template!r} has a field that is not just a column's name. {advice}")
        if name:
            names.append(name)
            texts.append("")
    if template and set(names) <= set(_LABELS):
        raise UserError(f"The template {template!r} names no column, such as {{source}}. {advice}")
    return texts, names
