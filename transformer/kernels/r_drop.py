"""R-Drop (Liang et al., 2021): two passes with different dropout each predict the label, and are pulled together.

With p and q their distributions, the loss is the mean of their cross-entropies plus α (KL(p ‖ q) + KL(q ‖ p)) / 4.
That is half of their objective, so α means what it does there, and α = 0 is on the scale of one pass.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from transformer.kernels.chunked import Logits, sum_in_chunks
from transformer.kernels.head import Head
from transformer.kernels.loss import losses_and_probabilities
from transformer.kernels.targets import Targets


def plain_r_drop_loss(
    hidden: Float[Array, "tokens 2 d_model"],
    head: Head,
    targets: Targets,
    weights: Float[Array, " tokens"],
    alpha: float,
) -> Scalar:
    """The weighted sum over tokens."""
    log_p, log_q = (jax.nn.log_softmax(head(hidden[:, i])) for i in (0, 1))
    divergences = ((jnp.exp(log_p) - jnp.exp(log_q)) * (log_p - log_q)).sum(-1)
    both = -(weights[:, None] * targets.distribution(head.vocab_size) * (log_p + log_q)).sum()
    return both / 2 + alpha / 4 * (weights * divergences).sum()


def r_drop_loss(
    hidden: Float[Array, "tokens 2 d_model"],
    head: Head,
    targets: Targets,
    weights: Float[Array, " tokens"],
    alpha: float,
    chunk: int,
) -> Scalar:
    """Equals `plain_r_drop_loss`, and holds as many logits as `cross_entropy` does."""

    def of_logits(logits: list[Logits], targets: Targets) -> tuple[Array, list[Logits]]:
        wanted = targets.distribution(head.vocab_size)
        losses, p = zip(*(losses_and_probabilities(z, targets) for z in logits), strict=True)
        total, gradients = jnp.zeros(len(wanted)), []
        for own, other in ((0, 1), (1, 0)):
            # The two expected gaps add up to the two divergences.
            gap = logits[own] - logits[other]
            expected_gap = targets.split.sum(p[own] * gap)
            pull = p[own] * (gap - expected_gap[:, None]) + (p[own] - p[other])
            total += losses[own] + alpha / 2 * expected_gap
            gradients.append(p[own] - wanted + alpha / 2 * pull)
        return total, gradients

    return sum_in_chunks(of_logits, [hidden[:, 0], hidden[:, 1]], head, targets, weights / 2, chunk)
