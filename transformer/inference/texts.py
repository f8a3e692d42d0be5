"""A caller's texts, from lists, generators, NumPy arrays or pandas columns."""

import reprlib
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from transformer.corpora.conversations import Conversation, read_messages
from transformer.corpora.languages import Pair
from transformer.errors import UserError


def text_list(texts: Any) -> list[str]:
    if isinstance(texts, str):
        raise UserError(f"Pass a list of sentences, as in [{texts[:40]!r}], and not one string.")
    return [one_source(text, f"Sentence {number}") for number, text in enumerate(_items(texts, "sentences"), 1)]


def pair_list(pairs: Any, has_source: bool) -> list[Pair]:
    checked = []
    for number, pair in enumerate(_items(pairs, "(source, target) pairs"), 1):
        if not _is_ordered(pair) or len(sides := list(pair)) != 2:
            example = "zip(sources, targets)" if has_source else "[('', text) for text in texts]"
            raise UserError(f"Pair {number} is {reprlib.repr(pair)}, not a (source, target). Pass {example}.")
        source = one_source(sides[0], f"The source of pair {number}")
        checked.append((source, one_text(sides[1], f"The target of pair {number}")))
    return checked


def one_source(source: Any, name: str) -> str:
    """A text, or a list of messages."""
    if isinstance(source, list | tuple) and source and isinstance(source[0], Mapping):
        return Conversation(read_messages(source, name))
    return source if isinstance(source, Conversation) else one_text(source, name)


def one_text(text: Any, name: str) -> str:
    if not isinstance(text, str):
        remedy = "Decode it first." if isinstance(text, bytes) else "Write '' for a missing one."
        raise UserError(f"{name} is {reprlib.repr(text)}, which is not text. {remedy}")
    return str(text)


def tidy(text: str) -> str:
    """One plain space between words, and none around them."""
    return " ".join(text.split())


def _items(items: Any, kind: str) -> Iterable[Any]:
    if hasattr(items, "__array__"):  # A table would otherwise give its columns' names.
        items = np.asarray(items).tolist()
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise UserError(f"Pass a list of {kind}, and not {reprlib.repr(items)}.")
    return items


def _is_ordered(pair: Any) -> bool:
    return isinstance(pair, Iterable) and not isinstance(pair, str | bytes | Mapping | Set)
