"""Beam search as one loop that `jax.jit` can compile."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer.config.schema import DecodeConfig
from transformer.decoding.search import Constraints, Hypotheses, Step, allowed_only


def length_penalty(length: Int[Array, "*shape"], config: DecodeConfig) -> Float[Array, "*shape"]:
    """What a log-probability is divided by: ((5 + n) / 6)^α in the paper, n^α in fairseq and CTranslate2."""
    return ((5 + length) / 6 if config.length_penalty == "gnmt" else length * 1.0) ** config.alpha


class _Beam(NamedTuple):
    position: Int[Array, ""]
    tokens: Int[Array, "batch beams length"]
    last: Int[Array, "batch beams"]
    parents: Int[Array, "batch beams"]
    log_probabilities: Float[Array, "batch beams"]  # -inf where no hypothesis is alive.
    finished: Hypotheses
    state: Any


def beam_search(
    step: Step,
    state: Any,
    constraints: Constraints,
    config: DecodeConfig,
    eos: int,
    banned: Sequence[int] = (),
    count: int = 1,
) -> Hypotheses:
    """The `count` best hypotheses of each sentence.

    Each step keeps the `beam_size` likeliest extensions of those alive, and the ones that end leave the beam. So a beam
    of 1 is greedy, and one as wide as the search space is exhaustive.
    """
    (batch, length), beams = constraints.prefixes.shape, config.beam_size
    limits = constraints.limits[:, None]

    def advance(beam: _Beam) -> _Beam:
        next_token, state = step(beam.state, beam.last, beam.parents)
        next_token = allowed_only(next_token, constraints.prefixes[:, beam.position], banned)
        extensions = (beam.log_probabilities[..., None] + next_token).reshape(batch, -1)
        log_probabilities, chosen = jax.lax.top_k(extensions, beams)
        parents, last = jnp.divmod(chosen, next_token.shape[-1])
        tokens = _take(beam.tokens, parents).at[:, :, beam.position].set(last)

        lengths = jnp.full_like(last, beam.position + 1)
        ends = (last == eos) | (lengths >= limits)
        scores = jnp.where(ends, log_probabilities / length_penalty(lengths, config), -jnp.inf)
        finished = _best_of(beam.finished, Hypotheses(tokens, lengths, log_probabilities, scores))

        # A log-probability only falls and the penalty only grows, so this is the best score still within reach.
        hopes = log_probabilities / length_penalty(limits, config)
        is_alive = ~ends & (hopes > finished.scores[:, -1:])
        alive = jnp.where(is_alive, log_probabilities, -jnp.inf)
        return _Beam(beam.position + 1, tokens, last, parents, alive, finished, state)

    nothing = jnp.full((batch, count), -jnp.inf, jnp.float32)
    start = _Beam(
        position=jnp.int32(0),
        tokens=jnp.zeros((batch, beams, length), int),
        last=jnp.full((batch, beams), eos, int),
        parents=jnp.zeros((batch, beams), int),
        log_probabilities=jnp.where((jnp.arange(beams) == 0) & (limits > 0), jnp.float32(0), -jnp.inf),
        finished=Hypotheses(jnp.zeros((batch, count, length), int), jnp.zeros((batch, count), int), nothing, nothing),
        state=state,
    )
    return jax.lax.while_loop(lambda beam: (beam.log_probabilities > -jnp.inf).any(), advance, start).finished


def _best_of(old: Hypotheses, new: Hypotheses) -> Hypotheses:
    both = jax.tree.map(lambda *pair: jnp.concatenate(pair, axis=1), old, new)
    _, best = jax.lax.top_k(both.scores, old.scores.shape[1])
    return jax.tree.map(lambda field: _take(field, best), both)


def _take(values: Array, indices: Int[Array, "batch count"]) -> Array:
    return jax.vmap(lambda row, chosen: row[chosen])(values, indices)
