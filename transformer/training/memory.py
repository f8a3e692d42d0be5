"""Refuses a step that cannot fit, before the system kills the process for trying."""

import os
import re
from typing import NamedTuple

import jax

from transformer.config.schema import Config
from transformer.errors import UserError
from transformer.sharding.devices import memory_bytes
from transformer.sharding.runtime import return_freed_memory, reuse_large_blocks
from transformer.training import estimates
from transformer.training.step import TrainStep

# Past this many times the memory, the estimate is answer enough, and XLA may abort on arrays so large.
_HOPELESS = 4
_ROOM_TO_REUSE = 5  # A CPU keeps a step's memory for the next only if it has this many times as much.


class Fit(NamedTuple):
    """`compiled` is None if the step is too large even to compile."""

    compiled: jax.stages.Compiled | None
    needed_bytes: int
    fits: bool


def try_to_fit(step: TrainStep, available: int) -> Fit:
    estimate = estimates.step_bytes(step)
    if estimate > _HOPELESS * available:
        return Fit(None, estimate, False)
    try:
        compiled = step.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        stated = re.search(r"(?:Used |temporaries \()([\d.]+)G", str(error))
        return Fit(None, int(float(stated[1]) * 2**30) if stated else estimate, False)
    needed = bytes_needed(compiled)
    return Fit(compiled, needed, needed <= available)


def compile_if_it_fits(step: TrainStep) -> jax.stages.Compiled:
    available = memory_bytes(jax.local_devices()[0])
    compiled, needed, fits = try_to_fit(step, available)
    if compiled is None or not fits:
        raise UserError(
            f"A training step needs about {needed / 1e9:,.1f} GB on each device, which has {available / 1e9:.1f} GB. "
            + _advice_here(step.config)
        )
    reuse_large_blocks(has_room=_ROOM_TO_REUSE * needed <= available)
    return_freed_memory()
    return compiled


def bytes_needed(compiled: jax.stages.Compiled) -> int:
    sizes = compiled.memory_analysis()
    assert sizes is not None
    return (
        sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes + sizes.temp_size_in_bytes
    )


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


def out_of_memory(config: Config) -> UserError:
    return UserError(f"The device ran out of memory. {_advice_here(config)}")


def advice(config: Config) -> str:
    """More microbatches help only while a device has several rows."""
    ways = ["raise train.microbatches"] * (config.rows > config.train.microbatches * jax.device_count())
    ways += ["set train.remat=true"] * (config.train.remat is not True)
    sentences = [
        f"For the same result in less memory, {', or '.join([*ways, 'with several devices raise mesh.fsdp'])}.",
        "`plan` finds such settings.",
        "Or lower train.batch_tokens, data.row_length and data.max_length, or the model's size.",
    ]
    if config.model.attention == "additive":
        sentences.append("Additive attention holds rows × row_length² × d_model values a layer.")
    return " ".join(sentences)


def _advice_here(config: Config) -> str:
    """For the devices that this process has."""
    if jax.default_backend() != "gpu":
        return advice(config)
    # JAX does not start with both of these set, so the one in use is named. The second is its older name.
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        if fraction := os.environ.get(name):
            return f"{advice(config)} {name} limits JAX to {fraction} of the GPU's memory."
    return f"{advice(config)} JAX reserves 75% of a GPU's memory, and more with XLA_CLIENT_MEM_FRACTION=0.95."
