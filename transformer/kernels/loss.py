"""Label-smoothed cross-entropy over the tied embedding, without holding all the logits.

With logits z, the loss is logsumexp(z) - (1 - ε) z[label] - ε mean(z). The last two terms are linear in z, so they need
no logits at all. The first is taken a chunk of tokens at a time, and its gradients are formed in the same pass.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Scalar


def plain_cross_entropy(
    hidden: Float[Array, "tokens d_model"],
    embedding: Float[Array, "vocab d_model"],
    labels: Int[Array, " tokens"],
    weights: Float[Array, " tokens"],
    smoothing: float,
) -> Scalar:
    """The weighted sum over tokens, as section 5.4 defines it."""
    vocab_size = len(embedding)
    targets = (1 - smoothing) * jax.nn.one_hot(labels, vocab_size) + smoothing / vocab_size
    return -weights @ (targets * jax.nn.log_softmax(hidden @ embedding.T)).sum(-1)


def cross_entropy(
    hidden: Float[Array, "tokens d_model"],
    embedding: Float[Array, "vocab d_model"],
    labels: Int[Array, " tokens"],
    weights: Float[Array, " tokens"],
    smoothing: float,
    chunk: int,
) -> Scalar:
    """Equals `plain_cross_entropy`, and holds the logits of at most `chunk` tokens. Weights get no gradient."""
    weights = jax.lax.stop_gradient(weights)
    expected_embedding = (1 - smoothing) * embedding[labels] + smoothing * embedding.mean(0)
    linear_terms = (weights * (hidden * expected_embedding).sum(-1)).sum()
    return _summed_logsumexp(hidden, embedding, weights, chunk) - linear_terms


def label_log_probabilities(
    hidden: Float[Array, "tokens d_model"],
    embedding: Float[Array, "vocab d_model"],
    labels: Int[Array, " tokens"],
    chunk: int,
) -> Float[Array, " tokens"]:
    """log p(label) of each token, unsmoothed, for scoring."""

    def of_token(token: tuple[Array, Array]) -> Array:
        logits = _logits(token[0], embedding)
        return logits[token[1]] - jax.nn.logsumexp(logits)

    return jax.lax.map(of_token, (hidden, labels), batch_size=min(chunk, len(labels)))


def _logits(hidden: Array, embedding: Array) -> Array:
    return jnp.einsum("...d,vd->...v", hidden, embedding.astype(hidden.dtype), preferred_element_type=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _summed_logsumexp(hidden: Array, embedding: Array, weights: Array, chunk: int) -> Array:
    return _with_gradients(hidden, embedding, weights, chunk)[0]


def _with_gradients(hidden: Array, embedding: Array, weights: Array, chunk: int) -> tuple[Array, tuple[Array, Array]]:
    tokens, dtype = len(hidden), hidden.dtype
    count = -(-tokens // chunk)
    padding = -tokens % count
    chunks = jnp.pad(hidden, ((0, padding), (0, 0))).reshape(count, -1, hidden.shape[-1])
    chunk_weights = jnp.pad(weights, (0, padding)).reshape(count, -1, 1)
    table = embedding.astype(dtype)

    def add_chunk(table_gradient: Array, inputs: tuple[Array, Array]) -> tuple[Array, Any]:
        x, weight = inputs
        logits = _logits(x, table)
        peak = logits.max(-1, keepdims=True)
        terms = jnp.exp(logits - peak)
        total = terms.sum(-1, keepdims=True)
        # The softmax is terms / total. Dividing the narrow side of each product saves a pass over the logits.
        share, terms = weight / total, terms.astype(dtype)
        x_gradient = share * jnp.einsum("tv,vd->td", terms, table, preferred_element_type=jnp.float32)
        table_gradient += jnp.einsum("td,tv->dv", (share * x).astype(dtype), terms, preferred_element_type=jnp.float32)
        return table_gradient, ((weight * (peak + jnp.log(total))).sum(), x_gradient.astype(dtype))

    table_gradient, (sums, gradients) = jax.lax.scan(add_chunk, jnp.zeros_like(embedding.T), (chunks, chunk_weights))
    return sums.sum(), (gradients.reshape(-1, hidden.shape[-1])[:tokens], table_gradient.T)


def _scale_gradients(chunk: int, gradients: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array, None]:
    hidden_gradient, embedding_gradient = gradients
    return (cotangent * hidden_gradient).astype(hidden_gradient.dtype), cotangent * embedding_gradient, None


_summed_logsumexp.defvjp(_with_gradients, _scale_gradients)
