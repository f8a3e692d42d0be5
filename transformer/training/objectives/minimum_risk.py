"""Minimum risk training (Shen et al. 2016): the loss is the expected reward, negated.

Its gradient is estimated without bias. Each sample's baseline is the mean reward of the other samples of its prompt.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from transformer.data.batch import Batch
from transformer.model.transformer import Transformer
from transformer.training.objectives.log_probabilities import log_probabilities, sum_by_example
from transformer.training.objectives.loss import Loss


def objective(
    model: Transformer, batch: Batch, options: Mapping[str, Any], reference: Callable[..., jax.Array]
) -> Loss:
    model.eval()  # The samples were drawn without dropout.
    rewards, samples = batch.fields["reward"], options["samples"]
    advantages = (rewards - batch.fields["group_mean"]) * samples / (samples - 1)
    log_p = log_probabilities(model, batch, options["temperature"])
    gaps = reference(batch, options["temperature"]) - log_p
    lengths = sum_by_example(batch.weights, batch)

    def sum_of_means(values: jax.Array) -> jax.Array:
        return (sum_by_example(values * batch.weights, batch) / jnp.maximum(lengths, 1)).sum()

    # The second term is 0, and carries the gradient.
    total = -sum_of_means(rewards) - (advantages * (log_p - jax.lax.stop_gradient(log_p))).sum()
    return Loss(total, (lengths > 0).sum(), {"kl": sum_of_means(jnp.expm1(gaps) - gaps)})
