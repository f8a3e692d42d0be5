"""Section 3.5: how the model knows the order of tokens."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


def sinusoids(positions: Int[Array, "*batch"], depth: int) -> Float[Array, "*batch depth"]:
    """sin(position / 10000^(2i / depth)) at dimension 2i, and the cosine at 2i + 1."""
    angles = _angles(positions, depth)
    return _interleave(jnp.sin(angles), jnp.cos(angles))[..., :depth]


def rotate(
    x: Float[Array, "batch heads length depth"], positions: Int[Array, "batch length"]
) -> Float[Array, "batch heads length depth"]:
    """Rotary positions (Su et al. 2021): turns each pair of dimensions, so that q·k depends only on their distance."""
    angles = _angles(positions, x.shape[-1])[:, None]
    sin, cos, even, odd = jnp.sin(angles), jnp.cos(angles), x[..., 0::2], x[..., 1::2]
    return _interleave(even * cos - odd * sin, even * sin + odd * cos).astype(x.dtype)


def _angles(positions: Array, depth: int) -> Array:
    return positions[..., None] * (10000.0 ** (-np.arange(0, depth, 2) / depth)).astype(np.float32)


def _interleave(even: Array, odd: Array) -> Array:
    return jnp.stack([even, odd], -1).reshape(*even.shape[:-1], -1)
