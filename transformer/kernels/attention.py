"""Equation 1 of the paper, and a faster form of it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.kernels.mask import Mask

_HIDDEN = -1e30


def scaled_dot_product_attention(
    q: Any, k: Any, v: Any, mask: Any = None
) -> tuple[Float[Array, "*batch queries d_v"], Float[Array, "*weights_batch queries keys"]]:
    """softmax(QKᵀ / √d_k) V, and the softmax's weights.

    Takes arrays or nested lists: q [..., queries, d_k], k [..., keys, d_k], v [..., keys, d_v], and a mask that
    broadcasts to [..., queries, keys] and is True where a query attends. A query with no key gets zeros.
    """
    q, k, v = jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)
    scores = jnp.einsum("...qd,...kd->...qk", q, k) / math.sqrt(q.shape[-1])
    if mask is None:
        weights = jax.nn.softmax(scores)
    else:
        mask = jnp.asarray(mask, bool)
        weights = jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(scores.dtype).min)) * mask
    return weights @ v, weights


def attend(
    q: Float[Array, "batch heads queries d_k"],
    k: Float[Array, "batch heads keys d_k"],
    v: Float[Array, "batch heads keys d_v"],
    mask: Mask,
    scale: float,
    dropout: Callable[[Array], Array],
) -> tuple[Float[Array, "batch heads queries d_v"], Float[Array, "batch heads queries keys"]]:
    """Equals `scaled_dot_product_attention` when scale is 1 / √d_k and dropout is off."""
    scores = jnp.einsum("bhqd,bhkd->bhqk", q * scale, k, preferred_element_type=jnp.float32)
    weights = masked_softmax(scores, mask)
    return dropout(weights.astype(v.dtype)) @ v, weights


def masked_softmax(
    scores: Float[Array, "batch heads queries keys"], mask: Mask
) -> Float[Array, "batch heads queries keys"]:
    # Adding the mask costs the backward pass nothing, unlike selecting by it.
    return _softmax(scores.astype(jnp.float32) + jnp.where(mask.dense(), 0.0, _HIDDEN))


@jax.custom_jvp
def _softmax(scores: Array) -> Array:
    # The two floors give zeros for a query with no key, and touch no other: its largest term is exp(0).
    terms = jnp.exp(scores - jnp.maximum(scores.max(-1, keepdims=True), _HIDDEN / 2))
    return terms * (1 / jnp.maximum(terms.sum(-1, keepdims=True), 1))


@_softmax.defjvp
def _softmax_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Needs only the output, so nothing else of that size is kept for the backward pass."""
    weights, (tangent,) = _softmax(*primals), tangents
    return weights, weights * (tangent - (weights * tangent).sum(-1, keepdims=True))
