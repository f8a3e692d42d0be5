"""The batch at any step, as a pure function of the seed and the step."""

import collections
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from jaxtyping import Int

from transformer.data.batch import Batch, TokenPairs
from transformer.data.packing import pack

T = TypeVar("T")


class Loader:
    """Rows are planned once, as slots of certain lengths.

    Each epoch shuffles the rows, and deals the pairs anew among the slots of their lengths. So a pair meets other pairs
    every epoch, yet every epoch has the same number of rows, and any step is found at once.
    """

    def __init__(
        self, pairs: TokenPairs, corpora: Sequence[tuple[int, float]], rows: int, row_length: int, seed: int
    ) -> None:
        """`corpora` gives the size and weight of each, in order. A pair is seen `weight` times an epoch on average."""
        self._pairs, self._rows, self._row_length, self._seed = pairs, rows, row_length, seed
        sizes = [size for size, _ in corpora]
        base = row_length + 1
        kinds = (np.repeat(np.arange(len(sizes)), sizes) * base + pairs.lengths[:, 0]) * base + pairs.lengths[:, 1]
        self._by_kind = np.argsort(kinds, kind="stable")
        self._kind_starts = np.flatnonzero(np.diff(kinds[self._by_kind])) + 1
        # A slot is a place in the order by kind. Weights repeat or skip places evenly.
        slots = np.concatenate(
            [
                start + np.linspace(0, size, max(round(size * weight), min(size, 1)), endpoint=False).astype(int)
                for start, (size, weight) in zip(itertools.accumulate(sizes, initial=0), corpora, strict=False)
            ]
        )
        lengths = pairs.lengths[self._by_kind[slots]]
        slot_rows = pack(lengths, row_length)
        self._slots = slots[np.argsort(slot_rows, kind="stable")]
        self._row_starts = np.concatenate([[0], np.cumsum(np.bincount(slot_rows))])
        self.rows_per_epoch = len(self._row_starts) - 1
        self.fill = (lengths.sum(axis=0, dtype=np.int64) / (self.rows_per_epoch * row_length)).tolist()
        self._epoch = functools.lru_cache(2)(self._shuffle)

    def batch(self, step: int, rows: Int[np.ndarray, " rows"]) -> Batch:
        """These rows of the global batch at `step`, which counts from 1. Rows past the batch's end are empty."""
        pairs, places = [np.zeros(0, int)], [np.zeros(0, int)]
        for place, row in enumerate(rows):
            if row < self._rows:
                epoch, index = divmod((step - 1) * self._rows + int(row), self.rows_per_epoch)
                row_order, dealt = self._epoch(epoch)
                start, end = self._row_starts[row_order[index] : row_order[index] + 2]
                pairs.append(dealt[self._slots[start:end]])
                places.append(np.full(end - start, place))
        return self._pairs.batch(np.concatenate(pairs), np.concatenate(places), (len(rows), self._row_length))

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        # NumPy promises that RandomState's streams never change, so a run resumes alike after an upgrade.
        rng = np.random.RandomState([self._seed, epoch])
        dealt = self._by_kind.copy()
        for kind in np.split(dealt, self._kind_starts):
            rng.shuffle(kind)
        return rng.permutation(self.rows_per_epoch), dealt


def prefetch(load: Callable[[int], T], steps: Iterable[int], ahead: int = 2) -> Generator[T, None, None]:
    """load(step) for each step, computed on another thread while the caller works."""
    with ThreadPoolExecutor(1) as pool:
        pending: collections.deque[Future[T]] = collections.deque()
        for step in steps:
            pending.append(pool.submit(load, step))
            if len(pending) > ahead:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
