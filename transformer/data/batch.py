"""Examples, and how an architecture reads them: several to a row of fixed length."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Integer

from transformer.errors import UserError

Indices = Integer[np.ndarray, " count"]
RowLengths = tuple[int, int]  # Of the encoder's rows, which is 0 without an encoder, and of the decoder's.


class Example(NamedTuple):
    """What a task makes. `weights`, and each of `fields`, has a number for each target token, or one for them all."""

    source: Sequence[int]
    target: Sequence[int]
    weights: Sequence[float] | float = 1.0
    fields: Mapping[str, Sequence[float] | float] | None = None


class Sequences(NamedTuple):
    """Segments number the examples of a row from 1, and are 0 on padding. Positions restart in each example."""

    tokens: Int[Any, "batch length"]
    positions: Int[Any, "batch length"]
    segments: Int[Any, "batch length"]
    is_prompt: Bool[Any, "batch length"] | None = None  # In a decoder-only model, the inputs that predict the source.

    @classmethod
    def of(cls, sentences: Any, length: int | None = None) -> "Sequences":
        """One sentence a row, padded to `length` or to the longest."""
        import jax.numpy as jnp

        rows = [np.asarray(sentence) for sentence in sentences]
        if not rows or any(row.ndim != 1 or (row.size and row.dtype.kind not in "iu") for row in rows):
            raise UserError("Sequences.of needs a list of token ids for each sentence, such as [[5, 6, 7], [8]].")
        longest = max(map(len, rows))
        if length is not None and length < longest:
            raise UserError(f"A sentence has {longest} tokens, which is more than length={length}.")
        return cls(*map(jnp.asarray, padded(rows, length or max(longest, 1))[:3]))

    @property
    def is_target(self) -> Bool[Any, "batch length"]:
        """Where the decoder predicts a target token."""
        return self.segments > 0 if self.is_prompt is None else (self.segments > 0) & ~self.is_prompt


def padded(sentences: Sequence[Any], length: int) -> Sequences:
    tokens, segments = np.zeros((2, len(sentences), length), np.int32)
    for row, sentence in enumerate(sentences):
        tokens[row, : len(sentence)], segments[row, : len(sentence)] = sentence, 1
    return Sequences(tokens, np.arange(length, dtype=np.int32) * segments, segments)


class _Batch(NamedTuple):
    source: Sequences | None
    target: Sequences
    labels: Int[Any, "batch length"]
    weights: Float[Any, "batch length"]
    fields: dict[str, Float[Any, "batch length"]]


class Batch(_Batch):
    """The target's tokens are the labels shifted right by one. A decoder-only model has no `source`.

    `weights` scale each label's loss. They are 0 on padding and on a prompt, and by default 1 elsewhere.
    """

    def __new__(cls, source: Any, target: Any, labels: Any, weights: Any = None, fields: Any = None) -> "Batch":
        if weights is None and hasattr(target.segments, "astype"):
            weights = target.is_target.astype(np.float32)
        return super().__new__(cls, source, target, labels, weights, fields or {})


@dataclasses.dataclass(frozen=True)
class Examples:
    """Examples end to end in one array, each source before its target."""

    tokens: Integer[np.ndarray, " tokens"]
    lengths: Integer[np.ndarray, "examples 2"]
    start: int | Integer[np.ndarray, " examples"]  # The decoder's first input.
    # The loss weights and the fields of a researcher's task. Each has a value for every token, which is 0 in a source.
    values: Mapping[str, Float[np.ndarray, " tokens"]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, examples: Sequence[Example], start: int | Indices, with_values: bool = False) -> "Examples":
        sides = [side for example in examples for side in example[:2]]
        lengths = np.fromiter(map(len, sides), np.int32).reshape(-1, 2)
        tokens = np.fromiter(itertools.chain.from_iterable(sides), np.int32)
        values: dict[str, list[np.ndarray]] = {}
        for source, target, weights, fields in examples if with_values else ():
            for name, value in {"weights": weights, **(fields or {})}.items():
                values.setdefault(name, []).extend([np.zeros(len(source)), np.resize(value, len(target))])
        return cls(
            tokens, lengths, start, {name: np.concatenate(one, dtype=np.float32) for name, one in values.items()}
        )

    def lengths_in(self, has_encoder: bool) -> Integer[np.ndarray, "examples 2"]:
        """What each takes of an encoder's row and of a decoder's."""
        return self.lengths if has_encoder else self.lengths @ np.array([[0, 1], [0, 1]], self.lengths.dtype)

    def batch(self, indices: Indices, rows: Indices, num_rows: int, row_lengths: RowLengths) -> Batch:
        """Puts example `indices[i]` in row `rows[i]`. `rows` must not decrease.

        Without an encoder, the decoder reads each source as a prompt before its target.
        """
        first_in_row = np.searchsorted(rows, rows)
        starts, (source_lengths, target_lengths) = self._starts[indices], self.lengths[indices].T.astype(int)

        def lay_out(starts: np.ndarray, lengths: np.ndarray, row_length: int) -> tuple[Sequences, Any, Any]:
            """Also gives each token's example and its index in `tokens`."""
            before = np.cumsum(lengths) - lengths
            owners = np.repeat(np.arange(len(rows)), lengths)
            positions = np.arange(len(owners)) - before[owners]
            places = (rows * row_length + before - before[first_in_row])[owners] + positions
            arrays = np.zeros((4, num_rows * row_length), np.int64)
            arrays[:, places] = positions, owners - first_in_row[owners] + 1, owners, starts[owners] + positions
            positions, segments, owners, sources = arrays.reshape(4, num_rows, row_length)
            tokens = self.tokens[sources] * (segments > 0)
            return Sequences(*(x.astype(np.int32) for x in (tokens, positions, segments))), owners, sources

        def of_owners(values: np.ndarray) -> np.ndarray:
            return np.append(values, 0)[owners]  # A batch may be all padding.

        if row_lengths[0]:
            source, is_prompt = lay_out(starts, source_lengths, row_lengths[0])[0], None
            labels, owners, places = lay_out(starts + source_lengths, target_lengths, row_lengths[1])
        else:
            labels, owners, places = lay_out(starts, source_lengths + target_lengths, row_lengths[1])
            source, is_prompt = None, (labels.positions < of_owners(source_lengths)) & (labels.segments > 0)
        first = of_owners(np.broadcast_to(self.start, len(self.lengths))[indices]) * (labels.segments > 0)
        shifted = np.where(labels.positions == 0, first, np.roll(labels.tokens, 1, axis=1)).astype(np.int32)
        values = {name: one[places] * (labels.segments > 0) for name, one in self.values.items()}
        target = labels._replace(tokens=shifted, is_prompt=is_prompt)
        return Batch(source, target, labels.tokens, values.pop("weights", None), values)

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        sizes = self.lengths.sum(axis=1, dtype=np.int64)
        return np.cumsum(sizes) - sizes
