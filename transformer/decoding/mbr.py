"""Minimum Bayes risk: prefer the sample that agrees best with all the samples."""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from transformer.evaluation.metrics import scorer_of, utilities
from transformer.evaluation.references import References

_ORDERS = range(1, 7)
_BETA = 2
_PAIRS_AT_ONCE = 50_000


def expected_utilities(
    groups: Sequence[Sequence[str]], sources: Sequence[str] | None, utility: str, language: str
) -> list[list[float]]:
    """Each sample's mean utility with every sample of its group, itself included, as the reference.

    A utility that reads no reference scores each sample alone.
    """
    if utility == "chrf":
        return [pairwise_chrf(samples).mean(axis=1).tolist() for samples in groups]
    is_alone, found = scorer_of(utility, language).needs_references is False, []
    together = max(_PAIRS_AT_ONCE // max(map(len, groups), default=1) ** 2, 1)
    for first in range(0, len(groups), together):
        own = {
            n: (groups[n], [""] if is_alone else groups[n]) for n in range(first, min(first + together, len(groups)))
        }
        distinct = [(n, *pair) for n, sides in own.items() for pair in itertools.product(*map(dict.fromkeys, sides))]
        numbers, hypotheses, others = zip(*distinct, strict=True)
        references = References([] if is_alone else [others], language, sources and [sources[n] for n in numbers])
        scores = dict(zip(distinct, utilities(utility, hypotheses, references).tolist(), strict=True))
        found += [
            [float(np.mean([scores[n, one, other] for other in right])) for one in given]
            for n, (given, right) in own.items()
        ]
    return found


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
