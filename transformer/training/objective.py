"""Section 5.4: label-smoothed cross-entropy."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Scalar

from transformer.data.batch import Batch
from transformer.kernels.loss import cross_entropy
from transformer.model.transformer import Transformer
from transformer.sharding.devices import loss_chunk
from transformer.sharding.rules import partition


def summed_loss(model: Transformer, batch: Batch, smoothing: float, mesh: Mesh) -> Scalar:
    """The sum over real target tokens. Each device takes its own tokens against the whole embedding."""

    def flat(x: Array) -> Array:
        x = x.reshape(-1, *x.shape[2:])
        return jnp.pad(x, [(0, -len(x) % mesh.size)] + [(0, 0)] * (x.ndim - 1))

    def on_device(hidden: Array, table: Array, labels: Array, weights: Array) -> Array:
        return cross_entropy(hidden, table, labels, weights, smoothing, loss_chunk(mesh.devices.flat[0]))[None]

    tokens, whole = partition(["tokens"]), partition([])
    sums = jax.shard_map(
        on_device, mesh=mesh, in_specs=(tokens, whole, tokens, tokens), out_specs=tokens, check_vma=False
    )
    hidden, weights = model(batch.source, batch.target), (batch.target.segments > 0).astype(jnp.float32)
    return sums(flat(hidden), model.embedding.table[...], flat(batch.labels), flat(weights)).sum()
