"""Picks the weights that `--checkpoint` names."""

import jax
import numpy as np
from jax.sharding import Mesh

from transformer.config.schema import Config
from transformer.console import log
from transformer.errors import UserError
from transformer.model.lora import without_lora
from transformer.model.state import Arrays, ModelDef
from transformer.runs.checkpoints import Checkpoints, Progress, UnreadableCheckpoint, best_of
from transformer.runs.new_rows import with_new_rows
from transformer.runs.workdir import workdir_and_checkpoint
from transformer.tokenizers.protocol import Tokenizer


def load_weights(checkpoints: Checkpoints, which: str, average_last: int, model_def: ModelDef, mesh: Mesh) -> Arrays:
    """The parameters, with any LoRA merged, and the buffers of the newest checkpoint among those chosen.

    It passes over a checkpoint that is damaged, or that a running trainer has just pruned.
    """
    item = "ema" if which == "ema" else "parameters"
    parameters, buffers = model_def.abstract_parameters(mesh), model_def.abstract_buffers(mesh)
    unreadable: set[int] = set()
    while True:
        saved = [progress for progress in checkpoints.saved() if progress.step not in unreadable]
        steps = chosen_steps(saved, which, average_last, checkpoints)
        total: Arrays = {}
        try:
            for step in steps:
                weights = without_lora(checkpoints.restore(step, {item: parameters})[item], model_def.config.lora_scale)
                total = _add(in_float32(total), in_float32(weights)) if total else weights
            mean = total if len(steps) == 1 else _divide(total, np.float32(len(steps)))
            if buffers and checkpoints.has(step, "buffers"):
                return mean | checkpoints.restore(step, {"buffers": buffers})["buffers"]
            return mean
        except UnreadableCheckpoint as cause:
            if which.isdecimal():
                raise UserError(f"{cause} Choose another with --checkpoint.") from None
            log.warning(f"{cause} It is passed over.")
            unreadable.add(step)


def parent_weights(config: Config, tokenizer: Tokenizer, mesh: Mesh) -> Arrays:
    """Refuses, naming what differs, if the config describes another model."""
    parent, which = workdir_and_checkpoint(config.train.init_from)
    saved, theirs = parent.read_config(), parent.read_tokenizer()
    lora = {key: getattr(saved.model, key) for key in ("lora_rank", "lora_alpha", "lora_maps")}
    model_def = ModelDef.of(config, theirs.size, **lora)
    checkpoints = Checkpoints(parent, config, theirs)
    weights = load_weights(checkpoints, which or saved.decode.checkpoint, saved.decode.average_last, model_def, mesh)
    return with_new_rows(weights, theirs, tokenizer, config.seed)


def in_float32(weights: Arrays) -> Arrays:
    """Published weights may be in 16 bits. It changes the dictionary, so that none is held in both types for long."""
    for name, array in weights.items():
        if array.dtype.name in ("bfloat16", "float16"):
            weights[name] = array.astype(np.float32)
    return weights


_add = jax.jit(lambda total, weights: jax.tree.map(jax.lax.add, total, weights))
_divide = jax.jit(lambda total, count: jax.tree.map(lambda array: array / count, total))


def chosen_steps(saved: list[Progress], which: str, average_last: int, checkpoints: Checkpoints) -> list[int]:
    steps = [progress.step for progress in saved]
    if not steps:
        raise UserError(f"{checkpoints.workdir} has no checkpoint that opens. Train until the first one is saved.")
    if which.isdecimal():
        if int(which) not in steps:
            reason = ": it was pruned, or never saved" if int(which) < steps[-1] else ""
            raise UserError(
                f"{checkpoints.workdir} has no checkpoint {which}{reason}. It has: {', '.join(map(str, steps))}."
            )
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
