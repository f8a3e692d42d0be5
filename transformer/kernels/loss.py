"""Cross-entropy, without holding all the logits.

With logits z and targets t, the loss is logsumexp(z) - t · z, and its gradient is softmax(z) - t.
"""

import operator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Scalar

from transformer.kernels.chunked import Logits, sum_in_chunks, wanted_first
from transformer.kernels.head import Head
from transformer.kernels.targets import Targets


def plain_cross_entropy(
    hidden: Float[Array, "tokens d_model"], head: Head, targets: Targets, weights: Float[Array, " tokens"]
) -> Scalar:
    """The weighted sum over tokens, as section 5.4 defines it."""
    return -(weights[:, None] * targets.distribution(head.vocab_size) * jax.nn.log_softmax(head(hidden))).sum()


def cross_entropy(
    hidden: Float[Array, "tokens d_model"], head: Head, targets: Targets, weights: Float[Array, " tokens"], chunk: int
) -> Scalar:
    """Equals `plain_cross_entropy`, and holds the logits of at most `chunk` tokens."""

    def of_logits(passes: list[Logits], targets: Targets) -> tuple[Array, list[Logits]]:
        (logits,) = passes
        losses, probabilities = losses_and_probabilities(logits, targets)
        return losses, [probabilities - targets.distribution(head.vocab_size)]

    return sum_in_chunks(of_logits, [hidden], head, targets, weights, chunk)


def losses_and_probabilities(logits: Logits, targets: Targets) -> tuple[Float[Array, " chunk"], Logits]:
    peak = targets.split.max(logits)
    terms = jnp.exp(logits - peak[:, None])
    total = targets.split.sum(terms)
    return jnp.log(total) + (peak - targets.expectation(logits)), terms * (1 / total[:, None])


def label_log_probabilities(
    hidden: Float[Array, "*tokens d_model"],
    head: Head,
    labels: Int[Array, "*tokens"],
    is_wanted: Bool[Array, "*tokens"],
    chunk: int,
    devices: int = 1,
) -> Float[Array, "*tokens"]:
    """log p(label) of the wanted tokens, unsmoothed, and 0 for the others. Each device keeps to its own share."""
    tokens = labels.size // devices
    count, (order, places) = -(-tokens // chunk), jax.vmap(wanted_first)(is_wanted.reshape(devices, tokens))

    def split(x: Array) -> Array:
        x = jax.vmap(operator.getitem)(x.reshape(devices, tokens, -1), order)
        x = jnp.pad(x, ((0, 0), (0, -tokens % count), (0, 0)))
        return x.reshape(devices, count, -1, x.shape[-1]).swapaxes(0, 1)

    def of_chunk(hidden: Array, labels: Array, is_wanted: Array) -> Array:
        logits = head(hidden)
        found = jnp.take_along_axis(logits, labels, axis=-1) - jax.nn.logsumexp(logits, axis=-1, keepdims=True)
        return jnp.where(is_wanted, found, 0)

    found = jax.lax.map(
        lambda one: jax.lax.cond(one[2].any(), of_chunk, lambda *_: jnp.zeros(one[1].shape), *one),
        (split(hidden), split(labels), split(is_wanted)),
    )
    return jnp.take_along_axis(found.swapaxes(0, 1).reshape(devices, -1), places, axis=1).reshape(labels.shape)
