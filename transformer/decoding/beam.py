"""Beam search.

Each step keeps the `beam_size` likeliest extensions of the hypotheses alive, and those that end leave the beam. So a
beam of 1 is greedy, and one as wide as the search space is exhaustive.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from transformer.config.schema import DecodeConfig
from transformer.decoding.search import Constraints, Hypotheses, Rules

_BLOCK = 32


def length_penalty(length: Int[Array, "*shape"], config: DecodeConfig) -> Float[Array, "*shape"]:
    """What a log-probability is divided by: ((5 + n) / 6)^α in the paper, n^α in fairseq and CTranslate2."""
    return ((5 + length) / 6 if config.length_penalty == "gnmt" else length * 1.0) ** config.alpha


class Beam(struct.PyTreeNode):
    rules: Rules = struct.field(pytree_node=False)
    constraints: Constraints
    positions: Int[Array, " batch"]
    tokens: Int[Array, "batch beams length"]
    last: Int[Array, "batch beams"]
    parents: Int[Array, "batch beams"]
    log_probabilities: Float[Array, "batch beams"]  # -inf where no hypothesis is alive.
    found: Hypotheses

    @classmethod
    def start(cls, rules: Rules, constraints: Constraints) -> "Beam":
        (batch, length), beams = constraints.prefixes.shape, rules.config.beam_size
        nothing = jnp.full((batch, rules.nbest), -jnp.inf, jnp.float32)
        is_root = (jnp.arange(beams) == 0) & (constraints.limits[:, None] > 0)
        return cls(
            rules,
            constraints,
            positions=jnp.zeros(batch, int),
            tokens=jnp.zeros((batch, beams, length), int),
            last=jnp.full((batch, beams), rules.eos, int),
            parents=jnp.zeros((batch, beams), int),
            log_probabilities=jnp.where(is_root, jnp.float32(0), -jnp.inf),
            found=Hypotheses(jnp.zeros((*nothing.shape, length), int), jnp.zeros(nothing.shape, int), nothing, nothing),
        )

    @property
    def is_alive(self) -> Bool[Array, " batch"]:
        return (self.log_probabilities > -jnp.inf).any(axis=1)

    def advance(self, next_token: Float[Array, "batch beams vocab"]) -> "Beam":
        config, limits = self.rules.config, self.constraints.limits[:, None]
        log_probabilities, chosen = self._likeliest(self.log_probabilities[..., None] + next_token)
        parents, last = jnp.divmod(chosen, next_token.shape[-1])
        is_here = jnp.arange(self.tokens.shape[-1]) == self.positions[:, None, None]
        tokens = jnp.where(is_here, last[..., None], _take(self.tokens, parents))

        lengths = jnp.broadcast_to(self.positions[:, None] + 1, last.shape)
        ends = (last == self.rules.eos) | (lengths >= limits)
        scores = jnp.where(ends, log_probabilities / length_penalty(lengths, config), -jnp.inf)
        # A row that has finished is still stepped, and what it then computes must not count.
        scores = jnp.where(self.is_alive[:, None], scores, -jnp.inf)
        found = _best_of(self.found, Hypotheses(tokens, lengths, log_probabilities, scores))

        # A log-probability only falls and the penalty only grows, so this is the best score still within reach.
        hopes = log_probabilities / length_penalty(limits, config)
        alive = jnp.where(~ends & (hopes > found.scores[:, -1:]), log_probabilities, -jnp.inf)
        return self.replace(
            positions=self.positions + self.is_alive,
            tokens=tokens,
            last=last,
            parents=parents,
            log_probabilities=alive,
            found=found,
        )

    def _likeliest(self, extensions: Float[Array, "batch beams vocab"]) -> tuple[Array, Array]:
        """The best allowed extensions and their flat indices. Ruling out a few is cheaper than masking them all."""
        _, beams, vocab_size = extensions.shape
        extensions, banned = extensions.reshape(len(extensions), -1), self.rules.banned
        values, indices = top_k(extensions, beams * (1 + len(banned)))
        is_banned = jnp.isin(indices % vocab_size, jnp.array(banned, int))
        values, best = jax.lax.top_k(jnp.where(is_banned, -jnp.inf, values), beams)
        forced = self.constraints.forced_at(self.positions)[:, None]
        chosen = jnp.where(forced >= 0, jnp.arange(beams) * vocab_size + forced, _take(indices, best))
        return jnp.where(forced >= 0, _take(extensions, chosen), values), chosen


def top_k(values: Float[Array, "batch size"], k: int) -> tuple[Float[Array, "batch k"], Int[Array, "batch k"]]:
    """As `jax.lax.top_k`, with little to sort: the k largest values lie in the k blocks with the largest peaks."""
    batch, size = values.shape
    if size <= k * _BLOCK:
        largest, places = jax.lax.top_k(values, k)
        return largest, places
    blocks = jnp.pad(values, ((0, 0), (0, -size % _BLOCK)), constant_values=-jnp.inf).reshape(batch, -1, _BLOCK)
    _, best_blocks = jax.lax.top_k(blocks.max(axis=-1), k)
    largest, places = jax.lax.top_k(_take(blocks, best_blocks).reshape(batch, -1), k)
    return largest, jnp.minimum(_take(best_blocks, places // _BLOCK) * _BLOCK + places % _BLOCK, size - 1)


def _best_of(old: Hypotheses, new: Hypotheses) -> Hypotheses:
    both = jax.tree.map(lambda *pair: jnp.concatenate(pair, axis=1), old, new)
    _, best = jax.lax.top_k(both.scores, old.scores.shape[1])
    return jax.tree.map(lambda field: _take(field, best), both)


def _take(values: Array, indices: Int[Array, "batch count"]) -> Array:
    return jax.vmap(lambda row, chosen: row[chosen])(values, indices)
