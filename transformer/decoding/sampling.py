"""Ancestral sampling with a temperature, top-k and top-p."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Key, UInt32

from transformer.config.schema import DecodeConfig
from transformer.decoding.search import Constraints, Hypotheses, Rules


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


class Sample(struct.PyTreeNode):
    """One sample a row, drawn with that row's own key. Its score is the model's log-probability, before reshaping."""

    rules: Rules = struct.field(pytree_node=False)
    constraints: Constraints
    keys: UInt32[Array, "batch words"]
    positions: Int[Array, " batch"]
    tokens: Int[Array, "batch length"]
    last: Int[Array, "batch 1"]
    log_probabilities: Float[Array, " batch"]
    is_alive: Bool[Array, " batch"]

    @classmethod
    def start(cls, rules: Rules, constraints: Constraints, keys: Key[Array, " batch"]) -> "Sample":
        batch, length = constraints.prefixes.shape
        return cls(
            rules,
            constraints,
            jax.random.key_data(keys),
            positions=jnp.zeros(batch, int),
            tokens=jnp.zeros((batch, length), int),
            last=jnp.full((batch, 1), rules.eos, int),
            log_probabilities=jnp.zeros(batch),
            is_alive=constraints.limits > 0,
        )

    @property
    def parents(self) -> Int[Array, "batch 1"]:
        return jnp.zeros_like(self.last)

    @property
    def found(self) -> Hypotheses:
        log_probabilities = self.log_probabilities[:, None]
        return Hypotheses(self.tokens[:, None], self.positions[:, None], log_probabilities, log_probabilities)

    def advance(self, next_token: Float[Array, "batch 1 vocab"]) -> "Sample":
        next_token, forced = next_token[:, 0], self.constraints.forced_at(self.positions)
        allowed = next_token.at[:, jnp.array(self.rules.banned, int)].set(-jnp.inf)
        keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(self.keys), self.positions)
        # One uniform number a row and the inverse CDF, where `categorical` would draw a number for every token.
        draw = jax.vmap(lambda key, p: jax.random.choice(key, len(p), p=p))
        drawn = draw(keys, jax.nn.softmax(reshape_distribution(allowed, self.rules.config)))
        last = jnp.where(forced >= 0, forced, drawn)
        rows, positions = jnp.arange(len(last)), self.positions + self.is_alive
        return self.replace(
            positions=positions,
            tokens=self.tokens.at[rows, self.positions].set(last, mode="drop"),
            last=last[:, None],
            log_probabilities=self.log_probabilities + jnp.where(self.is_alive, next_token[rows, last], 0),
            is_alive=self.is_alive & (last != self.rules.eos) & (positions < self.constraints.limits),
        )
