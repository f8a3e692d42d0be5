"""Dropout from a hash of each element's index.

It draws from the same distribution as `jax.random.bernoulli`, but fuses with the arithmetic around it, and an element's
fate depends only on the key and its place in the global batch: not on the mesh, nor on the split into microbatches.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, UInt32

_GOLDEN_RATIO = 0x9E3779B9


def dropout(
    x: Float[Array, "batch *rest"], rate: ArrayLike, key: PRNGKeyArray, first_row: ArrayLike = 0
) -> Float[Array, "batch *rest"]:
    """Zeroes a share `rate` of x and scales up the rest. `first_row` is the place of x[0] in the global batch."""
    rate, (first_key, second_key) = jnp.asarray(rate, jnp.float32), jax.random.key_data(key)[-2:]
    rows = jnp.arange(len(x), dtype=jnp.uint32) + jnp.asarray(first_row, jnp.uint32)
    row_keys = (_mix(rows ^ first_key) + second_key).reshape(-1, *[1] * (x.ndim - 1))
    columns = jnp.arange(math.prod(x.shape[1:]), dtype=jnp.uint32).reshape(x.shape[1:])
    keep = _mix(columns * jnp.uint32(_GOLDEN_RATIO) ^ row_keys) >= (rate * 2.0**32).astype(jnp.uint32)
    return jnp.where(keep, x * (1 / (1 - rate)).astype(x.dtype), 0)


def _mix(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser: each input bit flips each output bit half of the time."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
