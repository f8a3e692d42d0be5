"""Picks the weights that `--checkpoint` names."""

import jax
import numpy as np

from transformer.config.schema import Config
from transformer.console import log
from transformer.data.vocabulary import Vocabulary
from transformer.errors import UserError
from transformer.runs.checkpoints import Arrays, Checkpoints, DamagedCheckpoint, Progress, best_of
from transformer.runs.parents import parent_of


def load_weights(checkpoints: Checkpoints, which: str, average_last: int, abstract: Arrays) -> Arrays:
    """Passes over a checkpoint that is damaged, or that a running trainer has just removed."""
    saved, item = checkpoints.saved(), "ema" if which == "ema" else "parameters"
    while True:
        steps = _choose(saved, which, average_last, checkpoints)
        total: Arrays = {}
        try:
            for step in steps:
                weights = checkpoints.restore(step, {item: abstract})[item]
                if len(steps) == 1:
                    return weights
                total = _add(total, weights) if total else weights
            return _divide(total, np.float32(len(steps)))
        except DamagedCheckpoint as damage:
            if which.isdecimal():
                raise UserError(f"{damage} Choose another with --checkpoint.") from None
            log.warning(f"{damage} It is passed over.")
            saved = [progress for progress in saved if progress.step != step]


def parent_weights(config: Config, vocabulary: Vocabulary, abstract: Arrays) -> Arrays:
    """Refuses, naming what differs, if the config describes another model."""
    parent, which = parent_of(config.train.init_from)
    decode = parent.read_config().decode
    return load_weights(
        Checkpoints(parent, config, vocabulary), which or decode.checkpoint, decode.average_last, abstract
    )


_add = jax.jit(lambda total, weights: jax.tree.map(jax.lax.add, total, weights))
_divide = jax.jit(lambda total, count: jax.tree.map(lambda array: array / count, total))


def _choose(saved: list[Progress], which: str, average_last: int, checkpoints: Checkpoints) -> list[int]:
    steps = [progress.step for progress in saved]
    if not steps:
        raise UserError(f"{checkpoints.workdir} has no checkpoint that opens. Train until the first one is saved.")
    if which.isdecimal():
        if int(which) not in steps:
            raise UserError(f"{checkpoints.workdir} has no checkpoint {which}. It has: {', '.join(map(str, steps))}.")
        return [int(which)]
    if which == "average":
        chosen = [progress.step for progress in saved if progress.is_scheduled][-average_last:] or steps[-1:]
        if len(chosen) < average_last:
            log.warning(
                f"decode.average_last is {average_last}, but the number of checkpoints to average is {len(chosen)}."
            )
        return chosen
    best = best_of(saved) if which == "best" else None
    return [best.step if best else steps[-1]]
