"""How near a training step comes to the rate at which the same devices multiply large matrices."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from transformer.config.resolving import resolve
from transformer.data.batch import Examples
from transformer.data.loader import Loader, Variant
from transformer.kernels.matmul import products_in
from transformer.runs.configs import load_config
from transformer.sharding.mesh import make_mesh
from transformer.sharding.rules import partition
from transformer.training.flops import step_flops
from transformer.training.step import TrainStep

_ON_A_CPU = {"model.num_encoder_layers": 1, "model.num_decoder_layers": 1, "data.vocab_size": 2000}
_ROUNDS = 3


def measure_speed(dtype: str) -> dict[str, Any]:
    """With full rows of random tokens, split by rows alone. The rates are of all devices together."""
    is_cpu, devices = jax.default_backend() == "cpu", jax.device_count()
    batch_tokens = max(1024, 128 * devices) if is_cpu else 8192 * devices
    settings = {"model.dtype": dtype, "data.max_length": 128, "train.batch_tokens": batch_tokens}
    config = resolve(load_config("base", settings | (_ON_A_CPU if is_cpu else {})))
    step = TrainStep(config, config.data.vocab_size, make_mesh(config))

    tokens = np.random.default_rng(0).integers(config.data.vocab_size, size=2 * batch_tokens)
    examples = Examples(tokens, np.full((batch_tokens // 32, 2), 32), start=1)
    batch = step.batches.load(Loader.of([Variant(examples, [(batch_tokens // 32, 1.0)])], config), 1)
    update, repeats = step.lower().compile(), 1 if is_cpu else 10
    seconds = _seconds_a_call(lambda state: update(state, batch, np.int32(1))[0], step.state.initial(), repeats)

    size = 2048 if is_cpu else 8192
    matrix_rate = _matrix_rate(step.mesh, dtype, size, max(size // devices, 128) if is_cpu else size, repeats)
    step_rate = step_flops(step) / seconds
    return {
        "model": "base with one layer a side and a vocabulary of 2,000" if is_cpu else "base",
        "tokens_per_second": batch_tokens / seconds,
        "matrix_flops_per_second": matrix_rate,
        "share_of_matrix_rate": step_rate / matrix_rate,
    }


def _matrix_rate(mesh: Mesh, dtype: str, size: int, rows_a_device: int, repeats: int) -> float:
    def inputs() -> tuple[jax.Array, jax.Array]:
        rows, matrix = (
            jax.random.normal(jax.random.key(n), (n, size), dtype) for n in (rows_a_device * mesh.size, size)
        )
        return rows, matrix * size**-0.5

    shardings = tuple(NamedSharding(mesh, partition(axes, mesh)) for axes in (["batch"], []))
    rows, matrix = jax.jit(inputs, out_shardings=shardings)()
    multiply = jax.jit(jnp.matmul)
    with products_in(dtype):
        return 2 * rows.size * size / _seconds_a_call(lambda x: multiply(x, matrix), rows, repeats)


def _seconds_a_call(function: Callable[[Any], Any], value: Any, repeats: int) -> float:
    """The best of a few rounds, after one that warms up. Each call takes the last one's result."""
    seconds = []
    for _ in range(1 + _ROUNDS):
        start = time.perf_counter()
        for _ in range(repeats):
            value = function(value)
        jax.block_until_ready(value)
        seconds.append((time.perf_counter() - start) / repeats)
    return min(seconds[1:])
