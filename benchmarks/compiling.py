"""Compiles a search for devices that are not here."""

import dataclasses

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from transformer.config.schema import Config
from transformer.decoding.search import SearchOptions
from transformer.inference import engine
from transformer.inference.ensemble import Ensemble
from transformer.inference.requests import Request, lay_out
from transformer.model.state import ModelDef
from transformer.sharding.rules import partition
from transformer.training.memory import bytes_needed


def decoding_bytes(config: Config, mesh: Mesh, rows: int, given: int, slots: int) -> int:
    """On each device, in bfloat16, for sources or prompts of `given` tokens. The matrices have train.frozen_dtype."""
    model_def = ModelDef.of(config, config.data.vocab_size, dtype="bfloat16", lora_rank=0)
    weights = {
        name: array.update(dtype=jax.numpy.dtype(config.train.frozen_dtype)) if array.ndim > 1 else array
        for name, array in model_def.abstract_parameters(mesh).items()
    }
    ensemble = Ensemble((weights,), (model_def.graph,), config.data.max_length, mesh, "bfloat16")
    request, width = Request([2] * given, 1, [], slots - given, 1), given * config.model.has_encoder
    inputs = lay_out({0: request if width else request.as_a_prompt()}, rows, slots, config.decode)
    by_row = NamedSharding(mesh, partition(["batch"], mesh))
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=by_row), inputs)
    options = SearchOptions.of(dataclasses.replace(config.decode, batch_size=rows), (1,), (0,))
    start = engine.start.lower(ensemble, shapes, None, np.uint32(0), options=options, use_cache=True).compile()
    state, waiting = (
        engine.resized_on_devices.lower(ensemble, start.out_info, shapes.numbers, width=width, slots=size)
        .compile()
        .out_info
        for size in (slots, given - width)
    )
    return max(bytes_needed(start), bytes_needed(engine.advance.lower(ensemble, state, waiting, True).compile()))
