"""Sums a function of the logits over tokens, a chunk at a time, forming its gradients in the same pass.

So the logits of one chunk are all that is ever held, and none are computed twice.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

# From a chunk's hidden states, the table and a column of weights: the weighted sum, and its gradients for the hidden
# states and for the transposed table.
OfChunk = Callable[[Array, Array, Array], tuple[Scalar, Array, Float[Array, "d_model vocab"]]]


def product(subscripts: str, a: Array, b: Array) -> Array:
    """Multiplies in a's type, and accumulates in float32."""
    return jnp.einsum(subscripts, a, b.astype(a.dtype), preferred_element_type=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 4))
def sum_in_chunks(
    of_chunk: OfChunk,
    hidden: Float[Array, "tokens *passes d_model"],
    embedding: Float[Array, "vocab d_model"],
    weights: Float[Array, " tokens"],
    chunk: int,
) -> Scalar:
    """Weights get no gradient."""
    return _with_gradients(of_chunk, hidden, embedding, weights, chunk)[0]


def _with_gradients(
    of_chunk: OfChunk, hidden: Array, embedding: Array, weights: Array, chunk: int
) -> tuple[Array, tuple[Array, Array]]:
    tokens, table = len(hidden), embedding.astype(hidden.dtype)
    count = -(-tokens // chunk)

    def split(x: Array) -> Array:
        return jnp.pad(x, [(0, -tokens % count)] + [(0, 0)] * (x.ndim - 1)).reshape(count, -1, *x.shape[1:])

    def add_chunk(total: Array, inputs: tuple[Array, Array]) -> tuple[Array, Any]:
        value, hidden_gradient, table_gradient = of_chunk(inputs[0], table, inputs[1])
        return total + table_gradient, (value, hidden_gradient.astype(hidden.dtype))

    chunks = split(hidden), split(weights[:, None])
    table_gradient, (sums, gradients) = jax.lax.scan(add_chunk, jnp.zeros_like(embedding.T), chunks)
    return sums.sum(), (gradients.reshape(-1, *hidden.shape[1:])[:tokens], table_gradient.T)


def _scale_gradients(
    of_chunk: OfChunk, chunk: int, gradients: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array, None]:
    hidden_gradient, embedding_gradient = gradients
    return (cotangent * hidden_gradient).astype(hidden_gradient.dtype), cotangent * embedding_gradient, None


sum_in_chunks.defvjp(_with_gradients, _scale_gradients)
