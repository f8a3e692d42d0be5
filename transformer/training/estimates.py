"""A step's memory, estimated from the config without compiling it."""

import math

import jax

from transformer.config.schema import Config
from transformer.kernels.fused_attention import BLOCK, blockwise
from transformer.plugins import is_plugin
from transformer.sharding.devices import loss_chunk
from transformer.sharding.rules import AnyMesh, shards
from transformer.training.step import TrainStep

# Measured: the libraries, and what compiling and running each program leaves with the allocator.
_TO_TRAIN, _TO_SCORE = 900_000_000, 550_000_000


def state_bytes(step: TrainStep) -> int:
    """Parameters, optimizer, moving average and teachers on one device. This is exact."""
    return bytes_on_a_device(step.state.abstract)


def step_bytes(step: TrainStep) -> int:
    """The state, gradients, activations and logits on one device."""
    microbatches, rows = step.batches.shape
    gradients = bytes_on_a_device(step.state.abstract.trained) * min(microbatches, 2)
    return (
        state_bytes(step) + gradients + working_bytes(step, step.config, step.mesh, rows // shards("batch", step.mesh))
    )


def working_bytes(step: TrainStep, config: Config, mesh: AnyMesh, rows: int) -> int:
    """Activations, logits and gathered weights, if the step had this layout and so many rows on a device."""
    model, vocab_size, tensor, rows = (
        config.model,
        step.model_def.vocab_size,
        mesh.shape["tensor"],
        rows * config.passes,
    )
    tokens = rows * config.row_lengths[1] // shards("length", mesh)
    is_chunked = config.train.fused_loss and not is_plugin(config.train.objective)
    logits = min(loss_chunk(step.device, vocab_size), tokens) if is_chunked else tokens
    vocabulary = vocab_size // tensor if is_chunked and vocab_size % tensor == 0 else vocab_size
    loss = 4 * vocabulary * (2 * logits + 2 * model.d_model)
    networks = max(model.experts // shards("experts", mesh), 1)
    layer = model.d_model * (4 * model.d_model + (2 + model.gated) * model.d_ff * networks) // tensor
    gathered = 8 * layer * (shards("embed", mesh) > 1)  # One layer's weights, and their gradients.
    return rows * value_bytes(step) * _activations(step, config, mesh) + loss + gathered


def value_bytes(step: TrainStep) -> int:
    return 2 if step.model_def.config.dtype == "bfloat16" else 4


def process_bytes(step: TrainStep) -> int:
    """A CPU device's share of what the process holds beside the step. An accelerator's memory has none of it."""
    if step.device.platform != "cpu":
        return 0
    is_scored = step.config.data.valid or step.config.data.test
    return (_TO_TRAIN + (_TO_SCORE if is_scored else 0)) // step.mesh.size


def bytes_on_a_device(tree: object) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def total_bytes(tree: object) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _activations(step: TrainStep, config: Config, mesh: AnyMesh) -> int:
    """The values that the backward pass needs for one row on one device."""
    model, tensor, (source, target) = config.model, mesh.shape["tensor"], config.row_lengths
    heads, longest = model.num_heads // tensor, max(source, target)

    def scores(queries: int, keys: int) -> int:
        return 0 if step.fused_kernel else heads * queries * keys

    def projections(queries: int, keys: int) -> int:
        return 3 * queries * model.d_model + heads * (queries + keys) * (model.d_k + model.d_v)

    def attention(queries: int, keys: int) -> int:
        copies = 1 + bool(model.attention_dropout) + (model.d_k if model.attention == "additive" else 0)
        return projections(queries, keys) + copies * scores(queries, keys)

    def feed_forward(tokens: int) -> int:
        hidden = (4 if model.gated else 2) * model.d_ff // tensor
        routed = model.experts_per_token * shards("experts", mesh) * (hidden + 2 * model.d_model)
        return tokens * (3 * model.d_model + (routed if model.experts else hidden))

    of_attention = projections if config.train.remat == "dots" else attention
    of_decoder = of_attention(target, target) + of_attention(target, source) * model.has_encoder + feed_forward(target)
    kept = (
        model.num_encoder_layers * (of_attention(source, source) + feed_forward(source))
        + model.num_decoder_layers * of_decoder
    )
    if config.train.remat:
        inputs = model.d_model * (model.num_encoder_layers * source + model.num_decoder_layers * target)
        kept = (inputs if config.train.remat is True else 2 * kept // 3) + 2 * (
            2 * attention(longest, longest) + feed_forward(longest)
        )
    buckets = model.relative_buckets * longest**2 if model.positions == "relative" else 0
    block = 4 * heads * BLOCK * longest if step.fused_kernel is blockwise else 0
    return (kept + buckets + block + scores(longest, longest)) // shards("length", mesh)  # With one layer's gradients.
