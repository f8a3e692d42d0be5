"""Splits a text into sentences, or into halves, and joins their translations."""

import re
from collections.abc import Sequence

import sentencex

from transformer.corpora.languages import language_code, script_of

_UNSPACED = ("Hans", "Hant", "Jpan")  # Thai has no spaces between words, but has them between sentences.
# After a sentence, after a clause, and after a word.
_BREAKS = [re.compile(r"[.!?।]\s+|[。！？]"), re.compile(r"[,;:]\s+|[，；、]"), re.compile(r"\s+")]


def split(text: str, language: str) -> list[str]:
    return [sentence.strip() for sentence in sentencex.segment(language_code(language), text) if sentence.strip()]


def halves(text: str) -> tuple[str, str]:
    """At the strongest break that is near its middle."""
    middle = len(text) // 2
    for pattern in _BREAKS:
        if ends := [found.end() for found in pattern.finditer(text, middle // 2, middle + middle // 2)]:
            middle = min(ends, key=lambda end: abs(end - middle))
            break
    return text[:middle].rstrip(), text[middle:].lstrip()


def join(sentences: Sequence[str], language: str) -> str:
    return ("" if script_of(language) in _UNSPACED else " ").join(sentences)
