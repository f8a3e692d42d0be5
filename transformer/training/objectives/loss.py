"""What an objective returns, and how a loss kernel is summed over the tokens on all devices."""

import numbers
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Scalar

from transformer import plugins
from transformer.data.batch import Batch
from transformer.kernels.head import Head
from transformer.kernels.targets import Targets, VocabularySplit
from transformer.sharding.rules import current_mesh, partition


class Loss(NamedTuple):
    """`total` and `metrics` are sums. The step divides them by the `weight` of all devices and microbatches."""

    total: Scalar
    weight: Scalar
    metrics: Mapping[str, Scalar] = MappingProxyType({})


def checked(result: Any, reference: str) -> Loss:
    """What a researcher's objective has returned."""

    def refusal(fault: str) -> Exception:
        return plugins.refusal("train.objective", reference, fault)

    if not isinstance(result, Loss):
        raise refusal(f"returns {plugins.describe(result)}")
    if not isinstance(result.metrics, Mapping):
        raise refusal(f"gives {plugins.describe(result.metrics)} as metrics, not a dictionary")
    for name, value in [("total", result.total), ("weight", result.weight), *result.metrics.items()]:
        if not isinstance(value, jax.Array | np.ndarray | numbers.Number) or jnp.shape(value):
            raise refusal(f"gives {plugins.describe(value)} as {name}")
    return result


def summed(
    kernel: Callable[..., Scalar], hidden: Array, head: Head, targets: Targets, batch: Batch, is_chunked: bool = True
) -> Loss:
    """With the batch's weights. Each device takes its own tokens, and if it can only its own rows of the head."""
    hidden, weights = hidden.reshape(-1, *hidden.shape[2:]), jnp.ravel(batch.weights)
    mesh = current_mesh()
    if mesh is None:
        return Loss(kernel(hidden, head, targets, weights), weights.sum())

    def pad(x: Array) -> Array:
        return jnp.pad(x, [(0, -len(x) % mesh.size)] + [(0, 0)] * (x.ndim - 1))

    tokens, vocabulary = partition(["tokens"]), partition([])
    if is_chunked and mesh.shape["tensor"] > 1 and head.vocab_size % mesh.shape["tensor"] == 0:
        tokens, vocabulary = partition(["batch"]), partition(["vocab"])
        targets = targets.replace(split=VocabularySplit("tensor"))
    specs = (
        tokens,
        vocabulary,
        targets.replace(labels=tokens, teacher_outputs=tokens, teacher_heads=vocabulary),
        tokens,
    )
    on_devices = jax.shard_map(
        lambda *own: kernel(*own)[None], in_specs=specs, out_specs=partition(["tokens"]), check_vma=False
    )
    padded = targets.replace(labels=pad(targets.labels), teacher_outputs=jax.tree.map(pad, targets.teacher_outputs))
    return Loss(on_devices(pad(hidden), head, padded, pad(weights)).sum(), weights.sum())
