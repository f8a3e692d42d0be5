"""Direct preference optimisation (Rafailov et al. 2023).

An output's implicit reward is β log(p / p_reference). The loss is -log σ(the chosen one's - the rejected one's).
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
    model: Transformer, batch: Batch, options: Mapping[str, Any], rejected: Batch, reference: Callable[..., jax.Array]
) -> Loss:
    model.eval()  # Dropout would make it differ from its reference.

    def rewards(batch: Batch) -> jax.Array:
        return options.get("beta", 0.1) * sum_by_example(log_probabilities(model, batch) - reference(batch), batch)

    margins, is_pair = rewards(batch) - rewards(rejected), sum_by_example(batch.weights, batch) > 0
    metrics = {"accuracy": jnp.sum(margins > 0, where=is_pair), "margin": margins.sum(where=is_pair)}
    return Loss(-jax.nn.log_sigmoid(margins).sum(where=is_pair), is_pair.sum(), metrics)
