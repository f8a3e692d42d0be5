"""Minimum Bayes risk: prefer the sample that agrees best with all the samples."""

from collections.abc import Sequence

from transformer.evaluation.chrf import pairwise_chrf


def expected_chrf(samples: Sequence[str]) -> list[float]:
    """Each sample's mean chrF with every sample, itself included, as the reference."""
    return pairwise_chrf(samples).mean(axis=1).tolist()
