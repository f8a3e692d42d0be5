"""The log-probability of given pairs, in packed batches of one shape."""

import functools

import jax
import numpy as np
from jaxtyping import Array, Float

from transformer.data.batch import Batch, TokenPairs
from transformer.data.packing import pack
from transformer.inference.ensemble import Ensemble, mean_probability
from transformer.kernels.loss import label_log_probabilities
from transformer.sharding.devices import loss_chunk

_SLOTS_A_DEVICE = 2048


def log_probabilities(ensemble: Ensemble, pairs: TokenPairs) -> Float[np.ndarray, " pairs"]:
    row_length = ensemble.max_length
    rows = max(_SLOTS_A_DEVICE // row_length, 1) * ensemble.mesh.size
    pair_rows = pack(pairs.lengths, row_length)
    order = np.argsort(pair_rows, kind="stable")
    totals = np.zeros(len(order))
    for indices in np.split(order, np.flatnonzero(np.diff(pair_rows[order] // rows)) + 1):
        batch = pairs.batch(indices, pair_rows[indices] % rows, (rows, row_length))
        per_token = np.asarray(
            _of_tokens(ensemble, ensemble.split_rows(batch), loss_chunk(ensemble.mesh.devices.flat[0]))
        )
        owners = np.repeat(np.arange(len(indices)), pairs.lengths[indices, 1])
        totals[indices] = np.bincount(owners, per_token[batch.target.segments > 0])
    return totals


@functools.partial(jax.jit, static_argnames="chunk")
def _of_tokens(ensemble: Ensemble, batch: Batch, chunk: int) -> Float[Array, "batch length"]:
    of_devices = jax.vmap(functools.partial(label_log_probabilities, chunk=chunk), in_axes=(0, None, 0))
    labels = batch.labels.reshape(ensemble.mesh.size, -1)
    members = [
        of_devices(model(batch.source, batch.target).reshape(*labels.shape, -1), model.embedding.table[...], labels)
        for model in ensemble.models()
    ]
    return mean_probability(members).reshape(batch.labels.shape)
