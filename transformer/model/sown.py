"""Values that the experts or a researcher's modules sow, and how they are gathered over the layers."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Scalar

from transformer.console import warn_once
from transformer.errors import UserError
from transformer.plugins import describe

T = TypeVar("T")
Model = Any  # A Transformer, whose layers import this module.


class AuxiliaryLoss(nnx.Intermediate):
    """`self.sow(AuxiliaryLoss, name, scalar)` adds to the loss. It is summed over layers, and logged."""


class Metric(nnx.Intermediate):
    """`self.sow(Metric, name, scalar)` is averaged over layers, and only logged."""


class Sown(NamedTuple):
    losses: dict[str, Scalar]
    metrics: dict[str, Scalar]


def with_sown(function: Callable[[Model], T], model: Model) -> tuple[T, Sown]:
    """Calls the function, and gathers what the model sows meanwhile."""
    if not _sows(model):
        return function(model), Sown({}, {})
    result, *states = capture(function, model, *_sowable_types())
    losses: dict[Any, list[Scalar]] = collections.defaultdict(list)
    metrics: dict[Any, list[Scalar]] = collections.defaultdict(list)
    modules = dict(nnx.iter_modules(model))
    for (*path, name), variable in nnx.to_flat_state(nnx.merge_state(*states)):
        owner = type(modules[tuple(path)]).__name__
        if isinstance(variable, AuxiliaryLoss | Metric):
            is_stacked = getattr(modules.get(tuple(path[:1])), "is_scanned", False)  # Then it has one for each layer.
            sown = jax.tree.leaves(variable.get_value())
            values = sown if is_stacked else [_scalar(value, owner, name) for value in sown]
            (losses if isinstance(variable, AuxiliaryLoss) else metrics)[name] += values
        else:
            warn_once(
                f"{owner} sows {name!r} as {type(variable).__name__}, which nothing reads. "
                "Sow a transformer.AuxiliaryLoss to train on it, or a transformer.Metric to log it."
            )
    return result, Sown(
        {name: jnp.hstack(values).sum() for name, values in losses.items()},
        {name: jnp.hstack(values).mean() for name, values in metrics.items()},
    )


def ignoring_sown(function: Callable[[Model], T], model: Model) -> T:
    """Outside a capture, Flax would warn, and keep each value in its module."""
    return capture(function, model) if _sows(model) else function(model)


def capture(function: Callable[[Model], T], model: Model, *kinds: type) -> Any:
    def run(model: Model) -> T:
        # Flax 0.12.8 marks lists and dicts too, which breaks `remat` on the first and adds a key to the second.
        for _, node in nnx.iter_modules(model):
            if isinstance(node, nnx.List | nnx.Dict) and hasattr(node, "__captures__"):
                delattr(node, "__captures__")
        return function(model)

    return nnx.capture(run, *kinds)(model)


def _sows(model: Model) -> bool:
    """Looking takes time."""
    return bool(model.config.plugins or model.config.experts)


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
