"""Exact match, and jiwer's word and character error rates."""

import functools
from collections.abc import Sequence

import numpy as np

from transformer.corpora.corpus import nfc
from transformer.evaluation.references import References
from transformer.evaluation.scorers import OfCorpus, OfSentences, require_short, require_spaces

_LONGEST = 100_000


def exact_match() -> OfSentences:
    def values(hypotheses: Sequence[str], references: References) -> np.ndarray:
        both = zip(hypotheses, references.of_each(), strict=True)
        return np.array([100.0 * any(nfc(given).split() == nfc(one).split() for one in right) for given, right in both])

    return OfSentences(values)


def error_rate(name: str) -> OfCorpus:
    """All the edits over the length of all the references. Each sentence takes its nearest one."""
    import jiwer

    align = jiwer.process_words if name == "wer" else jiwer.process_characters

    def edits_and_length(given: str, right: str) -> tuple[int, int]:
        found = align(nfc(right).replace("\n", " "), nfc(given).replace("\n", " "))
        missed = found.substitutions + found.deletions
        return missed + found.insertions, missed + found.hits

    def nearest(given: str, right: list[str]) -> tuple[int, int]:
        return min(map(functools.partial(edits_and_length, given), right), key=lambda found: (found[0], -found[1]))

    def counts(hypotheses: Sequence[str], references: References) -> np.ndarray:
        return np.array([nearest(*both) for both in zip(hypotheses, references.of_each(), strict=True)])

    def check(hypotheses: Sequence[str], references: References) -> None:
        if name == "wer":
            require_spaces(name, references)
        require_short(name, _LONGEST, str.split if name == "wer" else str, hypotheses, references)

    return OfCorpus(counts, lambda totals, _: float(100 * totals[0] / max(totals[1], 1)), check)
