"""Section 5.3: the optimizer and its schedule."""

import math

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float

from transformer.config.schema import OptimizerConfig
from transformer.model.blueprint import Parameters

_MUON_UPDATE_RMS = 0.2  # About Adam's, so that one learning rate and weight decay serve both (Liu et al. 2025).


def learning_rate(config: OptimizerConfig, step: ArrayLike) -> Float[Array, ""]:
    """The rate at `step`, which counts from 1. With the default peak, `inverse_sqrt` is the paper's equation 3."""
    now, warmup = jnp.asarray(step, jnp.float32), max(config.warmup_steps, 1)
    after_warmup = {
        "inverse_sqrt": jnp.sqrt(warmup / now),
        "linear": jnp.maximum(config.decay_steps + 1 - now, 0) / max(config.decay_steps + 1 - warmup, 1),
        "constant": jnp.ones(()),
    }[config.schedule]
    return config.learning_rate * jnp.where(now <= warmup, now / warmup, after_warmup)


def make_optimizer(config: OptimizerConfig) -> optax.GradientTransformation:
    """Turns gradients into a direction, which the step multiplies by the learning rate."""
    direction = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
    if config.name == "muon":
        direction = optax.partition({"muon": _muon(), "adam": direction}, _muon_or_adam)
    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(),
        direction,
        optax.add_decayed_weights(config.weight_decay, _is_matrix) if config.weight_decay else optax.identity(),
    )


def moving_average(average: Parameters, parameters: Parameters, decay: float, step: ArrayLike) -> Parameters:
    """Corrected as Adam's moments are, so that the initial weights have no share in it."""
    share = (1 - decay) / -jnp.expm1(step * math.log(decay))
    return jax.tree.map(lambda old, new: old + share * (new - old), average, parameters)


def _muon() -> optax.GradientTransformation:
    def rescale(update: Array, _: object) -> Array:
        return update * (_MUON_UPDATE_RMS * math.sqrt(max(update.shape)))

    def matrices(updates: Parameters) -> Parameters:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(), updates)

    orthogonalise = optax.contrib.scale_by_muon(weight_dimension_numbers=matrices)
    return optax.chain(orthogonalise, optax.stateless_with_tree_map(rescale))


def _muon_or_adam(parameters: Parameters) -> dict[str, str]:
    """Muon is for linear maps. Embeddings, tables and vectors keep Adam."""
    return {name: "muon" if name.endswith(".kernel") and p.ndim == 2 else "adam" for name, p in parameters.items()}


def _is_matrix(parameters: Parameters) -> dict[str, bool]:
    return {name: array.ndim > 1 for name, array in parameters.items()}
