"""What a resumed run may change."""

import shlex
from collections.abc import Sequence
from typing import Any

from transformer.config import fields
from transformer.config.schema import Config
from transformer.errors import UserError
from transformer.runs import migrations
from transformer.runs.checkpoints import Checkpoints
from transformer.runs.new_rows import is_or_extends
from transformer.runs.workdir import Workdir
from transformer.tokenizers.protocol import Tokenizer

_RUNTIME, _RESUMABLE = (fields.dotted_keys(Config, trait) for trait in (fields.Trait.RUNTIME, fields.Trait.RESUMABLE))


def meaning(config: Config) -> dict[str, Any]:
    """The values that a run's results may depend on."""
    return {key: value for key, value in config.flat().items() if key not in _RUNTIME}


def require_same_run(saved: Config, config: Config, workdir: Workdir) -> None:
    if saved.has_only_weights:
        raise UserError(
            f"{workdir} is an imported or saved model, with no run to resume. "
            f"To train it, {_from_its_weights(workdir)}."
        )
    _require_a_rate(saved, config, workdir)
    old, new = saved.flat(), config.flat()
    free = list(_RESUMABLE)
    if config.optimizer.schedule in ("inverse_sqrt", "constant"):
        free.append("optimizer.decay_steps")
    if changed := [key for key in old if old[key] != new[key] and key not in free]:
        differences = ", ".join(f"{key} from {old[key]!r} to {new[key]!r}" for key in changed)
        flags = " ".join(_flag(key, old[key]) for key in changed)
        raise UserError(
            f"Resuming {workdir} would change {differences}. Keep it as it was with {flags}, "
            f"or with --config={shlex.quote(str(workdir))}, or name a new workdir."
        )


def require_same_vocabulary(tokenizer: Tokenizer, named: Tokenizer | None, workdir: Workdir) -> None:
    if named and not is_or_extends(tokenizer, named):
        raise UserError(
            f"data.vocabulary is not the vocabulary that {workdir} was trained with. "
            f"Keep that one with {_flag('data.vocabulary', '')}, or name a new workdir."
        )


def require_same_data(saved: Config, hashes: dict[str, str], workdir: Workdir) -> None:
    """The test set may change, unless that changes which training pairs are dropped for being in it."""
    old = Checkpoints(workdir, saved, workdir.read_tokenizer()).data_hashes()
    if old is None:
        raise UserError(
            f"{workdir.provenance_file} is missing, so nothing shows that the data is what the run was trained with. "
            f"Restore it, or {_from_its_weights(workdir)}."
        )
    for split in ("valid", "train") if migrations.has_comparable_hashes(saved.data.is_running_text, old) else ():
        if old.get(split) != hashes.get(split):
            keys = ["root", "train", "valid", "test"]
            keys += [key for key in ("synthetic", "transform") if getattr(saved.data, key)]
            flags = " ".join(_flag(f"data.{key}", getattr(saved.data, key)) for key in keys)
            raise UserError(
                f"The content of data.{split} is not what {workdir} was trained with. It came from {flags}"
                f"{', less the pairs that are in those sets' if saved.data.drop_overlap and split == 'train' else ''}. "
                "To go on with other data, name a new workdir and use --config=finetune."
            )


def require_same_teachers(saved: Config, fingerprint: str | None, workdir: Workdir) -> None:
    old = Checkpoints(workdir, saved, workdir.read_tokenizer()).data_hashes() or {}
    if old.get("teacher") != fingerprint:
        is_kept = workdir.teacher_copies.exists() or not saved.train.teacher
        remedy = "Keep that, or name a new workdir." if is_kept else "If one has trained on since, add its @STEP."
        raise UserError(
            f"train.teacher does not name the weights that {workdir} has learnt from, which came from "
            f"{_flag('train.teacher', saved.train.teacher)}. {remedy}"
        )


def require_checkpoint_to_come(config: Config, saved_steps: Sequence[int]) -> None:
    """A step in `decode.checkpoint` must be saved already, or be sure to be."""
    if not config.decode.checkpoint.isdecimal():
        return
    step, train = int(config.decode.checkpoint), config.train
    is_scheduled = step == train.steps or (0 < step < train.steps and step % train.checkpoint_every == 0)
    if step not in saved_steps and not (is_scheduled and step > max(saved_steps, default=-1)):
        kept = f" It has kept: {', '.join(map(str, saved_steps))}." if saved_steps else ""
        raise UserError(
            f"decode.checkpoint is {step}, but this run will not save that step: it saves every "
            f"train.checkpoint_every={train.checkpoint_every}, up to train.steps={train.steps}.{kept} "
            "Choose one of those, or best, last or average."
        )


def _require_a_rate(saved: Config, config: Config, workdir: Workdir) -> None:
    end = saved.optimizer.decay_steps
    if saved.optimizer.decays_to_zero and config.train.steps > max(end, saved.train.steps):
        raise UserError(
            f"The learning rate of {workdir} decays to zero at step {end}, so later steps would learn nothing. "
            f"To train it further on a schedule of its own, {_from_its_weights(workdir)}."
        )


def _from_its_weights(workdir: Workdir) -> str:
    return f"name a new --workdir and add {_flag('train.init_from', f'{workdir}@last')}"


def _flag(key: str, value: object) -> str:
    return f"--config.{key}={shlex.quote(str(value))}"
