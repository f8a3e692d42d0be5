"""Fits loss = floor + scale · compute^-exponent to several variants, and says how much compute each is worth."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import optimize, stats

from transformer.config.metrics import LEVEL

Points = Float[np.ndarray, "budgets 2"]  # Compute and loss.


class Laws(NamedTuple):
    """All the variants have one floor, since that is the text's own entropy."""

    values: Float[np.ndarray, " parameters"]  # The floor, and then each variant's log scale and exponent.
    covariance: Float[np.ndarray, "parameters parameters"]
    freedom: int
    unit: float  # Of compute.

    def of(self, variant: int) -> tuple[float, float, float]:
        """The floor, the scale and the exponent, for compute in FLOPs."""
        floor, log_scale, exponent = _own(self.values, variant).tolist()
        return floor, float(np.exp(log_scale) * self.unit**exponent), exponent

    def loss(self, variant: int, compute: float) -> float:
        return float(_loss(_own(self.values, variant), compute / self.unit))

    def log_multiplier(self, variant: int, loss: float) -> tuple[float, float]:
        """Of the first variant's compute over this one's, for that loss. With half the width of its 95% interval."""

        def of_values(values: np.ndarray) -> float:
            first, own = (_own(values, one) for one in (0, variant))
            gap = np.log(loss - values[0])
            return float((first[1] - gap) / first[2] - (own[1] - gap) / own[2])

        return self._with_interval(of_values)

    def _with_interval(self, function: Callable[[np.ndarray], float]) -> tuple[float, float]:
        """The delta method, with Student's t."""
        slope = optimize.approx_fprime(self.values, function)
        error = np.sqrt(max(slope @ self.covariance @ slope, 0))
        return function(self.values), float(stats.t.isf(LEVEL / 2, self.freedom) * error)


def fit_laws(variants: Sequence[Points]) -> Laws:
    """Least squares on the logarithm of the loss. Each variant needs three budgets."""
    every = np.concatenate(variants)
    unit, lowest = float(stats.gmean(every[:, 0])), every[:, 1].min()

    def residuals(values: np.ndarray) -> np.ndarray:
        fitted = [_loss(_own(values, n), points[:, 0] / unit) for n, points in enumerate(variants)]
        return np.log(np.concatenate(fitted) / every[:, 1])

    def from_floor(floor: float) -> optimize.OptimizeResult:
        lines = [np.polyfit(np.log(points[:, 0] / unit), np.log(points[:, 1] - floor), 1) for points in variants]
        start = [floor, *(value for slope, height in lines for value in (height, max(-slope, 1e-3)))]
        bounds = [0, *[-np.inf, 1e-4] * len(variants)], [lowest, *[np.inf] * 2 * len(variants)]
        return optimize.least_squares(residuals, start, bounds=bounds, x_scale="jac")

    best = min(map(from_floor, lowest * np.array([0.1, 0.5, 0.9])), key=lambda result: result.cost)
    freedom = len(every) - len(best.x)
    return Laws(best.x, np.linalg.pinv(best.jac.T @ best.jac) * 2 * best.cost / max(freedom, 1), freedom, unit)


def _own(values: np.ndarray, variant: int) -> np.ndarray:
    return values[[0, 1 + 2 * variant, 2 + 2 * variant]]


def _loss(law: np.ndarray, compute: np.ndarray | float) -> np.ndarray:
    return law[0] + np.exp(law[1]) * compute ** -law[2]
