"""A faster form of equation 1, which stands in model/attention.py."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from transformer.kernels.head import capped
from transformer.sharding.rules import constrain

_HIDDEN = -1e30


def attend(
    q: Float[Array, "batch heads queries d_k"],
    k: Float[Array, "batch kv_heads keys d_k"],
    v: Float[Array, "batch kv_heads keys d_v"],
    mask: Bool[Array, "batch 1 queries keys"],
    bias: Float[Array, "batch heads queries keys"] | None,
    scale: float,
    dropout: Callable[[Array], Array],
    cap: float = 0.0,
) -> tuple[Float[Array, "batch heads queries d_v"], Float[Array, "batch heads queries keys"]]:
    """Equals `scaled_dot_product_attention` when scale is 1 / √d_k and there is no dropout and no cap.

    Neighbouring heads may share their keys and values, and then count as one head with more queries.
    """

    def regroup(x: Array, heads: int) -> Array:
        return x.reshape(len(x), heads, -1, x.shape[-1])

    heads, kv_heads = q.shape[1], k.shape[1]
    k, v = (constrain(x, "batch", "heads", None, None) for x in (k, v))  # Devices may split only the queries.
    scores = jnp.einsum("bhqd,bhkd->bhqk", regroup(q * scale, kv_heads), k, preferred_element_type=jnp.float32)
    weights = masked_softmax(regroup(capped(scores, cap), heads), mask, bias)
    return regroup(regroup(dropout(weights.astype(v.dtype)), kv_heads) @ v, heads), weights


def masked_softmax(
    scores: Float[Array, "batch heads queries keys"],
    mask: Bool[Array, "batch 1 queries keys"],
    bias: Float[Array, "batch heads queries keys"] | None,
) -> Float[Array, "batch heads queries keys"]:
    # Adding the mask costs the backward pass nothing, unlike selecting by it.
    return _softmax(scores.astype(jnp.float32) + jnp.where(mask, 0.0 if bias is None else bias, _HIDDEN))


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
