"""Counts a step's arithmetic in the program that JAX traces, so that a researcher's layers count too."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax.extend import core

from transformer.model.sown import ignoring_sown
from transformer.sharding.devices import peak_flops
from transformer.training.objectives.log_probabilities import log_probabilities
from transformer.training.step import NOT_THE_MODEL, TrainStep


def step_flops(step: TrainStep) -> int:
    """Of the matrix products and convolutions in the forward and backward passes, padding and teachers included.

    Rematerialisation, the optimizer and the rows that only fill the devices are not counted. With a reward, the count
    is of one microbatch, and sampling counts as one more forward pass.
    """
    return _of_gradients(step) + (_of_a_forward_pass(step) if step.config.train.reward else 0)


def _of_a_forward_pass(step: TrainStep) -> int:
    def forward(arrays: Any, batch: Any) -> Any:
        return ignoring_sown(lambda model: log_probabilities(model, batch), step.model_def.merge(arrays))

    state = step.state.abstract
    arrays = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state.parameters | state.buffers)
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), step.batches.abstract[0])
    return _count(jax.make_jaxpr(forward)(arrays, batch).jaxpr)


def _of_gradients(step: TrainStep) -> int:
    config = step.config
    is_plain = not (config.train.remat or config.train.diagnostics or step.fused_kernel or step.batches.empty_rows)
    if step.traced and is_plain and step.mesh.size == 1:  # Tracing again would take seconds.
        return _count(step.traced.jaxpr.jaxpr)
    train = dataclasses.replace(config.train, remat=False, fused_attention=False, fused_loss=False)
    plain = TrainStep(
        dataclasses.replace(config, train=train), step.model_def.vocab_size, step.mesh, step.device, step.fields
    )
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (plain.state.abstract, plain.batches.abstract)
    )
    plain.require_right_shapes()
    jaxpr = jax.make_jaxpr(plain.gradients)(*shapes, np.int32(1)).jaxpr
    return _count(jaxpr) * config.rows // (config.rows + step.batches.empty_rows)


def peak_speed(step: TrainStep, flops: int) -> float | None:
    """The decoder's tokens a second at 100% model FLOPs utilisation, on a known accelerator in bfloat16."""
    config, peak = step.config, peak_flops(step.device)
    if peak is None or step.model_def.config.dtype != "bfloat16":
        return None
    return peak * step.mesh.size * config.rows * config.row_lengths[1] / flops


def _count(jaxpr: Any) -> int:
    """What nothing uses is left out, as the compiler leaves it out. Of a branch, the dearer side counts."""
    total, needed = 0, set(map(id, jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if needed.isdisjoint(map(id, equation.outvars)):
            continue
        needed.update(map(id, equation.invars))
        if NOT_THE_MODEL in str(equation.source_info.name_stack):
            continue
        name, settings = equation.primitive.name, equation.params
        shapes = [getattr(one.aval, "shape", ()) for one in (*equation.invars[:2], equation.outvars[0])]
        if name == "dot_general":
            total += (
                2 * math.prod(shapes[-1]) * math.prod(shapes[0][axis] for axis in settings["dimension_numbers"][0][0])
            )
        elif name == "ragged_dot_general":  # Each row meets one group's matrix.
            total += 2 * math.prod(shapes[0]) * math.prod(shapes[1 if len(shapes[1]) == 2 else -1][1:])
        elif name == "conv_general_dilated":
            total += (
                2 * math.prod(shapes[-1]) * math.prod(shapes[1]) // shapes[1][settings["dimension_numbers"].rhs_spec[0]]
            )
        elif inner := [_count(one) for one in core.jaxprs_in_params(settings)]:
            total += max(inner) if name == "cond" else sum(inner) * (settings["length"] if name == "scan" else 1)
    return total
