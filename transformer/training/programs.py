"""The compiled step, which consecutive trials of one shape share."""

import contextlib
import dataclasses
import gc
from collections.abc import Iterator
from typing import NamedTuple

import jax

from transformer.config.schema import Config
from transformer.console import log
from transformer.inference.programs import forget_all
from transformer.sharding.mesh import make_mesh
from transformer.training import flops, memory
from transformer.training.hyperparameters import without_hyperparameters
from transformer.training.step import TrainStep


class Program(NamedTuple):
    update: jax.stages.Compiled
    flops: int  # Of a step.


@dataclasses.dataclass
class _Shared:
    shape: object = None  # What the last program was compiled for.
    program: Program | None = None
    counts: dict[str, int] = dataclasses.field(default_factory=dict)  # The FLOPs of each shape's step.


_shared: list[_Shared] = []


@contextlib.contextmanager
def sharing() -> Iterator[None]:
    _shared.append(_Shared())
    try:
        yield
    finally:
        _shared.pop()


def program_of(step: TrainStep) -> Program:
    """A researcher's code may read any number of the config, so a step with such code is always traced anew."""
    last, config = _shared[-1] if _shared else _Shared(), step.config
    shape = without_hyperparameters(config), step.model_def.vocab_size, step.mesh, step.fields
    if last.program and last.shape == shape and not (config.training_plugins or step.teachers):
        return last.program
    if last.program:  # The new program needs the memory.
        last.program = None
        forget_all()
        gc.collect()
    log.info("Compiling.")
    last.program, last.shape = Program(memory.compile_if_it_fits(step), flops.step_flops(step)), shape
    step.traced = None
    return last.program


def flops_of_a_step(config: Config, vocab_size: int) -> int:
    """For a run whose number of steps is not yet known."""
    counts = _shared[-1].counts if _shared else {}
    if (shape := repr([without_hyperparameters(config) | {"train.flops": None}, vocab_size])) not in counts:
        counts[shape] = flops.step_flops(TrainStep(config, vocab_size, make_mesh(config)))
    return counts[shape]
