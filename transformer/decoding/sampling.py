"""Ancestral sampling with a temperature, top-k and top-p."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Key, UInt32

from transformer.decoding.processors import (
    States,
    after_tokens,
    apply_processors,
    ban_tokens,
    first_states,
    penalise_repeats,
)
from transformer.decoding.search import Constraints, Hypotheses, SamplingParameters, SearchOptions


def reshape_distribution(
    logits: Float[Array, "batch vocab"], top_k: int, parameters: SamplingParameters
) -> Float[Array, "batch vocab"]:
    """Logits after the temperature, then top-k, then top-p. Tokens tied with the last one kept are kept too."""
    logits = (logits - logits.max(-1, keepdims=True)) / parameters.temperature[:, None]
    if 0 < top_k < logits.shape[-1]:
        largest, _ = jax.lax.top_k(logits, top_k)  # A slice of these would make XLA sort the whole vocabulary.
        logits = jnp.where(logits >= largest.min(-1, keepdims=True), logits, -jnp.inf)

    def cut_the_tail(logits: Array) -> Array:
        return jnp.where(_nucleus(jax.nn.softmax(logits), jnp.asarray(parameters.top_p)[:, None]), logits, -jnp.inf)

    return jax.lax.cond(jnp.any(parameters.top_p < 1), cut_the_tail, lambda logits: logits, logits)


def _nucleus(probabilities: Float[Array, "batch vocab"], mass: Float[Array, "batch 1"]) -> Bool[Array, "batch vocab"]:
    """The likeliest tokens that together reach `mass`.

    Positive floats order as their bits do, so the threshold is found exactly, bit by bit, far faster than by sorting.
    """
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)

    def try_bit(index: Array, threshold: Array) -> Array:
        higher = threshold | (1 << (29 - index))
        reaches = jnp.where(bits >= higher, probabilities, 0).sum(-1, keepdims=True) >= mass
        return jnp.where(reaches, higher, threshold)

    return bits >= jax.lax.fori_loop(0, 30, try_bit, jnp.zeros_like(bits[..., :1]))


def draw(key: Key[Array, ""], probabilities: Float[Array, " vocab"]) -> Int[Array, ""]:
    """A group of tokens, and then one of its own, which takes far fewer random numbers than one for every token.

    The inverse CDF would take only one, but it has so many steps that rounding, which varies by batch, moves it.
    """
    size = math.isqrt(len(probabilities))
    groups = jnp.pad(probabilities, (0, -len(probabilities) % size)).reshape(-1, size)
    first, second = jax.random.split(key)
    group = jax.random.categorical(first, jnp.log(groups.sum(axis=1)))
    return group * size + jax.random.categorical(second, jnp.log(groups[group]))


class Sample(struct.PyTreeNode):
    """One sample a row, drawn with that row's own key. Its score is the model's log-probability, before reshaping."""

    options: SearchOptions = struct.field(pytree_node=False)
    constraints: Constraints
    keys: UInt32[Any, "batch words"]
    positions: Int[Any, " batch"]
    tokens: Int[Any, "batch length"]
    last: Int[Any, "batch 1"]
    log_probabilities: Float[Any, " batch"]
    is_alive: Bool[Any, " batch"]
    states: States

    @classmethod
    def start(
        cls,
        options: SearchOptions,
        constraints: Constraints,
        of_prefixes: Float[Array, " batch"],
        keys: Key[Array, " batch"],
    ) -> "Sample":
        return cls(
            options,
            constraints,
            jax.random.key_data(keys),
            positions=constraints.prefix_lengths,
            tokens=constraints.prefixes,
            last=constraints.last_given[:, None],
            log_probabilities=of_prefixes,
            is_alive=constraints.limits > 0,
            states=first_states(constraints, 1),
        )

    @property
    def parents(self) -> Int[Array, "batch 1"]:
        return jnp.zeros_like(self.last)

    @property
    def found(self) -> Hypotheses:
        log_probabilities = self.log_probabilities[:, None]
        return Hypotheses(self.tokens[:, None], self.positions[:, None], log_probabilities, log_probabilities)

    def advance(self, logits: Float[Array, "batch 1 vocab"]) -> "Sample":
        next_token, written = jax.nn.log_softmax(logits), (self.constraints, self.tokens[:, None], self.positions)
        allowed = ban_tokens(
            penalise_repeats(logits, self.options.repetition_penalty, *written), self.options, *written
        )
        if self.options.processors:
            allowed = apply_processors(jax.nn.log_softmax(allowed), self.options, self.states, *written)
        allowed = allowed[:, 0]
        keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(self.keys), self.positions)
        probabilities = jax.nn.softmax(reshape_distribution(allowed, self.options.top_k, self.constraints.parameters))
        drawn = jax.vmap(draw)(keys, probabilities)
        rows, positions = jnp.arange(len(drawn)), self.positions + self.is_alive
        must_end = self.options.force_last & (positions >= self.constraints.limits)
        last = jnp.where(must_end, self.options.ends[0], drawn)
        states, has_ended = after_tokens(self.options, self.states, last[:, None])
        gained = jnp.where(self.is_alive & ~must_end, next_token[rows, 0, last], 0)
        return self.replace(
            positions=positions,
            tokens=self.tokens.at[rows, self.positions].set(last, mode="drop"),
            last=last[:, None],
            log_probabilities=self.log_probabilities + gained,
            is_alive=self.is_alive & ~has_ended[:, 0] & (positions < self.constraints.limits),
            states=states,
        )
