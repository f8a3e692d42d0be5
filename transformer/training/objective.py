"""Section 5.4: label-smoothed cross-entropy, and R-Drop on top of it."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Scalar

from transformer.data.batch import Batch
from transformer.kernels.loss import cross_entropy
from transformer.kernels.r_drop import r_drop_loss
from transformer.model.transformer import Transformer
from transformer.sharding.devices import loss_chunk
from transformer.sharding.rules import partition


def summed_loss(model: Transformer, batch: Batch, smoothing: float, mesh: Mesh, r_drop: float = 0.0) -> Scalar:
    """The sum over real target tokens. Each device takes its own tokens against the whole embedding."""

    def flat(x: Array) -> Array:
        x = x.reshape(-1, *x.shape[2:])
        return jnp.pad(x, [(0, -len(x) % mesh.size)] + [(0, 0)] * (x.ndim - 1))

    def on_device(hidden: Array, table: Array, labels: Array, weights: Array) -> Array:
        arguments = (hidden, table, labels, weights, smoothing, loss_chunk(mesh.devices.flat[0]))
        return (r_drop_loss(*arguments, r_drop) if r_drop else cross_entropy(*arguments))[None]

    tokens, whole = partition(["tokens"]), partition([])
    sums = jax.shard_map(
        on_device, mesh=mesh, in_specs=(tokens, whole, tokens, tokens), out_specs=tokens, check_vma=False
    )
    hidden = _two_passes(model, batch) if r_drop else model(batch.source, batch.target)
    weights = (batch.target.segments > 0).astype(jnp.float32)
    return sums(flat(hidden), model.embedding.table[...], flat(batch.labels), flat(weights)).sum()


def _two_passes(model: Transformer, batch: Batch) -> Float[Array, "batch length 2 d_model"]:
    """A row's copy follows it, so it stays on the same device, and its place gives it other dropout."""
    hidden = model(*jax.tree.map(lambda x: jnp.repeat(x, 2, axis=0), (batch.source, batch.target)))
    return hidden.reshape(-1, 2, *hidden.shape[1:]).swapaxes(1, 2)
