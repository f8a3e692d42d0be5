"""BPE dropout (Provilkov et al., 2020), within each piece of the usual segmentation.

SentencePiece has it too, but its draws differ from one process to the next whatever the seed, so no run could resume.
"""

import functools
import itertools
import random
from collections.abc import Sequence

from transformer.tokenizers.protocol import Tokenizer

_SPELLINGS_BITS = 5  # A piece is spelt in 32 random ways once, and each occurrence takes one of them.


class BpeDropout:
    def __init__(self, tokenizer: Tokenizer, rate: float, seed: str) -> None:
        self._tokenizer, self._rate, self._rng = tokenizer, rate, random.Random(seed)
        self._scores = tokenizer.merge_scores()
        self._spellings = functools.cache(self._spell_at_random)

    def __call__(self, sentences: list[Sequence[int]]) -> list[list[int]]:
        spellings, draw = self._spellings, self._rng.getrandbits
        return [[part for token in ids for part in spellings(token)[draw(_SPELLINGS_BITS)]] for ids in sentences]

    def _spell_at_random(self, token: int) -> list[list[int]]:
        (piece,), count = self._tokenizer.pieces([token]), 2**_SPELLINGS_BITS
        if not all(text in self._scores for text in (piece, *piece)):  # A byte, or a special token.
            return [[token]] * count
        ids = functools.cache(self._tokenizer.ids)
        return [ids(self._merged(piece)) for _ in range(count)]

    def _merged(self, piece: str) -> tuple[str, ...]:
        """From its characters, by the best merge each time. One that is skipped stays skipped, as in SentencePiece."""
        bounds, skipped = list(range(len(piece) + 1)), set[tuple[int, int]]()
        while merges := [
            (self._scores[piece[start:end]], -start, middle, end)
            for start, middle, end in zip(bounds, bounds[1:], bounds[2:], strict=False)
            if piece[start:end] in self._scores and (start, end) not in skipped
        ]:
            _, minus_start, middle, end = max(merges)
            if self._rng.random() < self._rate:
                skipped.add((-minus_start, end))
            else:
                bounds.remove(middle)
        return tuple(piece[start:end] for start, end in itertools.pairwise(bounds))
