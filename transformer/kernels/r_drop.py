"""R-Drop (Liang et al., 2021): two passes with different dropout each predict the label, and are pulled together.

With p and q their distributions, the loss is the mean of their cross-entropies plus α (KL(p ‖ q) + KL(q ‖ p)) / 4.
That is half of their objective, so α means what it does there, and α = 0 is on the scale of one pass.
"""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Scalar

from transformer.kernels.chunked import product, sum_in_chunks
from transformer.kernels.loss import linear_terms


def r_drop_loss(
    hidden: Float[Array, "tokens 2 d_model"],
    embedding: Float[Array, "vocab d_model"],
    labels: Int[Array, " tokens"],
    weights: Float[Array, " tokens"],
    smoothing: float,
    chunk: int,
    alpha: float,
) -> Scalar:
    """The weighted sum over tokens. It holds as many logits as `cross_entropy` does."""
    linear = linear_terms(hidden.mean(1, dtype=jnp.float32), embedding, labels, weights, smoothing)
    of_chunk = functools.partial(_of_chunk, pull=alpha / 2)
    return sum_in_chunks(of_chunk, hidden, embedding, weights / 2, -(-chunk // 2)) - linear


def _of_chunk(x: Array, table: Array, weight: Array, pull: float) -> tuple[Scalar, Array, Array]:
    """For each pass, logsumexp(z) + pull * E[z - z'], with z' the other's logits. The two E's add up to the two KLs."""
    logits = [product("td,vd->tv", x[:, i], table) for i in (0, 1)]
    peaks = [z.max(-1, keepdims=True) for z in logits]
    terms = [jnp.exp(z - peak) for z, peak in zip(logits, peaks, strict=True)]
    totals = [term.sum(-1, keepdims=True) for term in terms]

    def of_pass(own: int, other: int) -> tuple[Scalar, Array, Array]:
        gap = logits[own] - logits[other]
        expected_gap = (terms[own] * gap).sum(-1, keepdims=True) / totals[own]
        p, q = terms[own] * (1 / totals[own]), terms[other] * (1 / totals[other])
        gradient = (p * (1 + pull + pull * (gap - expected_gap)) - pull * q).astype(x.dtype)
        return (
            (weight * (peaks[own] + jnp.log(totals[own]) + pull * expected_gap)).sum(),
            weight * product("tv,vd->td", gradient, table),
            product("td,tv->dv", (weight * x[:, own]).astype(x.dtype), gradient),
        )

    values, x_gradients, table_gradients = zip(of_pass(0, 1), of_pass(1, 0), strict=True)
    return values[0] + values[1], jnp.stack(x_gradients, 1), table_gradients[0] + table_gradients[1]
