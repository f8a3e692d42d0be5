import jax
import jax.numpy as jnp

from transformer.kernels.matmul import product


def loss_that_rounds_its_terms_apart(hidden, head, targets, weights, chunk):
    """The log-sum-exp, less terms linear in the logits."""
    table, labels, smoothing = head.table, targets.labels, targets.smoothing

    def with_gradients(x, table):
        logits = product("td,vd->tv", x, table)
        peak = logits.max(-1, keepdims=True)
        terms = jnp.exp(logits - peak)
        total = terms.sum(-1, keepdims=True)
        share, terms = weights[:, None] / total, terms.astype(x.dtype)
        x_gradient = (share * product("tv,vd->td", terms, table)).astype(x.dtype)
        table_gradient = product("td,tv->vd", (share * x).astype(x.dtype), terms)
        return (weights[:, None] * (peak + jnp.log(total))).sum(), (x_gradient, table_gradient)

    logsumexp = jax.custom_vjp(lambda x, table: with_gradients(x, table)[0])
    logsumexp.defvjp(with_gradients, lambda gradients, scale: tuple((scale * g).astype(g.dtype) for g in gradients))
    expected_embedding = (1 - smoothing) * table[labels] + smoothing * table.mean(0)
    return logsumexp(hidden, table) - (weights * (hidden * expected_embedding).sum(-1)).sum()
