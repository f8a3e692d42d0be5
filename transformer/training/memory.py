"""Refuses a step that cannot fit, before the system kills the process for trying."""

import jax

from transformer.config.schema import Config
from transformer.errors import UserError
from transformer.sharding.devices import memory_bytes
from transformer.training.step import TrainStep


def compile_if_it_fits(step: TrainStep) -> jax.stages.Compiled:
    try:
        compiled = step.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        raise (out_of_memory(step.config) if is_out_of_memory(error) else error) from None
    needed, available = bytes_needed(compiled), memory_bytes(jax.local_devices()[0])
    if needed > available:
        raise UserError(
            f"A training step needs {needed / 1e9:.1f} GB on each device, which has {available / 1e9:.1f} GB. "
            + advice(step.config)
        )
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
    return UserError(f"The device ran out of memory. {advice(config)}")


def advice(config: Config) -> str:
    same_result = "raise train.microbatches" + ("" if config.train.remat else ", set train.remat=true")
    additive = " Additive attention holds rows × row_length² × d_model values a layer."
    return (
        f"For the same result in less memory, {same_result}, or with several devices raise mesh.fsdp. "
        "Or lower train.batch_tokens, data.row_length and data.max_length, or the model's size."
        + additive
        * (config.model.attention == "additive")
    )
