"""Compiles training steps, and base's beam search, with the real TPU compiler. No TPU is needed.

python benchmarks/tpu_compile.py
"""

import os

from compiling import decoding_bytes

os.environ["JAX_PLATFORMS"] = "cpu"

from published_shapes import SHAPES

import transformer
from transformer.config.resolving import resolve
from transformer.experiments.chips import find_target
from transformer.experiments.planning import plan
from transformer.sharding.mesh import data_parallel_mesh

CASES = [
    ("base", "v5e:4x4", {}),
    ("big", "v5e:16x16", {"mesh.fsdp": 16, "mesh.tensor": 2}),
    ("big", "v6e:4x4", {"mesh.fsdp": 16}),
    *((name, "v5e:4x4", overrides) for name, overrides in SHAPES.items()),
]


def compile_beam_search() -> int:
    """On one host's four chips, as each process of a pod decodes."""
    config, mesh = resolve(transformer.load_config("base")), data_parallel_mesh(find_target("v5e:2x2").devices)
    return decoding_bytes(config, mesh, config.decode.batch_size, given=64, slots=128)


print(f"Beam search of base on a v5e host: {compile_beam_search() / 1e9:.2f} GB a device", flush=True)
for name, topology, overrides in CASES:
    result = plan(resolve(transformer.load_config("base" if name in SHAPES else name, overrides)), topology)
    mesh = "×".join(map(str, result["mesh"].values()))
    collectives = ", ".join(f"{count} {kind}" for kind, count in result["collectives"].items())
    memory = f"{result['bytes_per_device'] / 1e9:.2f} of {result['memory_per_device'] / 1e9:.1f} GB"
    print(f"| `{name}` | {topology} | {mesh} | {memory} | {result['empty_rows']} | {collectives} |", flush=True)
