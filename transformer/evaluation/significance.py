"""Whether a difference in scores exceeds the noise of the test set, and that of the seed."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from transformer.evaluation.references import References
from transformer.evaluation.scorers import OfSentences, Scorer

_RESAMPLES, _SEED = 1000, 12345


class Bootstrap(NamedTuple):
    """`interval` is half the width of the score's 95% interval. `p` is None without a baseline."""

    interval: float | None
    p: float | None


def bootstrap(
    scorer: Scorer, hypotheses: Sequence[str], references: References, baseline: Sequence[str] | None = None
) -> Bootstrap:
    """sacreBLEU's paired bootstrap, with its 1,000 resamples and its seed, for any metric."""
    systems = [lines for lines in (baseline, hypotheses) if lines is not None]
    for lines in systems:
        scorer.check(lines, references)
    if isinstance(scorer, OfSentences):
        values = [scorer.values(lines, references) for lines in systems]
        return (
            _resampled(values, lambda total: float(total) / len(values[0])) if values[0].ndim else Bootstrap(None, None)
        )
    counts = [scorer.counts(lines, references) for lines in systems]
    return _resampled(counts, lambda totals: scorer.of_totals(totals, references))


def _resampled(systems: list[np.ndarray], of_totals: Callable[[np.ndarray], float]) -> Bootstrap:
    """One resample at a time, where sacreBLEU would hold them all."""
    rng, count = np.random.default_rng(_SEED), len(systems[0])

    def scores_of(sentences: np.ndarray) -> list[float]:
        return [of_totals(system[sentences].sum(axis=0)) for system in systems]

    whole = scores_of(np.arange(count))
    scores = np.array([scores_of(rng.integers(count, size=count)) for _ in range(_RESAMPLES)])
    low, high = np.sort(scores[:, -1])[[_RESAMPLES // 40, -_RESAMPLES // 40 - 1]]
    gaps, gap = abs(scores[:, 0] - scores[:, -1]), abs(whole[0] - whole[-1])
    # The test counts the resamples that differ by more than the whole set does, which would make a tie significant.
    p = float(((gaps - gaps.mean() > gap).sum() + 1) / (_RESAMPLES + 1)) if gap else 1.0
    return Bootstrap(float(high - low) / 2, p if len(systems) > 1 else None)


def seed_p(scores: Sequence[float], baseline: Sequence[float], groups: Sequence[Sequence[float]]) -> float | None:
    """A two-sided t-test, with the variance among seeds pooled over all `groups`. None if none has two seeds."""
    variance, freedom = pooled_variance(groups)
    if not freedom:
        return None
    difference = abs(statistics.mean(scores) - statistics.mean(baseline))
    error = math.sqrt(variance * (1 / len(scores) + 1 / len(baseline)))
    return float(2 * stats.t.sf(difference / error, freedom)) if error else float(not difference)


def pooled_variance(groups: Sequence[Sequence[float]]) -> tuple[float, int]:
    """Within the groups, and its degrees of freedom."""
    freedom = sum(len(group) - 1 for group in groups)
    return sum(statistics.pvariance(group) * len(group) for group in groups) / (freedom or 1), freedom


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's (1979) correction: each is raised so that it counts at the usual level among so many tests."""
    order = np.argsort(p_values)
    raised = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(raised, 1)[np.argsort(order)].tolist()
