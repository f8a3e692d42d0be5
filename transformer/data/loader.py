"""The batch at any step, as a pure function of the seed and the step."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Int

from transformer.config.schema import Config
from transformer.data.batch import Batch, Examples, RowLengths
from transformer.data.packing import pack

S = TypeVar("S")
T = TypeVar("T")


class Variant(NamedTuple):
    """One version of the training text. An example is seen its corpus's weight times an epoch, on average."""

    examples: Examples
    corpora: Sequence[tuple[int, float]]  # The size and weight of each, in order.
    # Laid out beside them: the same examples as each teacher frames them, or with their rejected targets.
    companions: Sequence[Examples] = ()


class Loader:
    """The epochs take the variants in turn. `companions` are the lengths of each one's rows."""

    def __init__(
        self,
        variants: Sequence[Variant],
        rows: int,
        row_lengths: RowLengths,
        seed: int,
        companions: Sequence[RowLengths] = (),
    ) -> None:
        self._rows = rows

        @functools.lru_cache(2)  # All of a large corpus's plans would take gigabytes.
        def plan(number: int) -> _Plan:
            return _Plan(variants[number], [row_lengths, *companions], [seed, number] if number else [seed])

        self._plan = plan
        sizes = [plan(number).size for number in reversed(range(len(variants)))][::-1]
        self._variant_starts = np.cumsum([0, *sizes])
        self.rows_per_epoch, self.fill = sum(sizes) // len(sizes), plan(0).fill
        first = variants[0].examples
        # Of the tokens that the decoder reads.
        self.target_share = float(first.lengths[:, 1].sum() / first.lengths_in(row_lengths[0] > 0)[:, 1].sum())

    @classmethod
    def of(cls, variants: Sequence[Variant], config: Config, companions: Sequence[RowLengths] = ()) -> "Loader":
        return cls(variants, config.rows, config.row_lengths, config.seed, companions)

    def one_epoch(self, step: int, rows: Int[np.ndarray, " rows"]) -> tuple[Batch, ...]:
        """As `batches`, with empty rows in place of the second epoch's."""
        return self.batches(step, np.where((step - 1) * self._rows + rows < self.rows_per_epoch, rows, self._rows))

    def batch(self, step: int, rows: Int[np.ndarray, " rows"]) -> Batch:
        return self.batches(step, rows)[0]

    def batches(self, step: int, rows: Int[np.ndarray, " rows"]) -> tuple[Batch, ...]:
        """These rows of the global batch at `step`, from 1, and then each companion's. Rows past its end are empty."""
        is_real, starts = rows < self._rows, self._variant_starts
        rounds, places = np.divmod((step - 1) * self._rows + np.minimum(rows, self._rows - 1), starts[-1])
        numbers = np.searchsorted(starts, places, side="right") - 1

        def of_variant(number: int) -> tuple[Batch, ...]:
            indices = np.where(is_real & (numbers == number), places - starts[number], -1)
            return self._plan(number).batches(rounds, indices)

        import jax  # Here, so that preparing data does not load it.

        first, *others = dict.fromkeys(map(int, np.ravel(numbers)))
        batches = of_variant(first)
        for number in others:
            batches = jax.tree.map(
                functools.partial(np.where, (numbers == number)[:, None]), of_variant(number), batches
            )
        return batches


