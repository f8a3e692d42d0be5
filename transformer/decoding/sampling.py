"""Ancestral sampling with a temperature, top-k and top-p."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from transformer.config.schema import DecodeConfig
from transformer.decoding.search import Constraints, Hypotheses, Step, allowed_only


def reshape_distribution(
    log_probabilities: Float[Array, "*batch vocab"], config: DecodeConfig
) -> Float[Array, "*batch vocab"]:
    """Logits after the temperature, then top-k, then top-p. Tokens tied with the last one kept are kept too."""
    logits = (log_probabilities - log_probabilities.max(-1, keepdims=True)) / max(config.temperature, 1e-30)
    if 0 < config.top_k < logits.shape[-1]:
        logits = jnp.where(logits >= jax.lax.top_k(logits, config.top_k)[0][..., -1:], logits, -jnp.inf)
    if config.top_p < 1:
        logits = jnp.where(_nucleus(jax.nn.softmax(logits), config.top_p), logits, -jnp.inf)
    return logits


def _nucleus(probabilities: Float[Array, "*batch vocab"], mass: float) -> Bool[Array, "*batch vocab"]:
    """The likeliest tokens that together reach `mass`.

    Positive floats order as their bits do, so the threshold is found exactly, bit by bit, far faster than by sorting.
    """
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)

    def try_bit(index: Array, threshold: Array) -> Array:
        higher = threshold | (1 << (29 - index))
        reaches = jnp.where(bits >= higher, probabilities, 0).sum(-1, keepdims=True) >= max(mass, 1e-30)
        return jnp.where(reaches, higher, threshold)

    return bits >= jax.lax.fori_loop(0, 30, try_bit, jnp.zeros_like(bits[..., :1]))


class _Draft(NamedTuple):
    position: Int[Array, ""]
    tokens: Int[Array, "batch length"]
    last: Int[Array, " batch"]
    lengths: Int[Array, " batch"]
    log_probabilities: Float[Array, " batch"]
    is_alive: Bool[Array, " batch"]
    state: Any


def sample(
    step: Step,
    state: Any,
    constraints: Constraints,
    config: DecodeConfig,
    eos: int,
    banned: Sequence[int],
    keys: Key[Array, " batch"],
) -> Hypotheses:
    """One sample a row, drawn with that row's own key. Its score is the model's log-probability, before reshaping."""
    batch, length = constraints.prefixes.shape

    def advance(draft: _Draft) -> _Draft:
        next_token, state = step(draft.state, draft.last[:, None], jnp.zeros((batch, 1), int))
        next_token = allowed_only(next_token, constraints.prefixes[:, draft.position], banned)[:, 0]
        # One uniform number a row and the inverse CDF, where `categorical` would draw a number for every token.
        draw = jax.vmap(lambda key, p: jax.random.choice(jax.random.fold_in(key, draft.position), len(p), p=p))
        last = draw(keys, jax.nn.softmax(reshape_distribution(next_token, config)))
        gained = jnp.where(draft.is_alive, next_token[jnp.arange(batch), last], 0)
        lengths = draft.lengths + draft.is_alive
        is_alive = draft.is_alive & (last != eos) & (lengths < constraints.limits)
        tokens = draft.tokens.at[:, draft.position].set(last)
        return _Draft(draft.position + 1, tokens, last, lengths, draft.log_probabilities + gained, is_alive, state)

    start = _Draft(
        position=jnp.int32(0),
        tokens=jnp.zeros((batch, length), int),
        last=jnp.full(batch, eos, int),
        lengths=jnp.zeros(batch, int),
        log_probabilities=jnp.zeros(batch),
        is_alive=constraints.limits > 0,
        state=state,
    )
    end = jax.lax.while_loop(lambda draft: draft.is_alive.any(), advance, start)
    log_probabilities = end.log_probabilities[:, None]
    return Hypotheses(end.tokens[:, None], end.lengths[:, None], log_probabilities, log_probabilities)
