"""Ranks meshes, microbatches and remat by rough formulas, so that only the most promising need be compiled."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformer.config.schema import Config, MeshConfig
from transformer.sharding.mesh import Shape, abstract_mesh, working_shapes
from transformer.sharding.rules import shards
from transformer.training import estimates
from transformer.training.step import TrainStep

_GPUS_IN_A_HOST = 8
_MOST_TRIED = 64  # Microbatches. Beyond it, only powers of two are.
_RECOMPUTED = {False: 0, "dots": 1 / 30, True: 1 / 3}  # Of a step's arithmetic.


class Candidate(NamedTuple):
    seconds: float
    needed_bytes: float
    config: Config


def candidates(step: TrainStep, devices: int, flops: int, peak: float, link: float) -> list[Candidate]:
    """Quickest first. None changes the batch, so all train the same run."""
    found = [
        one
        for shape in working_shapes(step.config, devices)
        if step.device.platform != "gpu" or shape["tensor"] <= _GPUS_IN_A_HOST
        for one in _on_mesh(step, shape, flops / (peak * devices), link)
    ]
    return sorted(found, key=lambda one: (one.seconds, one.config.train.microbatches, one.needed_bytes))


def arithmetic(config: Config, rows: int) -> float:
    """How many times the model's FLOPs a step does, with `rows` real and empty ones."""
    return rows / config.rows * (1 + _RECOMPUTED[config.train.remat])


def _on_mesh(step: TrainStep, shape: Shape, least_seconds: float, link: float) -> Iterator[Candidate]:
    mesh, state = abstract_mesh(shape), step.state.abstract
    across, among = shards("batch", mesh), shards("embed", mesh) * shape["tensor"]
    whole, trained = (estimates.total_bytes(tree) / among for tree in (state, state.trained))
    each = math.ceil(step.config.rows / across)
    even = (count for count in range(1, min(each, _MOST_TRIED) + 1) if each % count == 0)
    for microbatches in sorted({*even, *(2**power for power in range(each.bit_length())), each}):
        for remat in _RECOMPUTED:
            settings: Any = {"microbatches": microbatches, "remat": remat}
            train, rows = dataclasses.replace(step.config.train, **settings), math.ceil(each / microbatches)
            config = dataclasses.replace(step.config, train=train, mesh=MeshConfig(**shape))
            needed = whole + trained * min(microbatches, 2) + estimates.working_bytes(step, config, mesh, rows)
            sent = microbatches * _sent_bytes(step, config, shape, rows)
            yield Candidate(
                least_seconds * arithmetic(config, rows * microbatches * across) + sent / link, needed, config
            )


def _sent_bytes(step: TrainStep, config: Config, shape: Shape, rows: int) -> float:
    """By one device, for one microbatch."""
    model, size = config.model, estimates.value_bytes(step)
    data, tensor, sequence, expert = (shape.get(axis, 1) for axis in ("data", "tensor", "sequence", "expert"))
    parameters = step.state.abstract.trained | step.state.abstract.frozen
    of_experts = sum(array.size for name, array in parameters.items() if ".experts." in name)
    weights = size * (sum(array.size for array in parameters.values()) - of_experts * (1 - 1 / expert)) / tensor
    sharing = shape["fsdp"] * sequence * expert
    of_weights = weights * (3 * (1 - 1 / sharing) + 2 * (1 - 1 / data) / sharing)

    source, target = config.row_lengths
    layers = model.num_encoder_layers * source + model.num_decoder_layers * target * (1 + model.has_encoder / 2)
    activations = (3 if config.train.remat else 2) * size * rows * layers / sequence * model.d_model
    return of_weights + activations * (4 * (1 - 1 / tensor) + 4 * (1 - 1 / sequence) / tensor + 2 * (expert - 1))
