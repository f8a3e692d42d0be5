"""What an objective returns, and how a loss kernel is summed over the tokens on all devices."""

import numbers
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Scalar

from transformer import plugins
from transformer.data.batch import Batch
from transformer.kernels.head import Head
from transformer.kernels.targets import Targets, VocabularySplit
from transformer.sharding.rules import current_mesh, mesh_axes, partition, shards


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


@jax.named_scope("loss")
def summed(
    kernel: Callable[..., Scalar], hidden: Array, head: Head, targets: Targets, batch: Batch, is_chunked: bool = True
) -> Loss:
    """With the batch's weights. Each device takes its own tokens, and if it can only its own rows of the head."""
    hidden, head = head.transformed(hidden)
    hidden, weights = hidden.reshape(-1, *hidden.shape[2:]), jnp.ravel(batch.weights)
    mesh = current_mesh()
    if mesh is None:
        return Loss(kernel(hidden, head, targets, weights), weights.sum())

    def by_device(x: Array) -> Array:
        """In the order in which devices hold the tokens already, with padding so that all get as many."""
        (rows, length), (across, along) = batch.labels.shape, (shards(axis, mesh) for axis in ("batch", "length"))
        if along > 1 and rows % across == length % along == 0:
            x = x.reshape(across, rows // across, along, -1, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
        return jnp.pad(x, [(0, -len(x) % mesh.size)] + [(0, 0)] * (x.ndim - 1))

    every, vocabulary = partition(["tokens"], mesh), PartitionSpec()
    tokens = every
    if is_chunked and mesh.shape["tensor"] > 1 and head.vocab_size % mesh.shape["tensor"] == 0:
        tokens, vocabulary = (
            PartitionSpec(mesh_axes("batch", mesh) + mesh_axes("length", mesh)),
            partition(["vocab"], mesh),
        )
        targets = targets.replace(split=VocabularySplit("tensor"))
    of_targets = targets.replace(labels=tokens, teacher_outputs=tokens, teacher_heads=vocabulary)
    specs = tokens, vocabulary, of_targets, tokens
    on_devices = jax.shard_map(lambda *own: kernel(*own)[None], in_specs=specs, out_specs=every, check_vma=False)
    labels, outputs = jax.tree.map(by_device, (targets.labels, targets.teacher_outputs))
    placed = targets.replace(labels=labels, teacher_outputs=outputs)
    return Loss(on_devices(by_device(hidden), head, placed, by_device(weights)).sum(), weights.sum())
