"""Sentences as the model takes them: several to a row of fixed length."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, Integer


class Sequences(NamedTuple):
    """Segments number the sentences of a row from 1, and are 0 on padding. Positions restart in each sentence."""

    tokens: Int[Any, "batch length"]
    positions: Int[Any, "batch length"]
    segments: Int[Any, "batch length"]


class Batch(NamedTuple):
    """The target's tokens are the labels shifted right by one. One-sided text has no source."""

    source: Sequences | None
    target: Sequences
    labels: Int[Any, "batch length"]


@dataclasses.dataclass(frozen=True)
class TokenPairs:
    """Sentences end to end in one array, each source before its target. A source of length 0 means there is none."""

    tokens: Integer[np.ndarray, " tokens"]
    lengths: Integer[np.ndarray, "pairs 2"]
    eos: int

    @classmethod
    def of(cls, sources: Sequence[list[int]], targets: Sequence[list[int]], eos: int) -> "TokenPairs":
        sentences = [sentence for pair in zip(sources, targets, strict=True) for sentence in pair]
        lengths = np.fromiter(map(len, sentences), np.int32).reshape(-1, 2)
        return cls(np.fromiter(itertools.chain.from_iterable(sentences), np.int32), lengths, eos)

    def batch(
        self, pairs: Integer[np.ndarray, " count"], rows: Integer[np.ndarray, " count"], shape: tuple[int, int]
    ) -> Batch:
        """Puts pair `pairs[i]` in row `rows[i]`. `rows` must not decrease."""
        first_in_row = np.searchsorted(rows, rows)
        segments = np.arange(len(rows)) - first_in_row + 1

        def lay_out(starts: np.ndarray, lengths: np.ndarray) -> Sequences:
            before = np.cumsum(lengths) - lengths
            owner = np.repeat(np.arange(len(rows)), lengths)
            positions = np.arange(len(owner)) - before[owner]
            places = (rows * shape[1] + before - before[first_in_row])[owner] + positions
            arrays = np.zeros((3, shape[0] * shape[1]), np.int32)
            arrays[:, places] = self.tokens[starts[owner] + positions], positions, segments[owner]
            return Sequences(*arrays.reshape(3, *shape))

        starts, (source_lengths, target_lengths) = self._starts[pairs], self.lengths[pairs].T.astype(int)
        labels = lay_out(starts + source_lengths, target_lengths)
        shifted = np.where(labels.positions == 0, self.eos, np.roll(labels.tokens, 1, axis=1))
        source = lay_out(starts, source_lengths) if self.lengths[0, 0] else None
        return Batch(source, labels._replace(tokens=shifted), labels.tokens)

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        sizes = self.lengths.sum(axis=1, dtype=np.int64)
        return np.cumsum(sizes) - sizes
