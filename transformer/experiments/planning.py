"""What a config costs, with no data and no hardware. The real TPU compiler can target devices that are not there."""

import collections
import importlib.util
import math
import os
import re
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType

from transformer.config.schema import Config
from transformer.errors import UserError
from transformer.runs.run_config import given_tokenizer
from transformer.sharding.devices import memory_bytes
from transformer.sharding.mesh import make_mesh, mesh_shape
from transformer.sharding.rules import MESH_AXES
from transformer.training import estimates, flops, memory
from transformer.training.step import TrainStep

_COLLECTIVE = re.compile(r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")
# A JAX device's memory: the chip's, less what the runtime keeps.
MEMORY_BYTES = {
    "v4": int(30.75 * 2**30),
    "v5e": int(15.75 * 2**30),
    "v5p": int(95.73 * 2**30),
    "v6e": int(31.24 * 2**30),
}


def plan(config: Config, topology: str | None = None) -> dict[str, Any]:
    """With a topology, or `local` for this machine, memory is the compiler's figure. Without one it is an estimate."""
    tokenizer = given_tokenizer(config)
    vocab_size = tokenizer.size if tokenizer else config.data.vocab_size
    devices, available = tpu_devices(topology) if topology not in (None, "local") else (jax.devices(), None)
    available = available or memory_bytes(devices[0])
    mesh = make_mesh(config.mesh, config.model, devices) if topology else _imagined_mesh(config, len(devices))
    step = TrainStep(config, vocab_size, mesh, devices[0])

    state, estimate = step.state.abstract, estimates.step_bytes(step)
    compiled, of_step, compiler_agrees = memory.try_to_fit(step, available) if topology else (None, estimate, True)
    needed = of_step + estimates.process_bytes(step)
    fits = compiler_agrees and needed <= available
    return {
        "parameters": sum(array.size for array in state.parameters.values()),
        "trained_parameters": sum(array.size for array in state.trained.values()),
        "flops_per_step": flops.step_flops(step),
        "bytes_per_device": needed,
        "step_bytes_per_device": of_step,
        "state_bytes_per_device": estimates.state_bytes(step),
        "optimizer_bytes_per_device": estimates.bytes_on_a_device(state.optimizer),
        "memory_per_device": available,
        "fits": fits,
        "compiled": compiled is not None,
        "device": devices[0].device_kind,
        "mesh": dict(mesh.shape),
        "attention_kernel": step.fused_kernel and step.fused_kernel.__name__,
        "rows": config.rows,
        "empty_rows": step.batches.empty_rows,
        "collectives": compiled and dict(collections.Counter(_COLLECTIVE.findall(compiled.as_text() or ""))),
        "advice": _advice(config, step, fits),
    }


def _imagined_mesh(config: Config, local_devices: int) -> Any:
    """This machine's devices if the config's mesh goes into them, and otherwise as many as that mesh asks for."""
    asked = abs(math.prod((config.mesh.data, config.mesh.fsdp, config.mesh.tensor)))
    takes_the_rest = -1 in (config.mesh.data, config.mesh.fsdp, config.mesh.tensor)
    devices = local_devices if takes_the_rest and local_devices % asked == 0 else asked
    return AbstractMesh(mesh_shape(config.mesh, config.model, devices), MESH_AXES, (AxisType.Auto,) * len(MESH_AXES))


def _advice(config: Config, step: TrainStep, fits: bool) -> list[str]:
    advice = [] if fits else [memory.advice(config)]
    empty_rows = step.batches.empty_rows
    rows = config.rows + empty_rows
    if empty_rows > rows / 10:
        advice.append(
            f"{empty_rows / rows:.0%} of the rows are empty. train.batch_tokens={rows * config.data.row_length} "
            "would fill them in the same time; a shorter data.row_length and data.max_length keep the batch's size."
        )
    return advice


def tpu_devices(topology: str) -> tuple[list[Any], int]:
    """The devices of a slice such as v5e:4x4, and the memory of each."""
    named = re.fullmatch(r"(\w+):\d+x\d+(x\d+)?", topology.lower())
    if not named or named[1] not in MEMORY_BYTES:
        generations = ", ".join(MEMORY_BYTES)
        raise UserError(
            f"--topology is {topology!r}. Give `local`, or one of {generations} and a shape, as in v5e:4x4."
        )
    if not importlib.util.find_spec("libtpu"):
        raise UserError("--topology needs the TPU compiler. In the checkout, run: pip install '.[tpu]'")
    from jax.experimental import topologies

    # This is no TPU VM, so there is no metadata server to ask.
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    os.environ.setdefault("ENABLE_RUNTIME_UPTIME_TELEMETRY", "0")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    try:
        return topologies.get_topology_desc(named[0], "tpu").devices, MEMORY_BYTES[named[1]]
    except RuntimeError as error:
        raise UserError(f"The TPU compiler does not know {topology}: {str(error).splitlines()[0]}") from None