class _Plan:
    """A variant's rows are planned once, as bins for examples of certain lengths.

    Each epoch shuffles the rows, and deals the examples anew among the bins of their lengths. So an example meets
    others every epoch, yet every epoch has the same number of rows, and any step is found at once.

    A place is an index into the examples in their order by kind: by corpus, then by lengths. For the fraction in a
    corpus's weight, neighbouring places share a bin that holds the longest of them, and take turns in it.
    """

    def __init__(self, variant: Variant, row_lengths: Sequence[RowLengths], seed: list[int]) -> None:
        # Copies, so that the index that each builds is freed with the plan.
        framings = [dataclasses.replace(one) for one in (variant.examples, *variant.companions)]
        self._framings, self._seed, room = list(zip(framings, row_lengths, strict=False)), seed, row_lengths[0]
        # Each example gets room for its longest framing. A teacher's rows have a margin for one that fills a row.
        needs = functools.reduce(np.maximum, (one.lengths_in(has_encoder=room[0] > 0) for one in framings))
        needs = np.minimum(needs, np.array(room, needs.dtype))
        sizes, base = [size for size, _ in variant.corpora], max(room) + 1
        kinds = (np.repeat(np.arange(len(sizes)), sizes) * base + needs[:, 0]) * base + needs[:, 1]
        self._by_kind = np.argsort(kinds, kind="stable")
        self._kind_starts = np.flatnonzero(np.diff(kinds[self._by_kind])) + 1

        by_place = needs[self._by_kind]
        places, self._shared = _places(variant.corpora)
        longest = [np.maximum.reduceat(by_place[: bounds[-1]], bounds[:-1]) for bounds in self._shared]
        lengths = np.concatenate([by_place[places], *longest])
        # Shared bins are numbered after the last place.
        bins = np.concatenate([places, len(by_place) + np.arange(len(lengths) - len(places))])
        rows = pack(lengths, room)
        self._bins = bins[np.argsort(rows, kind="stable")]
        self._row_starts = np.concatenate([[0], np.cumsum(np.bincount(rows))])
        self.size = len(self._row_starts) - 1
        self.fill = (lengths.sum(axis=0, dtype=np.int64) / self.size / np.maximum(room, 1)).tolist()
        self._epochs: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def batches(self, epochs: Int[np.ndarray, " rows"], indices: Int[np.ndarray, " rows"]) -> tuple[Batch, ...]:
        """The row at each index of an epoch. One at -1 is empty."""
        chosen, places = [np.zeros(0, int)], [np.zeros(0, int)]
        for place in np.flatnonzero(indices >= 0).tolist():
            row_order, dealt = self._epoch(int(epochs[place]))
            row = row_order[indices[place]]
            start, end = self._row_starts[row : row + 2]
            chosen.append(dealt[self._bins[start:end]])
            places.append(np.full(end - start, place))
        contents = np.concatenate(chosen), np.concatenate(places), len(indices)
        return tuple(examples.batch(*contents, row_lengths) for examples, row_lengths in self._framings)

    def _epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        if epoch not in self._epochs:
            self._epochs = {epoch: self._plan_epoch(epoch)}
        return self._epochs[epoch]

    def _plan_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The order of the rows, and the example in each place and each shared bin."""
        row_order, dealt = self._shuffle(epoch)
        in_turn = []
        for bounds in self._shared:
            sharers = np.diff(bounds)
            # They keep their places until all have had a turn.
            _, dealt_for_the_round = self._shuffle(epoch - epoch % int(sharers.max()))
            in_turn.append(dealt_for_the_round[bounds[:-1] + epoch % sharers])
        return row_order, np.concatenate([dealt, *in_turn])

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        # NumPy promises that RandomState's streams never change, so a run resumes alike after an upgrade.
        rng = np.random.RandomState([*self._seed, epoch])
        dealt = self._by_kind.copy()
        for kind in np.split(dealt, self._kind_starts):
            rng.shuffle(kind)
        return rng.permutation(self.size), dealt


def in_an_epoch(size: int, weight: float) -> int:
    """How many examples a corpus gives."""
    return max(round(size * weight), min(size, 1))


def _places(corpora: Sequence[tuple[int, float]]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The place of each bin that has one of its own, and for each fractional weight, the bounds of those shared."""
    own, shared, start = [], [], 0
    for size, weight in corpora:
        count = in_an_epoch(size, weight)
        if size:
            repeats, rest = divmod(count, size)
            own.append(start + np.repeat(np.arange(size), repeats))
            if rest:
                shared.append(start + np.arange(rest + 1) * size // rest)
        start += size
    return np.concatenate(own), shared


def prefetch(load: Callable[[S], T], steps: Iterable[S], ahead: int = 2) -> Generator[T, None, None]:
    """load(step) for each step, computed on another thread while the caller works."""
    with ThreadPoolExecutor(1) as pool:
        pending: collections.deque[Future[T]] = collections.deque()
        for step in steps:
            pending.append(pool.submit(load, step))
            if len(pending) > ahead:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
