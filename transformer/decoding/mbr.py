"""Minimum Bayes risk: prefer the sample that agrees best with all the samples."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

_ORDERS = range(1, 7)
_BETA = 2


def expected_chrf(samples: Sequence[str]) -> list[float]:
    """Each sample's mean chrF with every sample, itself included, as the reference."""
    return pairwise_chrf(samples).mean(axis=1).tolist()


def pairwise_chrf(texts: Sequence[str]) -> Float[np.ndarray, "hypotheses references"]:
    """Sentence-level chrF between all pairs. It equals sacreBLEU's, which is too slow for this."""
    characters = ["".join(text.split()) for text in texts]
    precision, recall, orders = np.zeros((3, len(texts), len(texts)))
    for order in _ORDERS:
        # The k-th occurrence of an n-gram is a feature of its own, so a dot product counts clipped matches.
        columns: dict[tuple[str, int], int] = {}
        rows = [[columns.setdefault(gram, len(columns)) for gram in _occurrences(text, order)] for text in characters]
        has = np.zeros((len(texts), len(columns)), np.float32)
        for index, row in enumerate(rows):
            has[index, row] = 1
        matches, totals = has @ has.T, np.array([len(row) for row in rows])
        precision += matches / np.maximum(totals, 1)[:, None]
        recall += matches / np.maximum(totals, 1)[None, :]
        orders += np.outer(totals, totals) > 0
    f_score = (1 + _BETA**2) * precision * recall / np.maximum(_BETA**2 * precision + recall, 1e-16)
    return 100 * f_score / np.maximum(orders, 1)


def _occurrences(text: str, order: int) -> list[tuple[str, int]]:
    seen: dict[str, int] = {}
    occurrences = []
    for start in range(len(text) - order + 1):
        gram = text[start : start + order]
        seen[gram] = seen.get(gram, 0) + 1
        occurrences.append((gram, seen[gram]))
    return occurrences
