"""Sums a function of the logits over tokens, a chunk at a time, forming its gradients in the same pass.

So the logits of one chunk are all that is ever held, and none are computed twice.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from transformer.kernels.head import Head
from transformer.kernels.matmul import product
from transformer.kernels.targets import Targets

Logits = Float[Array, "chunk vocab"]
# From a chunk's logits in each pass, and its targets: each token's loss, and its gradient for each pass's logits.
OfLogits = Callable[[list[Logits], Targets], tuple[Float[Array, " chunk"], list[Logits]]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 5))
def sum_in_chunks(
    of_logits: OfLogits,
    passes: list[Float[Array, "tokens d_model"]],
    head: Head,
    targets: Targets,
    weights: Float[Array, " tokens"],
    chunk: int,
) -> Scalar:
    """`chunk` is shared among the passes and the teachers. Targets and weights get no gradient.

    Where devices split the vocabulary, each gives its share of the sum, and the gradients through its own logits.
    """
    return _with_gradients(of_logits, passes, head, targets, weights, chunk)[0]


def _with_gradients(
    of_logits: OfLogits, passes: list[Array], head: Head, targets: Targets, weights: Array, chunk: int
) -> tuple[Array, Any]:
    tokens, dtype = len(weights), passes[0].dtype
    count = min(-(-tokens * (len(passes) + len(targets.teacher_heads)) // chunk), tokens)
    rounded = head.replace(table=head.table.astype(dtype))

    def split(x: Array) -> Array:
        return jnp.pad(x, [(0, -tokens % count)] + [(0, 0)] * (x.ndim - 1)).reshape(count, -1, *x.shape[1:])

    def add_chunk(sums: tuple[Array, Array], inputs: Any) -> tuple[Any, Any]:
        (for_table, for_bias), (passes, own_targets, weights) = sums, inputs
        own_targets = own_targets.replace(teacher_heads=targets.teacher_heads)
        logits = [rounded(x) for x in passes]
        losses, gradients = of_logits(logits, own_targets)
        if head.cap:
            gradients = [one * (1 - jnp.square(z / head.cap)) for one, z in zip(gradients, logits, strict=True)]
        for_passes = []
        for x, gradient in zip(passes, gradients, strict=True):
            # A confident model's probabilities nearly cancel its targets, so only their difference may be rounded.
            weighted = (weights[:, None] * gradient).astype(dtype)
            for_passes.append(product("tv,vd->td", weighted, rounded.table))
            for_table += product("td,tv->dv", x, weighted)
            for_bias += weighted.sum(0, dtype=jnp.float32)
        return (for_table, for_bias), ((weights * losses).sum(), for_passes)

    chunks = jax.tree.map(split, (passes, targets.replace(teacher_heads=()), weights))
    zeros = jnp.zeros_like(head.table.T, jnp.float32), jnp.zeros(head.vocab_size)
    (for_table, for_bias), (losses, for_passes) = jax.lax.scan(add_chunk, zeros, chunks)
    for_passes = [head.scale * gradient.reshape(-1, gradient.shape[-1])[:tokens] for gradient in for_passes]
    for_head = head.replace(table=head.scale * for_table.T, bias=None if head.bias is None else for_bias)
    return losses.sum() / targets.split.devices, ((for_passes, for_head), (passes, head))


def _scale_gradients(of_logits: OfLogits, chunk: int, saved: Any, cotangent: Array) -> tuple[Any, ...]:
    scaled = jax.tree.map(lambda gradient, primal: (cotangent * gradient).astype(primal.dtype), *saved)
    return *scaled, None, None


sum_in_chunks.defvjp(_with_gradients, _scale_gradients)
