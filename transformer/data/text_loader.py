"""The batch of running text at any step, as a pure function of the seed and the step. It keeps no list of its rows."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from transformer.config.schema import Config
from transformer.data.batch import Batch, Example, Examples, RowLengths
from transformer.data.pretraining import window_examples, window_length
from transformer.data.shards import Tokens
from transformer.tokenizers.protocol import Tokenizer

Numbers = Int[np.ndarray, " count"]

_ROUNDS = 6
_SAMPLED_ROWS = 16


class TextLoader:
    """A pass over a corpus cuts it into windows from a random offset, and takes them in a random order.

    An epoch has each corpus's windows as many times as its weight says. A fraction is carried into the next epoch.
    """

    def __init__(
        self,
        corpora: Sequence[tuple[Tokens, float]],
        tokenizer: Tokenizer,
        config: Config,
        teachers: Sequence[RowLengths] = (),
    ) -> None:
        self._corpora, self._tokenizer, self._config = [tokens for tokens, _ in corpora], tokenizer, config
        self._row_lengths = [config.row_lengths, *teachers]
        self._window, self._windows_a_row = (
            window_length(config, tokenizer),
            config.data.row_length // config.data.max_length,
        )
        self._windows = [-(-tokens.size // self._window) for tokens in self._corpora]
        counts = [max(round(windows * weight), 1) for windows, (_, weight) in zip(self._windows, corpora, strict=True)]
        self._starts = np.cumsum([0, *counts])
        self.rows_per_epoch = max(sum(counts) // self._windows_a_row, 1)

    @property
    def fill(self) -> list[float]:
        """Of the encoder's rows and of the decoder's."""
        return [0.0 if side is None else float(np.mean(side.segments > 0)) for side in self._sample[:2]]

    @property
    def target_share(self) -> float:
        """Of the tokens that the decoder reads."""
        return float(self._sample.target.is_target.sum() / max((self._sample.target.segments > 0).sum(), 1))

    def batch(self, step: int, rows: Numbers) -> Batch:
        return self.batches(step, rows)[0]

    def batches(self, step: int, rows: Numbers) -> tuple[Batch, ...]:
        """These rows of the global batch at `step`, from 1, and then each teacher's. Rows past its end are empty."""
        config, places, each = self._config, np.flatnonzero(rows < self._config.rows), self._windows_a_row
        numbers = (((step - 1) * config.rows + rows[places].astype(np.int64))[:, None] * each + np.arange(each)).ravel()
        examples, starts, their_rows = list[Example](), list[int](), list[int]()
        for number, place, window in zip(numbers.tolist(), np.repeat(places, each), self._read(numbers), strict=True):
            rng = np.random.default_rng([config.seed, number])
            made, own_starts = window_examples(window[1:], int(window[0]), self._tokenizer, rng, config)
            made = self._that_fit(made)
            examples += made
            starts += own_starts[: len(made)]
            their_rows += [int(place)] * len(made)
        if not examples:  # Padding is read from the first token.
            examples, starts = [Example([0], [0])], [0]
        joined = Examples.of(examples, np.array(starts), with_values=config.data.task == "masked_lm")
        contents = np.arange(len(their_rows)), np.array(their_rows, int), len(rows)
        return tuple(joined.batch(*contents, row_lengths) for row_lengths in self._row_lengths)

    @functools.cached_property
    def _sample(self) -> Batch:
        return self.batch(1, np.arange(min(self._config.rows, _SAMPLED_ROWS)))

    def _read(self, numbers: Numbers) -> Int[np.ndarray, "count window"]:
        """The windows with these numbers in the run, each after the token before it."""
        seed, size = self._config.seed, int(self._starts[-1])
        epochs, places = np.divmod(numbers, size)
        places = shuffled(places, size, _hashed(epochs, seed))
        corpora = np.searchsorted(self._starts, places, side="right") - 1
        windows = np.empty((len(numbers), 1 + self._window), np.int32)
        for corpus in np.unique(corpora).tolist():
            is_its, (first, last), tokens = corpora == corpus, self._starts[corpus : corpus + 2], self._corpora[corpus]
            passes, turns = np.divmod(epochs[is_its] * (last - first) + places[is_its] - first, self._windows[corpus])
            keys = _hashed(passes, _hashed(np.array([corpus]), seed + 2**32))
            offsets = (keys % np.uint64(tokens.size)).astype(np.int64)
            windows[is_its] = tokens.read(
                offsets + shuffled(turns, self._windows[corpus], keys) * self._window, 1 + self._window
            )
        return windows

    def _that_fit(self, examples: list[Example]) -> list[Example]:
        """Among very many documents, their special tokens may not. The shortest then wait for another epoch."""
        source, target = (length // self._windows_a_row for length in self._row_lengths[0])
        while True:
            sources, targets = sum(len(one.source) for one in examples), sum(len(one.target) for one in examples)
            if (sources <= source and targets <= target) if source else sources + targets <= target:
                return examples
            examples.remove(min(examples, key=lambda example: len(example.source)))


def shuffled(places: Numbers, size: int, keys: np.ndarray) -> Numbers:
    """Where a random permutation of range(size) takes each place. Places with the same key get the same permutation.

    A Feistel network permutes the next power of four, and is applied again to whatever it takes past the size.
    """
    half = np.uint64(-(-max(size - 1, 1).bit_length() // 2))
    mask, values, is_pending = np.uint64(2 ** int(half) - 1), places.astype(np.uint64), np.ones(len(places), bool)
    while is_pending.any():
        left, right = values[is_pending] >> half, values[is_pending] & mask
        for turn in range(_ROUNDS):
            left, right = right, left ^ (_hashed(right, keys[is_pending] + np.uint64(turn)) & mask)
        values[is_pending] = left << half | right
        is_pending = values >= size
    return values.astype(np.int64)


def _hashed(values: np.ndarray, key: np.ndarray | int) -> np.ndarray:
    """SplitMix64's finaliser."""
    bits: Any = (values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) ^ np.asarray(key, np.uint64)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)
