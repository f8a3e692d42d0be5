"""Values that a researcher's modules sow, and how they are gathered over the layers."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Scalar

from transformer.console import warn_once
from transformer.errors import UserError
from transformer.model.transformer import Transformer
from transformer.plugins import describe

T = TypeVar("T")


class AuxiliaryLoss(nnx.Intermediate):
    """`self.sow(AuxiliaryLoss, name, scalar)` adds to the loss. It is summed over layers, and logged."""


class Metric(nnx.Intermediate):
    """`self.sow(Metric, name, scalar)` is averaged over layers, and only logged."""


class Sown(NamedTuple):
    losses: dict[str, Scalar]
    metrics: dict[str, Scalar]


def with_sown(function: Callable[[Transformer], T], model: Transformer) -> tuple[T, Sown]:
    """Calls the function, and gathers what the model sows meanwhile."""
    if not model.config.plugins:  # The built-in modules sow nothing, and looking takes time.
        return function(model), Sown({}, {})
    result, *states = capture(function, model, *_sowable_types())
    losses: dict[Any, list[Scalar]] = collections.defaultdict(list)
    metrics: dict[Any, list[Scalar]] = collections.defaultdict(list)
    modules = dict(nnx.iter_modules(model))
    for (*path, name), variable in nnx.to_flat_state(nnx.merge_state(*states)):
        owner = type(modules[tuple(path)]).__name__
        if isinstance(variable, AuxiliaryLoss | Metric):
            values = [_scalar(value, owner, name) for value in jax.tree.leaves(variable.get_value())]
            (losses if isinstance(variable, AuxiliaryLoss) else metrics)[name] += values
        else:
            warn_once(
                f"{owner} sows {name!r} as {type(variable).__name__}, which nothing reads. "
                "Sow a transformer.AuxiliaryLoss to train on it, or a transformer.Metric to log it."
            )
    return result, Sown(
        {name: jnp.stack(values).sum() for name, values in losses.items()},
        {name: jnp.stack(values).mean() for name, values in metrics.items()},
    )


def ignoring_sown(function: Callable[[Transformer], T], model: Transformer) -> T:
    """Outside a capture, Flax would warn, and keep each value in its module."""
    return capture(function, model) if model.config.plugins else function(model)


def capture(function: Callable[[Transformer], T], model: Transformer, *kinds: type) -> Any:
    def run(model: Transformer) -> T:
        # Flax 0.12.8 marks lists and dicts too, which breaks `remat` on the first and adds a key to the second.
        for _, node in nnx.iter_modules(model):
            if isinstance(node, nnx.List | nnx.Dict) and hasattr(node, "__captures__"):
                delattr(node, "__captures__")
        return function(model)

    return nnx.capture(run, *kinds)(model)


def _sowable_types(kind: type[Any] = nnx.Variable) -> list[type]:
    """Flax drops, without a word, a value whose exact type is not asked for. So all that could be sown are."""
    is_sowable = kind.__init__ is nnx.Variable.__init__ and not issubclass(kind, nnx.Param | nnx.RngState)
    below = (found for subclass in kind.__subclasses__() for found in _sowable_types(subclass))
    return list(dict.fromkeys([*below, kind] if is_sowable else below))


def _scalar(value: Any, owner: str, name: Any) -> Scalar:
    if jnp.shape(value):
        raise UserError(
            f"{owner} sows {describe(value)} as {name!r}. It must be a scalar, such as the mean over real tokens."
        )
    return jnp.asarray(value, jnp.float32)
