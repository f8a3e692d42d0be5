"""Label-smoothed cross-entropy over the tied embedding, without holding all the logits.

With logits z, the loss is logsumexp(z) - (1 - ε) z[label] - ε mean(z). The last two terms are linear in z, so they need
no logits at all. The first is taken a chunk of tokens at a time.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Scalar

from transformer.kernels.chunked import product, sum_in_chunks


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
    linear = linear_terms(hidden, embedding, labels, weights, smoothing)
    return sum_in_chunks(_logsumexp_of_chunk, hidden, embedding, weights, chunk) - linear


def linear_terms(
    hidden: Float[Array, "tokens d_model"],
    embedding: Float[Array, "vocab d_model"],
    labels: Int[Array, " tokens"],
    weights: Float[Array, " tokens"],
    smoothing: float,
) -> Scalar:
    """The weighted sum of (1 - ε) z[label] + ε mean(z)."""
    expected_embedding = (1 - smoothing) * embedding[labels] + smoothing * embedding.mean(0)
    return (jax.lax.stop_gradient(weights) * (hidden * expected_embedding).sum(-1)).sum()


def label_log_probabilities(
    hidden: Float[Array, "tokens d_model"],
    embedding: Float[Array, "vocab d_model"],
    labels: Int[Array, " tokens"],
    chunk: int,
) -> Float[Array, " tokens"]:
    """log p(label) of each token, unsmoothed, for scoring."""

    def of_token(token: tuple[Array, Array]) -> Array:
        logits = product("d,vd->v", token[0], embedding)
        return logits[token[1]] - jax.nn.logsumexp(logits)

    return jax.lax.map(of_token, (hidden, labels), batch_size=min(chunk, len(labels)))


def _logsumexp_of_chunk(x: Array, table: Array, weight: Array) -> tuple[Scalar, Array, Array]:
    logits = product("td,vd->tv", x, table)
    peak = logits.max(-1, keepdims=True)
    terms = jnp.exp(logits - peak)
    total = terms.sum(-1, keepdims=True)
    # The softmax is terms / total. Dividing the narrow side of each product saves a pass over the logits.
    share, terms = weight / total, terms.astype(x.dtype)
    x_gradient = share * product("tv,vd->td", terms, table)
    table_gradient = product("td,tv->dv", (share * x).astype(x.dtype), terms)
    return (weight * (peak + jnp.log(total))).sum(), x_gradient, table_gradient
