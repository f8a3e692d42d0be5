"""The compiled step, which consecutive trials of one shape share."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from transformer.console import log
from transformer.training import flops, memory
from transformer.training.hyperparameters import without_hyperparameters
from transformer.training.step import TrainStep


class Program(NamedTuple):
    update: jax.stages.Compiled
    flops: int  # Of a step.


_shared: list[dict[str, Any]] = []  # Within `sharing`, the last program and what it was compiled for.


@contextlib.contextmanager
def sharing() -> Iterator[None]:
    _shared.append({})
    try:
        yield
    finally:
        _shared.pop()


def program_of(step: TrainStep) -> Program:
    """A researcher's code may read any number of the config, so a step with such code is always traced anew."""
    last, config = _shared[-1] if _shared else {}, step.config
    shape = without_hyperparameters(config), step.model_def.vocab_size, step.mesh, step.fields
    if last.get("shape") == shape and not (config.training_plugins or step.teachers):
        return last["program"]
    if last:  # The new program needs the memory.
        last.clear()
        jax.clear_caches()
        gc.collect()
    log.info("Compiling.")
    last |= {"program": Program(memory.compile_if_it_fits(step), flops.step_flops(step)), "shape": shape}
    step.traced = None
    return last["program"]
