"""Section 5.3: the optimizer and its learning rate."""

import inspect
import math
from types import MappingProxyType

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

from transformer import plugins
from transformer.config.schema import OptimizerConfig
from transformer.errors import UserError, suggest
from transformer.model.stacked import own_dimensions
from transformer.model.state import Arrays

_MUON_UPDATE_RMS = 0.2  # About Adam's, so that one learning rate and weight decay serve both (Liu et al. 2025).
_TABLES = ("embedding.table", "embedding.untied.", "embedding.positions", "embedding.source_positions")


def make_optimizer(
    config: OptimizerConfig, schedule: optax.Schedule, widening: float = 1.0
) -> optax.GradientTransformationExtraArgs:
    """Turns gradients into what is added to the weights. The stages' names are those in a checkpoint."""
    clip = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()
    if config.name in ("adam", "muon"):
        return optax.named_chain(
            ("clip", clip),
            ("direction", _direction(config)),
            ("width", _for_width(widening, config.name == "muon")),
            ("decay", optax.add_decayed_weights(config.weight_decay, _is_matrix)),
            ("rate", optax.scale_by_learning_rate(schedule)),
        )
    # These apply the rate themselves, so the decay needs it too.
    whole = _adafactor(config, schedule) if config.name == "adafactor" else _own(config, schedule)
    decay = optax.add_decayed_weights(lambda count: -schedule(count) * config.weight_decay, _is_matrix)
    return optax.named_chain(
        ("clip", clip), ("update", whole), ("decay", decay if config.weight_decay else optax.identity())
    )


def moving_average(average: Arrays, parameters: Arrays, decay: float, step: ArrayLike) -> Arrays:
    """Corrected as Adam's moments are, so that the initial weights have no share in it."""
    share = (1 - decay) / -jnp.expm1(step * math.log(decay))
    return jax.tree.map(lambda old, new: old + share * (new - old), average, parameters)


def _direction(config: OptimizerConfig) -> optax.GradientTransformation:
    adam = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
    return optax.partition({"muon": _muon(), "adam": adam}, _muon_or_adam) if config.name == "muon" else adam


def _for_width(widening: float, is_muon: bool) -> optax.GradientTransformation:
    """muP: an update changes each layer's output by as much at any width. The decay stays as it is."""

    def power(name: str, has_muon: bool) -> float:
        if name.startswith(_TABLES):  # The model multiplies their entries by the root of the width.
            return 0.5
        if has_muon and ".router." not in name:  # An orthogonal update's largest effect grows as the root.
            return 0.5
        return float(name.endswith((".kernel", ".lora_a")))

    def scaled(updates: Arrays, _: object) -> Arrays:
        kinds = _muon_or_adam(updates)
        return {name: x * widening ** -power(name, is_muon and kinds[name] == "muon") for name, x in updates.items()}

    return optax.identity() if widening == 1 else optax.stateless(scaled)


def _adafactor(config: OptimizerConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    """A step is not scaled by its weight's size, with which a matrix that starts at zero would barely move."""
    known = list(inspect.signature(optax.adafactor).parameters)[1:]
    for name in config.options:
        if name not in known and not plugins.is_plugin(config.schedule):
            raise UserError(f"Adafactor has no optimizer.options.{name}. {suggest(name, known)}")
    options = {name: value for name, value in config.options.items() if name in known}
    return optax.adafactor(schedule, **{"multiply_by_parameter_scale": False} | options)


def _own(config: OptimizerConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    made = plugins.load("optimizer.name", config.name)(schedule, MappingProxyType(config.options))
    if not isinstance(made, optax.GradientTransformation):
        raise plugins.refusal("optimizer.name", config.name, f"returns {plugins.describe(made)}")
    return made


def _muon() -> optax.GradientTransformation:
    def rescale(update: Array, _: object) -> Array:
        return update * (_MUON_UPDATE_RMS * math.sqrt(max(update.shape[-2:])))

    def matrices(updates: Arrays) -> Arrays:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(-2, -1), updates)

    orthogonalise = optax.contrib.scale_by_muon(weight_dimension_numbers=matrices)
    return optax.chain(orthogonalise, optax.stateless_with_tree_map(rescale))


def _muon_or_adam(parameters: Arrays) -> dict[str, str]:
    """Muon is for linear maps, each layer's and each expert's by itself. Embeddings, tables and vectors keep Adam."""

    def is_map(name: str) -> bool:
        return name.endswith(".kernel") and (own_dimensions(name, parameters[name]) == 2 or ".experts." in name)

    return {name: "muon" if is_map(name) else "adam" for name in parameters}


def _is_matrix(parameters: Arrays) -> dict[str, bool]:
    return {name: own_dimensions(name, array) > 1 for name, array in parameters.items()}


def make_schedule(config: OptimizerConfig) -> optax.Schedule:
    """As optax has it, with counts from 0. The paper's steps count from 1."""
    if plugins.is_plugin(config.schedule):
        return _own_schedule(config)
    peak, warmup = config.learning_rate, max(config.warmup_steps, 1)
    decaying = max(config.decay_steps + 1 - warmup, 1)
    after_warmup = {
        # Equation 3, d_model^-0.5 · min(step^-0.5, step · warmup^-1.5). Its peak is the default learning rate.
        "inverse_sqrt": lambda steps: peak * jnp.sqrt(warmup / (warmup + jnp.maximum(steps, 0))),
        "linear": optax.linear_schedule(peak, 0.0, decaying),
        "cosine": optax.cosine_decay_schedule(peak, decaying),
        "constant": optax.constant_schedule(peak),
    }[config.schedule]
    of_step = optax.join_schedules([lambda step: peak * step / warmup, after_warmup], [warmup])
    return lambda count: of_step(count + 1)


def _own_schedule(config: OptimizerConfig) -> optax.Schedule:
    schedule = plugins.load("optimizer.schedule", config.schedule)(config)
    if not callable(schedule):
        raise plugins.refusal("optimizer.schedule", config.schedule, f"returns {plugins.describe(schedule)}")

    def checked(count: ArrayLike) -> Array:
        rate = schedule(count)
        if rate is None or jnp.shape(rate):
            raise plugins.refusal("optimizer.schedule", config.schedule, f"gives {plugins.describe(rate)} as a rate")
        return jnp.asarray(rate, jnp.float32)

    return checked
