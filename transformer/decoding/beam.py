"""Beam search, with three rules for when to stop.

`exact`: each step keeps the `beam_size` most likely extensions, and those that end leave the beam. It stops when no
live hypothesis could still win. So a beam of 1 is greedy, and one as wide as the search space is exhaustive.

`first`: the next most likely take the places of those that end, and it stops once `beam_size` have ended.

`heuristic`: as `first`, but it goes on while the best live hypothesis, were it to end now, would be among them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from transformer.decoding.processors import (
    States,
    after_tokens,
    apply_processors,
    ban_tokens,
    first_states,
    penalise_repeats,
)
from transformer.decoding.search import Constraints, Hypotheses, SearchOptions
from transformer.decoding.top_k import take, top_candidates


def length_penalty(length: Int[Array, "batch count"], constraints: Constraints) -> Float[Array, "batch count"]:
    """What a log-probability is divided by: ((5 + n) / 6)^α in the paper, n^α in fairseq and CTranslate2."""
    n, offset = length - constraints.uncounted[:, None], constraints.parameters.length_offset[:, None]
    return ((offset + n) / (offset + 1)) ** constraints.parameters.alpha[:, None]


class Beam(struct.PyTreeNode):
    options: SearchOptions = struct.field(pytree_node=False)
    constraints: Constraints
    positions: Int[Any, " batch"]
    tokens: Int[Any, "batch beams length"]
    last: Int[Any, "batch beams"]
    parents: Int[Any, "batch beams"]
    log_probabilities: Float[Any, "batch beams"]  # -inf where no hypothesis is alive.
    found: Hypotheses
    ended: Int[Any, " batch"]
    is_alive: Bool[Any, " batch"]
    states: States

    @classmethod
    def start(cls, options: SearchOptions, constraints: Constraints, of_prefixes: Float[Array, " batch"]) -> "Beam":
        (batch, length), beams = constraints.prefixes.shape, options.beam_size
        nothing = jnp.full((batch, options.nbest), -jnp.inf, jnp.float32)
        return cls(
            options,
            constraints,
            positions=constraints.prefix_lengths,
            tokens=jnp.repeat(constraints.prefixes[:, None], beams, axis=1),
            last=jnp.repeat(constraints.last_given[:, None], beams, axis=1),
            parents=jnp.zeros((batch, beams), int),
            log_probabilities=jnp.where(jnp.arange(beams) == 0, of_prefixes[:, None], -jnp.inf),
            found=Hypotheses(jnp.zeros((*nothing.shape, length), int), jnp.zeros(nothing.shape, int), nothing, nothing),
            ended=jnp.zeros(batch, int),
            is_alive=constraints.limits > 0,
            states=first_states(constraints, beams),
        )

    def advance(self, logits: Float[Array, "batch beams vocab"]) -> "Beam":
        options, constraints, beams = self.options, self.constraints, self.options.beam_size
        log_probabilities, parents, last = self._candidates(logits)
        lengths, limits = self.positions[:, None] + 1, constraints.limits[:, None]
        states, ends = after_tokens(options, jax.tree.map(lambda state: take(state, parents), self.states), last)
        ends |= lengths >= limits

        # A row that has finished is still stepped, and what it then computes must not count.
        of_ended = jnp.where(ends & self.is_alive[:, None], log_probabilities, -jnp.inf)[:, :beams]
        scores = of_ended / length_penalty(lengths, constraints)
        tokens = self._extended(parents[:, :beams], last[:, :beams])
        found = _best_of(self.found, Hypotheses(tokens, jnp.broadcast_to(lengths, scores.shape), of_ended, scores))
        ended = self.ended + (of_ended > -jnp.inf).sum(axis=1)

        # A log-probability only falls and the penalty only grows, so this is the best score still within reach.
        could_win = ~ends & (log_probabilities / length_penalty(limits, constraints) > found.scores[:, -1:])
        is_alive = self.is_alive & could_win.any(axis=1)
        if options.stopping != "exact":
            alive, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, log_probabilities), beams)
            parents, last, states = jax.tree.map(lambda field: take(field, kept), (parents, last, states))
            is_promising = (alive[:, :1] / length_penalty(lengths, constraints) > found.scores[:, -1:])[:, 0]
            is_alive &= ended < beams if options.stopping == "first" else is_promising
            tokens = self._extended(parents, last)
        else:
            alive = jnp.where(could_win, log_probabilities, -jnp.inf)
        positions = self.positions + self.is_alive
        return Beam(options, constraints, positions, tokens, last, parents, alive, found, ended, is_alive, states)

    def _candidates(self, logits: Float[Array, "batch beams vocab"]) -> tuple[Array, Array, Array]:
        """The best allowed extensions: their log-probabilities, their parents and their tokens."""
        options = self.options
        written = self.constraints, self.tokens, self.positions
        # Transformers penalises the logits of a greedy search, and the log-probabilities of a beam.
        logits = penalise_repeats(logits, options.repetition_penalty, *written) if options.beam_size == 1 else logits
        normaliser = jax.nn.logsumexp(logits, axis=-1)
        if options.beam_size > 1 and options.repetition_penalty != 1:
            logits = penalise_repeats(logits - normaliser[..., None], options.repetition_penalty, *written)
            normaliser = jnp.zeros_like(normaliser)
        # A ban that waits for the sum can be written over the logits. One that does not needs a copy of them.
        never = normaliser[..., None] - jnp.inf
        allowed = ban_tokens(logits, options, *written, never)
        normaliser = jax.nn.logsumexp(allowed, axis=-1) if options.renormalize else normaliser
        if options.processors:
            allowed = apply_processors(allowed - normaliser[..., None], options, self.states, *written)
            normaliser = jnp.zeros_like(normaliser)
        count = options.beam_size * (1 if options.stopping == "exact" else 1 + len(options.ends))
        candidates = top_candidates(allowed, self.log_probabilities - normaliser, count)
        if not options.force_last:
            return candidates
        places, must_end = jnp.arange(count), self.positions[:, None] + 1 >= self.constraints.limits[:, None]
        as_they_stand = self.log_probabilities.at[:, places].get(mode="fill", fill_value=-jnp.inf)
        forced = (as_they_stand, places % options.beam_size, options.ends[0])
        return jax.tree.map(lambda forced, free: jnp.where(must_end, forced, free), forced, candidates)

    def _extended(self, parents: Int[Array, "batch beams"], last: Int[Array, "batch beams"]) -> Array:
        is_here = jnp.arange(self.tokens.shape[-1]) == self.positions[:, None, None]
        return jnp.where(is_here, last[..., None], take(self.tokens, parents))


def _best_of(old: Hypotheses, new: Hypotheses) -> Hypotheses:
    both = jax.tree.map(lambda *pair: jnp.concatenate(pair, axis=1), old, new)
    _, best = jax.lax.top_k(both.scores, old.scores.shape[1])
    return jax.tree.map(lambda field: take(field, best), both)
