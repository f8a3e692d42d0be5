"""Group relative policy optimisation (Shao et al. 2024), as a mean over all tokens (Yu et al. 2025).

A sample's advantage is its reward, standardised among the samples of its prompt. They serve one update, so the ratio
to the policy that drew them is 1, and is never clipped.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from transformer.data.batch import Batch
from transformer.model.transformer import Transformer
from transformer.training.objectives.log_probabilities import log_probabilities
from transformer.training.objectives.loss import Loss


def objective(
    model: Transformer, batch: Batch, options: Mapping[str, Any], reference: Callable[..., jax.Array]
) -> Loss:
    model.eval()  # The samples were drawn without dropout.
    advantages = (batch.fields["reward"] - batch.fields["group_mean"]) / (batch.fields["group_deviation"] + 1e-4)
    log_p = log_probabilities(model, batch, options["temperature"])
    ratios = jnp.exp(log_p - jax.lax.stop_gradient(log_p))
    gaps = reference(batch, options["temperature"]) - log_p
    divergence = (ratios * (jnp.expm1(gaps) - gaps)).sum()  # It estimates KL(p ‖ p_reference), and its gradient.
    total = -(ratios * advantages * batch.weights).sum() + options.get("beta", 0.04) * divergence
    return Loss(total, batch.weights.sum(), {"kl": divergence})
