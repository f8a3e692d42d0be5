"""Whether a difference in scores exceeds the noise of the test set, and that of the seed."""

import logging
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from sacrebleu.significance import PairedTest
from scipy import stats

from transformer.evaluation.error_rates import ErrorRate
from transformer.evaluation.metrics import OfSentences, Scorer
from transformer.evaluation.references import References

LEVEL = 0.05
_RESAMPLES, _SEED = 1000, 12345


class Bootstrap(NamedTuple):
    """`interval` is half the width of the score's 95% interval. `p` is None without a baseline."""

    interval: float | None
    p: float | None


def bootstrap(
    scorer: Scorer, hypotheses: Sequence[str], references: References, baseline: Sequence[str] | None = None
) -> Bootstrap:
    """sacreBLEU's paired bootstrap, with its 1,000 resamples and its seed."""
    systems = [lines for lines in (baseline, hypotheses) if lines is not None]
    if isinstance(scorer, OfSentences):
        values = [scorer.values(lines, references) for lines in systems]
        return _resampled(values, lambda total: total / len(values[0])) if values[0].ndim else Bootstrap(None, None)
    if isinstance(scorer, ErrorRate):
        return _resampled([scorer.counts(lines, references) for lines in systems], scorer.of_totals)
    logging.getLogger("sacrebleu").setLevel(logging.WARNING)
    named: Any = [("", scorer.prepared(lines)) for lines in systems]
    _, results = PairedTest(named, {"": scorer.metric}, list(map(scorer.prepared, references.streams)), "bs")()
    *_, (*others, result) = results.values()
    # sacreBLEU counts the resamples that differ by more than the whole set does, so it finds no difference significant.
    is_tie = bool(others) and others[0].score == result.score  # type: ignore[union-attr]
    return Bootstrap(float(result.ci), 1.0 if is_tie else result.p_value)  # type: ignore[union-attr, arg-type]


def _resampled(systems: list[np.ndarray], of_totals: Callable[[np.ndarray], float]) -> Bootstrap:
    values, rng = np.stack(systems), np.random.default_rng(_SEED)
    count = values.shape[1]
    totals = (values[:, rng.integers(count, size=count)].sum(axis=1) for _ in range(_RESAMPLES))
    means = np.array([list(map(of_totals, each)) for each in totals])
    low, high = np.sort(means[:, -1])[[_RESAMPLES // 40, -_RESAMPLES // 40 - 1]]
    gaps, gap = abs(means[:, 0] - means[:, -1]), abs(of_totals(values[0].sum(0)) - of_totals(values[-1].sum(0)))
    p = float(((gaps - gaps.mean() > gap).sum() + 1) / (_RESAMPLES + 1)) if gap else 1.0
    return Bootstrap(float(high - low) / 2, p if len(systems) > 1 else None)


def seed_p(scores: Sequence[float], baseline: Sequence[float], groups: Sequence[Sequence[float]]) -> float | None:
    """A two-sided t-test, with the variance among seeds pooled over all `groups`. None if none has two seeds."""
    freedom = sum(len(group) - 1 for group in groups)
    if not freedom:
        return None
    variance = sum(statistics.pvariance(group) * len(group) for group in groups) / freedom
    difference = abs(statistics.mean(scores) - statistics.mean(baseline))
    error = math.sqrt(variance * (1 / len(scores) + 1 / len(baseline)))
    return float(2 * stats.t.sf(difference / error, freedom)) if error else float(not difference)
