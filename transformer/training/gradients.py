"""Adds up a step's loss, metrics and gradients over its microbatches."""

from collections.abc import Callable
from typing import NamedTuple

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
    forward: Forward, trained: Arrays, buffers: Arrays, count: int | Scalar, weight: Scalar | None
) -> tuple[Arrays, Metrics, Arrays]:
    """The objective is the global sum over the global `weight`. Sown values are means over the microbatches.

    Each microbatch sees the buffers that the one before it left. The `count` of samples' microbatches is an array.
    """
    is_one = isinstance(count, int) and count == 1
    if weight is None and not is_one:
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

    if is_one:
        gradients, (metrics, buffers) = jax.grad(share, has_aux=True)(trained, buffers, 0)
        return gradients, metrics, buffers
    of_microbatch = jax.jit(jax.grad(share, has_aux=True))  # So that it is traced once, for its shapes and its loop.

    def add_microbatch(index: Array, so_far: tuple[Arrays, Metrics, Arrays]) -> tuple[Arrays, Metrics, Arrays]:
        gradients, (metrics, buffers) = of_microbatch(trained, so_far[2], jnp.asarray(index, jnp.int32))
        return *jax.tree.map(jnp.add, so_far[:2], (gradients, metrics)), buffers

    zeros = optax.tree.zeros_like(of_microbatch.eval_shape(trained, buffers, jnp.int32(0))[1][0])
    return jax.lax.fori_loop(0, count, add_microbatch, (optax.tree.zeros_like(trained), zeros, buffers))


def _total_weight(forward: Forward, trained: Arrays, buffers: Arrays, count: int | Scalar) -> Scalar:
    """Only a weight that depends on the model costs a pass: the compiler drops all that it does not need."""

    def add_microbatch(index: Array, so_far: tuple[Scalar, Arrays]) -> tuple[Scalar, Arrays]:
        result = forward(trained, so_far[1], index)
        return so_far[0] + result.loss.weight, result.buffers

    return jax.lax.fori_loop(0, count, add_microbatch, (jnp.float32(0), buffers))[0]


def _require_own_names(*names: str) -> None:
    for name in names:
        if not isinstance(name, str) or name in _TAKEN or name.startswith("valid_") or names.count(name) > 1:
            raise UserError(
                f"A metric or an auxiliary loss is named {name!r}, but metrics.jsonl needs a name that is text, and "
                f"is none of {', '.join(_TAKEN)}, valid_… or another's. Rename it."
            )
