"""Sums a function of the logits over tokens, a chunk at a time, forming its gradients in the same pass.

So the logits of one chunk are all that is ever held, and none are computed twice. The tokens that have a weight go
first, so the chunks that hold only padding and prompts can be skipped.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Scalar

from transformer.kernels.head import Head
from transformer.kernels.matmul import product, summed_over_rows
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
    return _with_gradients(of_logits, passes, head, targets, weights, chunk, trains_head=False)[0]


def wanted_first(is_wanted: Bool[Array, " tokens"]) -> tuple[Int[Array, " tokens"], Int[Array, " tokens"]]:
    """That order of the tokens, and the order that undoes it."""
    places = jnp.where(is_wanted, is_wanted.cumsum(), is_wanted.sum() + (~is_wanted).cumsum()) - 1
    return jnp.zeros_like(places).at[places].set(jnp.arange(len(places)), unique_indices=True), places


def _with_gradients(
    of_logits: OfLogits,
    passes: list[Array],
    head: Head,
    targets: Targets,
    weights: Array,
    chunk: int,
    trains_head: bool,
) -> tuple[Array, tuple[list[Array], Head | None]]:
    tokens, dtype = len(weights), passes[0].dtype
    count = min(-(-tokens * (len(passes) + len(targets.teacher_heads)) // chunk), tokens)
    rounded = head.replace(table=head.table.astype(dtype))
    order, places = wanted_first(weights != 0) if count > 1 else (slice(None), slice(tokens))

    def split(x: Array) -> Array:
        return jnp.pad(x[order], [(0, -tokens % count)] + [(0, 0)] * (x.ndim - 1)).reshape(count, -1, *x.shape[1:])

    def add_chunk(sums: Any, passes: list[Array], own_targets: Targets, weights: Array) -> tuple[Any, Any]:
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
            if trains_head:
                sums = sums[0] + summed_over_rows(x, weighted), sums[1] + weighted.sum(0, dtype=jnp.float32)
        return sums, ((weights * losses).sum(), for_passes)

    def skip_chunk(sums: Any, passes: list[Array], *_: Any) -> tuple[Any, Any]:
        return sums, (jnp.float32(0), [jnp.zeros(x.shape) for x in passes])

    def add_if_weighted(sums: Any, inputs: Any) -> tuple[Any, Any]:
        return jax.lax.cond(inputs[-1].any(), add_chunk, skip_chunk, sums, *inputs)

    chunks = jax.tree.map(split, (passes, targets.replace(teacher_heads=()), weights))
    zeros = (jnp.zeros_like(head.table.T, jnp.float32), jnp.zeros(head.vocab_size)) if trains_head else ()
    sums, (losses, for_passes) = jax.lax.scan(add_if_weighted, zeros, chunks)
    for_passes = [head.scale * gradient.reshape(-1, gradient.shape[-1])[places] for gradient in for_passes]
    for_head = head.replace(table=head.scale * sums[0].T, bias=None if head.bias is None else sums[1]) if sums else None
    return losses.sum() / targets.split.devices, (for_passes, for_head)


def _forward(of_logits: OfLogits, *arguments: Any) -> tuple[Array, Any]:
    """A frozen head, as under LoRA, needs no gradient. Smaller chunks then cost nothing, and skip more."""
    trains_head = any(one.perturbed for one in jax.tree.leaves(arguments[1]))
    passes, head, targets, weights = jax.tree.map(lambda one: one.value, arguments[:4])
    chunk = arguments[4] if trains_head else max(arguments[4] // 2, 1)
    total, gradients = _with_gradients(of_logits, passes, head, targets, weights, chunk, trains_head)
    return total, (gradients, (passes, head if trains_head else None))


def _scale_gradients(of_logits: OfLogits, chunk: int, saved: Any, cotangent: Array) -> tuple[Any, ...]:
    scaled = jax.tree.map(lambda gradient, primal: (cotangent * gradient).astype(primal.dtype), *saved)
    return *scaled, None, None


sum_in_chunks.defvjp(_forward, _scale_gradients, symbolic_zeros=True)
