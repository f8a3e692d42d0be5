"""What the searches take and give.

A search is a state that `advance` moves on by one token, given the log-probabilities of what may follow `last`. Every
array in it has one row for each sentence, and rows never meet. So sentences may be at different positions, and a
finished one may give its row to another.
"""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer.config.schema import DecodeConfig


class Rules(NamedTuple):
    """What holds for all sentences. A search starts from the end token, and keeps its `nbest` best hypotheses."""

    config: DecodeConfig
    eos: int
    banned: tuple[int, ...] = ()
    nbest: int = 1


class Constraints(NamedTuple):
    """For each sentence: the most tokens it may have, and the tokens it must start with, then -1 to the row's end."""

    limits: Int[Array, " batch"]
    prefixes: Int[Array, "batch length"]

    def forced_at(self, positions: Int[Array, " batch"]) -> Int[Array, " batch"]:
        return jnp.take_along_axis(self.prefixes, positions[:, None], axis=1, mode="clip")[:, 0]


class Hypotheses(NamedTuple):
    """Best first. A length counts the end token, unless the limit came first. An empty place has a score of -inf."""

    tokens: Int[Array, "batch count length"]
    lengths: Int[Array, "batch count"]
    log_probabilities: Float[Array, "batch count"]
    scores: Float[Array, "batch count"]


class Search(Protocol):
    """`last[i, j]` stands at `positions[i]`, and extends the hypothesis that was in place `parents[i, j]`."""

    @property
    def last(self) -> Int[Array, "batch beams"]: ...
    @property
    def parents(self) -> Int[Array, "batch beams"]: ...
    @property
    def positions(self) -> Int[Array, " batch"]: ...
    @property
    def is_alive(self) -> Bool[Array, " batch"]: ...
    @property
    def found(self) -> Hypotheses: ...
    def advance(self, next_token: Float[Array, "batch beams vocab"]) -> "Search": ...
