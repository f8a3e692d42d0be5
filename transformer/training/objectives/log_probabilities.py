"""Log-probabilities with gradients, for objectives that weigh whole outputs. The logits are made a chunk at a time."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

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
    labels, is_wanted = jnp.asarray(batch.labels), jnp.not_equal(batch.weights, 0)
    return _of_labels(hidden, head.at_temperature(temperature), labels, is_wanted) * batch.weights


def sum_by_example(values: ByToken, batch: Batch) -> Float[Array, "batch examples"]:
    """Each row's examples in their order, and then zeros."""
    add_up = functools.partial(jax.ops.segment_sum, num_segments=values.shape[1] + 1)
    return jax.vmap(add_up)(values, batch.target.segments)[:, 1:]


@jax.custom_vjp
@jax.named_scope("loss")
def _of_labels(hidden: Float[Array, "batch length d_model"], head: Head, labels: Array, is_wanted: Array) -> ByToken:
    devices = 1 if (mesh := current_mesh()) is None else shards("batch", mesh)
    devices = 1 if len(labels) % devices else devices
    return loss.label_log_probabilities(hidden, head, labels, is_wanted, _chunk(head), devices)


def _forward(*arguments: Any) -> tuple[ByToken, Any]:
    """A frozen head, as under LoRA, gets no gradient."""
    hidden, head, labels, is_wanted = jax.tree.map(lambda one: one.value, arguments)
    is_trained = any(one.perturbed for one in jax.tree.leaves(arguments[1]))
    return _of_labels(hidden, head, labels, is_wanted), (hidden, head if is_trained else None, head, labels)


def _backward(saved: Any, cotangents: ByToken) -> tuple[Any, ...]:
    """This is the gradient of the cross-entropy whose weights are the negated cotangents."""
    hidden, trained, head, labels = saved
    kernel = functools.partial(loss.cross_entropy, chunk=_chunk(head))
    weighted = Batch(None, None, labels, -cotangents)

    def total(hidden: Array, trained: Head | None) -> Array:
        return summed(kernel, hidden, trained or head, Targets(labels.ravel()), weighted).total

    return *jax.grad(total, argnums=(0, 1))(hidden, trained), None, None


def _chunk(head: Head) -> int:
    return loss_chunk(jax.devices()[0], head.vocab_size)


_of_labels.defvjp(_forward, _backward, symbolic_zeros=True)
