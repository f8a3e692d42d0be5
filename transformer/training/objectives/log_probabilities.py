"""Log-probabilities with gradients, for objectives that weigh whole outputs. The logits are made a chunk at a time."""

import functools
from typing import Any

import jax
from jaxtyping import Array, Float, Int

from transformer.data.batch import Batch
from transformer.kernels import loss
from transformer.kernels.head import Head
from transformer.kernels.targets import Targets
from transformer.model.transformer import Transformer
from transformer.sharding.devices import loss_chunk
from transformer.sharding.rules import current_mesh, shards
from transformer.training.objectives.loss import summed

ByToken = Float[Array, "batch length"]


def log_probabilities(model: Transformer, batch: Batch, temperature: float = 1.0) -> ByToken:
    """Of each label, times its weight, so that padding and a prompt have 0."""
    hidden, head = model.head.transformed(model(batch.source, batch.target))
    return _of_labels(hidden, head.at_temperature(temperature), batch.labels) * batch.weights


def sum_by_example(values: ByToken, batch: Batch) -> Float[Array, "batch examples"]:
    """Each row's examples in their order, and then zeros."""
    add_up = functools.partial(jax.ops.segment_sum, num_segments=values.shape[1] + 1)
    return jax.vmap(add_up)(values, batch.target.segments)[:, 1:]


@jax.custom_vjp
@jax.named_scope("loss")
def _of_labels(hidden: Float[Array, "batch length d_model"], head: Head, labels: Int[Array, "batch length"]) -> ByToken:
    devices = 1 if (mesh := current_mesh()) is None else shards("batch", mesh)
    devices = 1 if len(labels) % devices else devices
    of_devices = jax.vmap(functools.partial(loss.label_log_probabilities, chunk=_chunk(head)), in_axes=(0, None, 0))
    return of_devices(hidden.reshape(devices, -1, hidden.shape[-1]), head, labels.reshape(devices, -1)).reshape(
        labels.shape
    )


def _backward(saved: Any, cotangents: ByToken) -> tuple[Any, ...]:
    """This is the gradient of the cross-entropy whose weights are the negated cotangents."""
    hidden, head, labels = saved
    kernel = functools.partial(loss.cross_entropy, chunk=_chunk(head))
    weighted = Batch(None, None, labels, -cotangents)
    total = jax.grad(lambda x, head: summed(kernel, x, head, Targets(labels.ravel()), weighted).total, argnums=(0, 1))
    return *total(hidden, head), None


def _chunk(head: Head) -> int:
    return loss_chunk(jax.devices()[0], head.vocab_size)


_of_labels.defvjp(lambda *arguments: (_of_labels(*arguments), arguments), _backward)
