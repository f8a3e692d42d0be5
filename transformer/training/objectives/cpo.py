"""Contrastive preference optimisation (Xu et al. 2024), which needs no reference model.

The loss is -log σ(β log(p(chosen) / p(rejected))), plus α times the chosen output's cross-entropy for a token.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from transformer.data.batch import Batch
from transformer.model.transformer import Transformer
from transformer.training.objectives.log_probabilities import log_probabilities, sum_by_example
from transformer.training.objectives.loss import Loss


def objective(model: Transformer, batch: Batch, options: Mapping[str, Any], rejected: Batch) -> Loss:
    model.eval()
    of_chosen, of_rejected = (sum_by_example(log_probabilities(model, one), one) for one in (batch, rejected))
    margins, lengths = options.get("beta", 0.1) * (of_chosen - of_rejected), sum_by_example(batch.weights, batch)
    losses = -jax.nn.log_sigmoid(margins) - options.get("alpha", 1.0) * of_chosen / jnp.maximum(lengths, 1)
    is_pair = lengths > 0
    metrics = {"accuracy": jnp.sum(margins > 0, where=is_pair), "margin": margins.sum(where=is_pair)}
    return Loss(losses.sum(where=is_pair), is_pair.sum(), metrics)
