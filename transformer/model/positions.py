"""Section 3.5: positional encoding, and the other ways for a model to know the order of tokens."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from transformer.config.schema import ModelConfig
from transformer.kernels.matmul import product
from transformer.model.masks import Mask


def sinusoids(positions: Int[Array, "*batch"], depth: int) -> Float[Array, "*batch depth"]:
    """PE(pos, 2i) = sin(pos / 10000^(2i / depth)), and PE(pos, 2i + 1) is the cosine."""
    phases = angles(positions, depth)
    return interleave(jnp.sin(phases), jnp.cos(phases))[..., :depth]


def angles(positions: Int[Array, "*batch"], depth: int) -> Float[Array, "*batch pairs"]:
    two_i = np.arange(0, depth, 2)
    return positions[..., None] * (10000.0 ** (-two_i / depth)).astype(np.float32)


def interleave(even: Float[Array, "*batch pairs"], odd: Float[Array, "*batch pairs"]) -> Float[Array, "*batch depth"]:
    return jnp.stack([even, odd], -1).reshape(*even.shape[:-1], -1)


def concatenated(positions: Int[Array, "*batch"], depth: int) -> Float[Array, "*batch depth"]:
    """Marian's: the paper's sinusoids, with all the sines before the cosines."""
    phases = angles(positions, depth)
    return jnp.concatenate([jnp.sin(phases), jnp.cos(phases)[..., : depth // 2]], -1)


def as_in_fairseq(positions: Int[Array, "*batch"], depth: int) -> Float[Array, "*batch depth"]:
    """Concatenated too, with a lowest frequency of exactly 1/10000. An odd depth ends in a zero."""
    phases = positions[..., None] * np.geomspace(1, 1e-4, depth // 2).astype(np.float32)
    return jnp.concatenate([jnp.sin(phases), jnp.cos(phases), jnp.zeros_like(phases)[..., : depth % 2]], -1)


FIXED_POSITIONS = {"sinusoidal": sinusoids, "concatenated": concatenated, "fairseq": as_in_fairseq}


def rotate(
    x: Float[Array, "batch heads length depth"], positions: Int[Array, "batch length"], config: ModelConfig
) -> Float[Array, "batch heads length depth"]:
    """Rotary positions (Su et al. 2021) turn each pair of dimensions, so that q · k depends only on their distance."""
    turns = positions[:, None, :, None] * rotary_frequencies(x.shape[-1], config)
    sin, cos, is_in_halves = jnp.sin(turns), jnp.cos(turns), config.rotary_pairs == "halves"
    a, b = jnp.split(x, 2, axis=-1) if is_in_halves else (x[..., 0::2], x[..., 1::2])
    turned = a * cos - b * sin, a * sin + b * cos
    return (jnp.concatenate(turned, axis=-1) if is_in_halves else interleave(*turned)).astype(x.dtype)


def rotary_frequencies(depth: int, config: ModelConfig) -> Float[np.ndarray, " pairs"]:
    """For a longer context they are divided by `rotary_scaling`: all of them, or as in Llama 3 only the low ones."""
    is_local = config.own_window and config.window_rotary_base
    frequencies = (config.window_rotary_base if is_local else config.rotary_base) ** (-np.arange(0, depth, 2) / depth)
    kept: Any = 1 if is_local else 0
    if config.rotary_wavelengths and not is_local:
        kept = np.interp(frequencies, 2 * np.pi / np.array(config.rotary_wavelengths[::-1]), [0, 1])
    return (frequencies * (kept + (1 - kept) / config.rotary_scaling)).astype(np.float32)


class RelativePositions(nnx.Module):
    """T5's (Raffel et al. 2020): each head adds a learned bias for the distance. A stack's layers share it."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.buckets, self.reach = config.relative_buckets, config.relative_distance
        shape = (config.relative_buckets, config.num_heads)
        self.table = nnx.Param(rngs.params.normal(shape) * config.d_model**-0.5, axes=(None, "heads"))

    def __call__(self, mask: Mask) -> Float[Array, "batch heads queries keys"]:
        offsets = mask.key_positions[:, None, :] - mask.query_positions[:, :, None]
        if mask.causal:
            buckets = _bucket(-offsets, self.buckets, self.reach)
        else:  # Keys that come later have the second half of the buckets.
            half = self.buckets // 2
            buckets = _bucket(abs(offsets), half, self.reach) + half * (offsets > 0)
        # A product, since the gradient of a lookup is a slow scatter.
        return product("bqkn,nh->bhqk", jax.nn.one_hot(buckets, self.buckets), self.table[...])


def _bucket(distances: Int[Array, "*shape"], count: int, reach: int) -> Int[Array, "*shape"]:
    """The first half of the buckets hold one distance each. The rest widen geometrically, up to `reach`."""
    exact = count // 2
    wide = exact * (reach / exact) ** (np.arange(count - exact) / (count - exact))
    starts = np.concatenate([np.arange(1, exact), np.ceil(wide - 1e-6)]).astype(np.int32)
    return (distances[..., None] >= starts).sum(-1)
