"""Top-k: the best few of all the ways to extend a beam, with little to sort."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_GROUP_SIZES = range(16, 65)


def top_candidates(
    logits: Float[Array, "batch beams vocab"], offsets: Float[Array, "batch beams"], count: int
) -> tuple[Float[Array, "batch count"], Int[Array, "batch count"], Int[Array, "batch count"]]:
    """The largest values of logit plus offset, best first, with the beam and the token of each.

    The tokens are dealt into groups, and the largest values lie in as many groups, those with the highest peaks.
    """
    batch, beams, vocab_size = logits.shape
    size = min(_GROUP_SIZES, key=lambda size: (vocab_size % size > 0, abs(size - 32)))  # Padding would cost a copy.
    padded = jnp.pad(logits, ((0, 0), (0, 0), (0, -vocab_size % size)), constant_values=-jnp.inf)
    groups = padded.shape[-1] // size
    peaks = padded.reshape(batch, beams, size, groups).max(axis=2) + offsets[..., None]
    _, best = jax.lax.top_k(peaks.reshape(batch, -1), min(count, beams * groups))

    parents = jnp.repeat(best // groups, size, axis=1)
    tokens = ((best % groups)[..., None] + groups * jnp.arange(size)).reshape(batch, -1)
    values = take(padded.reshape(batch, -1), parents * padded.shape[-1] + tokens) + take(offsets, parents)
    largest, places = jax.lax.top_k(values, count)
    return largest, take(parents, places), jnp.minimum(take(tokens, places), vocab_size - 1)


def take(values: Array, indices: Int[Array, "batch chosen"]) -> Array:
    """From each row, its own choice."""
    return jax.vmap(lambda row, chosen: row[chosen])(values, indices)
