"""Compiles training steps, and base's beam search, with the real TPU compiler. No TPU is needed.

python benchmarks/tpu_compile.py
"""

import os

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
from jax.sharding import NamedSharding
from published_shapes import SHAPES

import transformer
from transformer.config.resolving import resolve
from transformer.decoding.search import SearchOptions
from transformer.experiments.chips import find_target
from transformer.experiments.planning import plan
from transformer.inference import engine
from transformer.inference.ensemble import Ensemble
from transformer.inference.requests import Request, lay_out
from transformer.model.state import ModelDef
from transformer.sharding.mesh import data_parallel_mesh
from transformer.sharding.rules import partition
from transformer.training.memory import bytes_needed

CASES = [
    ("base", "v5e:4x4", {}),
    ("big", "v5e:16x16", {"mesh.fsdp": 16, "mesh.tensor": 2}),
    ("big", "v6e:4x4", {"mesh.fsdp": 16}),
    *((name, "v5e:4x4", overrides) for name, overrides in SHAPES.items()),
]


def compile_beam_search() -> int:
    """On one host's four chips, as each process of a pod decodes."""
    config, mesh = resolve(transformer.load_config("base")), data_parallel_mesh(find_target("v5e:2x2").devices)
    model_def, rows = ModelDef.of(config, config.data.vocab_size), NamedSharding(mesh, partition(["batch"], mesh))
    ensemble = Ensemble(
        (model_def.abstract_parameters(mesh),), (model_def.graph,), config.data.max_length, mesh
    ).in_dtype("auto")
    inputs = lay_out({0: Request([2] * 64, 1, [], 114, 1)}, config.decode.batch_size, 128, config.decode)
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=rows), inputs)
    started = engine.start.lower(ensemble, shapes, 0, SearchOptions.of(config.decode, 1, (0,)), True).compile().out_info
    state = engine.resized.lower(ensemble, started, shapes.numbers, 64, 128).compile().out_info
    waiting = engine.resized.lower(ensemble, started, shapes.numbers, 64, 0).compile().out_info
    return bytes_needed(engine.advance.lower(ensemble, state, waiting, True).compile())


print(f"Beam search of base on a v5e host: {compile_beam_search() / 1e9:.2f} GB a device", flush=True)
for name, topology, overrides in CASES:
    result = plan(resolve(transformer.load_config("base" if name in SHAPES else name, overrides)), topology)
    mesh = "×".join(map(str, result["mesh"].values()))
    collectives = ", ".join(f"{count} {kind}" for kind, count in result["collectives"].items())
    memory = f"{result['bytes_per_device'] / 1e9:.2f} of {result['memory_per_device'] / 1e9:.1f} GB"
    print(f"| `{name}` | {topology} | {mesh} | {memory} | {result['empty_rows']} | {collectives} |", flush=True)
