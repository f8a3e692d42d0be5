"""A step's memory, estimated from the config without compiling it."""

import math

import jax

from transformer.sharding.devices import loss_chunk
from transformer.training.step import TrainStep

# Measured: the libraries, and what compiling and running each program leaves with the allocator.
_TO_TRAIN, _TO_SCORE = 900_000_000, 550_000_000


def state_bytes(step: TrainStep) -> int:
    """Parameters, optimizer, moving average and teachers on one device. This is exact."""
    return bytes_on_a_device(step.state.abstract)


def step_bytes(step: TrainStep) -> int:
    """The state, gradients, activations and logits on one device."""
    config, mesh, vocab_size = step.config, step.mesh.shape, step.model_def.vocab_size
    microbatches, rows = step.batches.shape
    rows = rows // (mesh["data"] * mesh["fsdp"]) * config.train.passes
    tokens = rows * config.row_lengths[1]

    is_chunked = config.train.fused_loss and not config.train.objective
    logits = min(loss_chunk(step.device, vocab_size), tokens) if is_chunked else tokens
    vocabulary = vocab_size // mesh["tensor"] if is_chunked and vocab_size % mesh["tensor"] == 0 else vocab_size
    loss = 4 * vocabulary * (2 * logits + 2 * config.model.d_model)
    gradients = bytes_on_a_device(step.state.abstract.trained) * min(microbatches, 2)
    size = 2 if step.model_def.config.dtype == "bfloat16" else 4
    activations = rows * size * _activations(step)
    return state_bytes(step) + activations + loss + gradients


def process_bytes(step: TrainStep) -> int:
    """A CPU device's share of what the process holds beside the step. An accelerator's memory has none of it."""
    if step.device.platform != "cpu":
        return 0
    is_scored = step.config.data.valid or step.config.data.test
    return (_TO_TRAIN + (_TO_SCORE if is_scored else 0)) // step.mesh.size


def bytes_on_a_device(tree: object) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _activations(step: TrainStep) -> int:
    """The values that the backward pass needs for one row on one device."""
    model, row_lengths, tensor = step.config.model, step.config.row_lengths, step.mesh.shape["tensor"]
    heads, longest = model.num_heads // tensor, max(row_lengths)

    def scores(queries: int, keys: int) -> int:
        return 0 if step.fused_kernel else heads * queries * keys

    def attention(queries: int, keys: int) -> int:
        copies = 1 + bool(model.attention_dropout) + (model.d_k if model.attention == "additive" else 0)
        projections = 3 * queries * model.d_model + heads * (queries + keys) * (model.d_k + model.d_v)
        return projections + copies * scores(queries, keys)

    def feed_forward(tokens: int) -> int:
        return tokens * (3 * model.d_model + (4 if model.gated else 2) * model.d_ff // tensor)

    source, target = row_lengths
    of_decoder = attention(target, target) + attention(target, source) * model.has_encoder + feed_forward(target)
    kept = (
        model.num_encoder_layers * (attention(source, source) + feed_forward(source))
        + model.num_decoder_layers * of_decoder
    )
    if step.config.train.remat:
        inputs = model.d_model * (model.num_encoder_layers * source + model.num_decoder_layers * target)
        kept = inputs + 2 * (2 * attention(longest, longest) + feed_forward(longest))
    buckets = model.relative_buckets * longest**2 if model.positions == "relative" else 0
    return kept + buckets + scores(longest, longest)  # The last are the gradients of one layer's.
