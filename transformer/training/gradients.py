"""Adds up a step's loss, metrics and gradients over its microbatches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Scalar

from transformer.errors import UserError
from transformer.model.sown import Sown
from transformer.model.state import Arrays
from transformer.training.objectives.loss import Loss

Metrics = dict[str, Scalar]
_TAKEN = (
    "step",
    "loss",
    "learning_rate",
    "gradient_norm",
    "parameter_norm",
    "tokens",
    "tokens_per_second",
    "mfu",
    "flops",
)


class Pass(NamedTuple):
    """What one microbatch gives."""

    loss: Loss
    sown: Sown
    buffers: Arrays


Forward = Callable[[Arrays, Arrays, ArrayLike], Pass]  # The last is the microbatch's index.


def accumulate(
    forward: Forward, trained: Arrays, buffers: Arrays, count: int, weight: Scalar | None
) -> tuple[Arrays, Metrics, Arrays]:
    """The objective is the global sum over the global `weight`. Sown values are means over the microbatches.

    Each microbatch sees the buffers that the one before it left.
    """
    if weight is None and count > 1:
        weight = _total_weight(forward, trained, buffers, count)

    def share(trained: Arrays, buffers: Arrays, index: ArrayLike) -> tuple[Scalar, tuple[Metrics, Arrays]]:
        loss, sown, buffers = forward(trained, buffers, index)
        _require_own_names(*loss.metrics, *sown.losses, *sown.metrics)
        whole = jax.lax.stop_gradient(jnp.asarray(loss.weight, jnp.float32)) if weight is None else weight
        whole = jnp.where(whole > 0, whole, 1)
        value = loss.total / whole + sum(sown.losses.values()) / count
        metrics = {name: total / whole for name, total in loss.metrics.items()}
        metrics |= {name: mean / count for name, mean in (sown.losses | sown.metrics).items()}
        return value, (metrics | {"loss": value}, buffers)

    def add_microbatch(so_far: tuple[Arrays, Arrays], index: Array) -> tuple[Any, Metrics]:
        gradients, (metrics, buffers) = jax.grad(share, has_aux=True)(trained, so_far[1], index)
        return (jax.tree.map(jnp.add, so_far[0], gradients), buffers), metrics

    if count == 1:
        gradients, (metrics, buffers) = jax.grad(share, has_aux=True)(trained, buffers, 0)
        return gradients, metrics, buffers
    start = optax.tree.zeros_like(trained), buffers
    (gradients, buffers), metrics = jax.lax.scan(add_microbatch, start, jnp.arange(count))
    return gradients, jax.tree.map(jnp.sum, metrics), buffers


def _total_weight(forward: Forward, trained: Arrays, buffers: Arrays, count: int) -> Scalar:
    """Only a weight that depends on the model costs a pass: the compiler drops all that it does not need."""

    def of_microbatch(buffers: Arrays, index: Array) -> tuple[Arrays, Scalar]:
        result = forward(trained, buffers, index)
        return result.buffers, jnp.asarray(result.loss.weight, jnp.float32)

    return jax.lax.scan(of_microbatch, buffers, jnp.arange(count))[1].sum()


def _require_own_names(*names: str) -> None:
    for name in names:
        if not isinstance(name, str) or name in _TAKEN or name.startswith("valid_") or names.count(name) > 1:
            raise UserError(
                f"A metric or an auxiliary loss is named {name!r}, but metrics.jsonl needs a name that is text, and "
                f"is none of {', '.join(_TAKEN)}, valid_… or another's. Rename it."
            )
