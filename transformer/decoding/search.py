"""What the searches take and give.

A search is a state that `advance` moves on by one token, given the logits of what may follow `last`. Every array in it
has one row for each sentence, and rows never meet. So sentences may be at different positions, and a finished one may
give its row to another.
"""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from transformer.config.schema import DecodeConfig


class SearchOptions(NamedTuple):
    """What shapes a search, so that a change compiles it again. It keeps its `nbest` best hypotheses."""

    strategy: str
    beam_size: int
    stopping: str
    top_k: int
    no_repeat_ngram: int
    repetition_penalty: float
    renormalize: bool
    force_last: bool
    ends: tuple[int, ...]  # The first is the one that is forced.
    banned: tuple[int, ...]
    processors: tuple[Any, ...]  # Those with a state.
    nbest: int
    draft_tokens: int = 0

    @classmethod
    def of(
        cls,
        config: DecodeConfig,
        ends: tuple[int, ...],
        banned: tuple[int, ...],
        nbest: int = 1,
        processors: tuple[Any, ...] = (),
    ) -> "SearchOptions":
        of_all = (
            config.no_repeat_ngram,
            config.repetition_penalty,
            config.renormalize,
            config.force_last,
            ends,
            banned,
            processors,
        )
        drafted = config.draft_tokens if config.draft else 0
        if config.strategy == "beam" and config.stopping == "heuristic" and config.beam_size > 1:
            return cls("beam", config.beam_size, "heuristic", 0, *of_all, config.beam_size)  # It needs all that end.
        if config.strategy == "beam":
            stopping = config.stopping.replace("heuristic", "first")
            return cls("beam", config.beam_size, stopping, 0, *of_all, nbest, drafted)
        return cls("sample", 1, "", config.top_k, *of_all, 1, drafted)


class SamplingParameters(NamedTuple):
    """The settings that are only numbers, so that one compiled search serves all their values."""

    alpha: Float[Any, " batch"]
    length_offset: Float[Any, " batch"]
    temperature: Float[Any, " batch"]
    top_p: Float[Any, " batch"]

    @classmethod
    def of(cls, config: DecodeConfig, batch: int) -> "SamplingParameters":
        length_offset = 5 if config.length_penalty == "gnmt" else 0
        values = (config.alpha, length_offset, max(config.temperature, 1e-30), max(config.top_p, 1e-30))
        return cls(*(np.full(batch, value, np.float32) for value in values))


class Constraints(NamedTuple):
    """What is settled about each sentence. Lengths count all that follows the decoder's first input."""

    starts: Int[Any, " batch"]  # That first input.
    prefixes: Int[Any, "batch length"]  # What is written already.
    prefix_lengths: Int[Any, " batch"]
    shortest: Int[Any, " batch"]  # No end token comes before this many.
    limits: Int[Any, " batch"]
    uncounted: Int[Any, " batch"]  # By the length penalty.
    source_lengths: Int[Any, " batch"]  # So much of the prefix is a source, whose n-grams the output may repeat.
    parameters: SamplingParameters
    states: tuple[Any, ...] = ()  # The first of each processor.

    @property
    def last_given(self) -> Int[Array, " batch"]:
        given = jnp.concatenate([self.starts[:, None], self.prefixes], axis=1)
        return jnp.take_along_axis(given, self.prefix_lengths[:, None], axis=1)[:, 0]


class Hypotheses(NamedTuple):
    """Best first. A length counts the end token, unless the limit came first. An empty place has a score of -inf."""

    tokens: Int[Array, "batch count length"]
    lengths: Int[Array, "batch count"]
    log_probabilities: Float[Array, "batch count"]
    scores: Float[Array, "batch count"]


@runtime_checkable
class Search(Protocol):
    """`last[i, j]` stands at `positions[i]`, and extends the hypothesis that was in place `parents[i, j]`."""

    @property
    def options(self) -> SearchOptions: ...
    @property
    def constraints(self) -> Constraints: ...
    @property
    def tokens(self) -> Int[Array, "batch ... length"]: ...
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
    def advance(self, logits: Float[Array, "batch beams vocab"]) -> "Search": ...
    def replace(self, **changes: Any) -> "Search": ...
