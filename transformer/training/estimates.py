"""A step's arithmetic and memory, counted from the config without compiling it."""

import math

import jax

from transformer.config.schema import Config
from transformer.sharding.devices import loss_chunk, peak_flops
from transformer.training.step import TrainStep


def flops_per_step(config: Config, vocab_size: int) -> int:
    """The matrix products of the forward and backward passes over every slot. Rematerialisation is not counted."""
    model = config.model
    width = model.num_heads * (model.d_k + model.d_v)
    attention = 2 * model.d_model * width + config.data.row_length * width
    multiply_adds = _attentions(config) * attention + _layers(config) * 2 * model.d_model * model.d_ff
    return 6 * config.slots * (multiply_adds + model.d_model * vocab_size)


def peak_speed(step: TrainStep) -> float | None:
    """The target tokens a second that would be 100% model FLOPs utilisation, on a known accelerator in bfloat16."""
    config, peak = step.config, peak_flops(step.device)
    if peak is None or step.blueprint.config.dtype != "bfloat16":
        return None
    slots = config.rows * config.data.row_length
    return peak * step.mesh.size * slots / flops_per_step(config, step.blueprint.vocab_size)


def state_bytes(step: TrainStep) -> int:
    """Parameters, optimizer and moving average on one device. This is exact."""
    return _bytes_on_a_device(step.abstract_state)


def step_bytes(step: TrainStep) -> int:
    """The state, gradients, activations and logits on one device. The compiler may need up to twice this."""
    config, mesh, vocab_size = step.config, step.mesh.shape, step.blueprint.vocab_size
    model, (microbatches, rows, length) = config.model, step.batch_shape
    tokens = rows // (mesh["data"] * mesh["fsdp"]) * length * config.train.passes
    heads = model.num_heads // mesh["tensor"]
    size = 2 if step.blueprint.config.dtype == "bfloat16" else 4
    scores = heads * length * (1 + model.d_k * (model.attention == "additive"))
    attention = size * (3 * model.d_model + 2 * heads * (model.d_k + model.d_v) + scores)
    feed_forward = size * (3 * model.d_model + 2 * model.d_ff // mesh["tensor"])
    activations = _attentions(config) * attention + _layers(config) * feed_forward
    if config.train.remat:
        activations = _layers(config) * size * model.d_model + 2 * (2 * attention + feed_forward)
    loss = 4 * vocab_size * (2 * min(loss_chunk(step.device), tokens) + 2 * model.d_model)
    gradients = _bytes_on_a_device(step.abstract_state.parameters) * min(microbatches, 2)
    return state_bytes(step) + tokens * activations + loss + gradients


def _layers(config: Config) -> int:
    return config.model.num_encoder_layers + config.model.num_decoder_layers


def _attentions(config: Config) -> int:
    return _layers(config) + config.model.num_decoder_layers * (config.model.num_encoder_layers > 0)


def _bytes_on_a_device(tree: object) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))
