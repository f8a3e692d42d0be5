"""Word and character error rates, from jiwer."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from transformer.evaluation.references import References


class ErrorRate(NamedTuple):
    """All the edits over the length of all the references. Each sentence takes its nearest reference."""

    of_characters: bool

    def counts(self, hypotheses: Sequence[str], references: References) -> np.ndarray:
        both = zip(hypotheses, references.of_each(), strict=True)
        return np.array(
            [min((self._count(given, one) for one in right), key=lambda c: (c[0], -c[1])) for given, right in both]
        )

    def of_totals(self, totals: np.ndarray) -> float:
        return float(100 * totals[0] / max(totals[1], 1))

    def score(self, hypotheses: Sequence[str], references: References) -> float:
        return self.of_totals(self.counts(hypotheses, references).sum(axis=0))

    def _count(self, given: str, right: str) -> tuple[int, int]:
        import jiwer

        align = jiwer.process_characters if self.of_characters else jiwer.process_words
        found = align(unicodedata.normalize("NFC", right), unicodedata.normalize("NFC", given))
        missed = found.substitutions + found.deletions
        return missed + found.insertions, missed + found.hits
