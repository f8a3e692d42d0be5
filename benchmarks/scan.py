"""How long `pretrain`'s step takes to trace and compile, and to run, at several depths with and without `model.scan`.

python benchmarks/scan.py [LAYERS ...]
"""

import gc
import statistics
import sys
import time

import jax
import numpy as np

import transformer
from transformer.config.resolving import resolve
from transformer.sharding.mesh import make_mesh
from transformer.sharding.runtime import reuse_freed_memory
from transformer.training.step import TrainStep


def compiled(layers: int, scan: bool) -> tuple[TrainStep, jax.stages.Compiled, float]:
    jax.clear_caches()
    gc.collect()
    overrides = {"model.num_decoder_layers": layers, "model.scan": scan, "train.batch_tokens": 1024}
    config, start = resolve(transformer.load_config("pretrain", overrides)), time.monotonic()
    step = TrainStep(config, config.data.vocab_size, make_mesh(config))
    return step, step.lower().compile(), time.monotonic() - start


def seconds_a_step(step: TrainStep, update: jax.stages.Compiled) -> float:
    state, seconds = step.state.initial(), []
    batches = jax.tree.map(lambda x: jax.device_put(np.ones(x.shape, x.dtype), x.sharding), step.batches.abstract)
    for number in range(1, 5):
        start = time.monotonic()
        state, _ = jax.block_until_ready(update(state, batches, np.int32(number)))
        seconds.append(time.monotonic() - start)
    return statistics.median(seconds[1:])


reuse_freed_memory()
compiled(1, scan=True)  # The first pays for imports.
print("| Layers | Compiling without scan | With scan | A step with scan, to one without |")
for layers in map(int, sys.argv[1:] or (2, 8, 32)):
    scanned, plain = compiled(layers, scan=True), compiled(layers, scan=False)
    ratio = seconds_a_step(*scanned[:2]) / seconds_a_step(*plain[:2])
    print(f"| {layers} | {plain[2]:.1f} s | {scanned[2]:.1f} s | {ratio:.2f} |", flush=True)
    del scanned, plain
