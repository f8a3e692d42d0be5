"""The log-probability of given examples, in packed batches of few shapes."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from transformer.data.batch import Batch, Examples
from transformer.data.packing import pack
from transformer.inference.ensemble import Ensemble, mean_probability, round_up
from transformer.inference.programs import program
from transformer.kernels.fused_attention import blockwise, wants_blockwise
from transformer.kernels.loss import label_log_probabilities
from transformer.model.attention import DotProductAttention
from transformer.model.blocks import Activations
from transformer.model.sown import ignoring_sown
from transformer.model.transformer import Transformer
from transformer.sharding.devices import loss_chunk

_TOKENS_A_DEVICE = 2048
_SHORTEST_ROW = 128


def log_probabilities(ensemble: Ensemble, examples: Examples) -> Float[np.ndarray, " examples"]:
    """With their loss weights."""
    lengths, totals = examples.lengths_in(ensemble.has_encoder)[:, 1], np.zeros(len(examples.lengths))
    for indices, batch in packed(ensemble, examples):
        per_token = np.asarray(_of_tokens(ensemble, ensemble.split_rows(batch))) * batch.weights
        owners = np.repeat(np.arange(len(indices)), lengths[indices])
        totals[indices] = np.bincount(owners, per_token[batch.target.segments > 0])
    return totals


def packed(ensemble: Ensemble, examples: Examples) -> Iterator[tuple[Int[np.ndarray, " count"], Batch]]:
    """Each batch, after the indices of its examples in order. An example's row is not much longer than it needs."""
    lengths = examples.lengths_in(ensemble.has_encoder)
    longest = ensemble.max_length * (2 if not ensemble.has_encoder and examples.lengths[:, 0].any() else 1)
    needs = np.array([round_up(length, _SHORTEST_ROW) for length in lengths.max(axis=1).tolist()])
    for need in np.unique(needs).tolist():
        chosen = np.flatnonzero(needs == need)
        length = min(need, longest) if lengths[chosen].max() <= longest else need
        row_lengths = (
            (length, min(_target_row(lengths[chosen], length), length)) if ensemble.has_encoder else (0, length)
        )
        their_rows = pack(lengths[chosen], row_lengths)
        most_rows = max(_TOKENS_A_DEVICE // length, 1) if their_rows.any() else 1
        rows, order = most_rows * ensemble.row_shards, np.argsort(their_rows, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(their_rows[order] // rows)) + 1):
            yield chosen[places], examples.batch(chosen[places], their_rows[places] % rows, rows, row_lengths)


def _target_row(lengths: Int[np.ndarray, "examples 2"], row_length: int) -> int:
    """Short, if the targets are much shorter than their sources."""
    sources, targets = lengths.sum(axis=0).tolist()
    return round_up(max(int(lengths[:, 1].max()), row_length * targets // max(sources, 1)), _SHORTEST_ROW)


def of_labels(
    ensemble: Ensemble,
    models: Sequence[Transformer],
    outputs: Sequence[Activations],
    labels: Int[Array, "batch length"],
    is_wanted: Bool[Array, "batch length"],
) -> Float[Array, "batch length"]:
    """The ensemble's log-probability of each wanted label, from the output of each member's decoder."""

    def of_member(model: Transformer, output: Array) -> Array:
        chunk = loss_chunk(ensemble.mesh.devices.flat[0], model.head.vocab_size)
        return label_log_probabilities(output, model.head, labels, is_wanted, chunk, ensemble.row_shards)

    return mean_probability(list(map(of_member, models, outputs)))


@program("the scoring")
def _of_tokens(ensemble: Ensemble, batch: Batch) -> Float[Array, "batch length"]:
    models = ensemble.models()
    lengths = [side.tokens.shape[1] for side in batch[:2] if side is not None]
    for model in models:  # Long rows are read a block at a time.
        if wants_blockwise(model.config, math.gcd(*lengths)):
            model.set_attributes(DotProductAttention, fused_kernel=blockwise, raise_if_not_found=False)
    outputs = [ignoring_sown(lambda model: model(batch.source, batch.target), model) for model in models]
    return ensemble.whole(of_labels(ensemble, models, outputs, batch.labels, batch.weights != 0))
