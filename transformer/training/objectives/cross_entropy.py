"""Section 5.4: label-smoothed cross-entropy, with R-Drop if it is asked for."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from transformer.config.schema import TrainConfig
from transformer.data.batch import Batch
from transformer.kernels import loss, r_drop
from transformer.kernels.targets import Targets
from transformer.model.transformer import Transformer
from transformer.sharding.devices import loss_chunk
from transformer.training.objectives.loss import Loss, summed


def cross_entropy(model: Transformer, batch: Batch, label_smoothing: float = 0.0) -> Loss:
    """The built-in loss, for a researcher's objective or loop to add to. It never holds all the logits."""
    kernel = functools.partial(loss.cross_entropy, chunk=loss_chunk(jax.devices()[0], model.head.vocab_size))
    targets = Targets(batch.labels.ravel(), label_smoothing)
    return summed(kernel, model(batch.source, batch.target), model.head, targets, batch)


def objective(model: Transformer, batch: Batch, targets: Targets, config: TrainConfig, chunk: int) -> Loss:
    """`chunk` is how many tokens' logits the fused kernels hold at once."""
    kernel: Callable[..., Scalar]
    if config.r_drop:
        fused = functools.partial(r_drop.r_drop_loss, chunk=chunk)
        kernel = functools.partial(fused if config.fused_loss else r_drop.plain_r_drop_loss, alpha=config.r_drop)
        return summed(kernel, _two_passes(model, batch), model.head, targets, batch, config.fused_loss)
    kernel = functools.partial(loss.cross_entropy, chunk=chunk) if config.fused_loss else loss.plain_cross_entropy
    return summed(kernel, model(batch.source, batch.target), model.head, targets, batch, config.fused_loss)


def _two_passes(model: Transformer, batch: Batch) -> Float[Array, "batch length 2 d_model"]:
    """A row's copy follows it, so it stays on the same device, and its place gives it other dropout."""
    hidden = model(*jax.tree.map(lambda x: jnp.repeat(x, 2, axis=0), (batch.source, batch.target)))
    return hidden.reshape(-1, 2, *hidden.shape[1:]).swapaxes(1, 2)
