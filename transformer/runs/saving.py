"""Writes a workdir that has only weights, for `import` and for a loaded model's `save`."""

import contextlib
import dataclasses
import uuid
from collections.abc import Iterator
from typing import Any

from transformer import storage
from transformer.config.schema import Config
from transformer.errors import UserError
from transformer.model.state import Arrays
from transformer.runs import code
from transformer.runs.checkpoint_writer import CheckpointWriter
from transformer.runs.checkpoints import Progress
from transformer.runs.provenance import describe_start
from transformer.runs.workdir import Workdir, strangers
from transformer.tokenizers.protocol import Tokenizer


def of_weights_alone(config: Config) -> Config:
    """With no corpus to train on, one checkpoint, and LoRA merged."""
    replace = dataclasses.replace
    return replace(
        config,
        model=replace(config.model, lora_rank=0),
        data=replace(config.data, train="", valid="", test="", synthetic=""),
        train=replace(
            config.train, init_from="", teacher="", best_by="loss", patience=0, steps=max(config.train.steps, 1)
        ),
        decode=replace(config.decode, checkpoint="last", average_last=1),
    )


def require_new(workdir: Workdir) -> None:
    workdir.require_ours()
    if workdir.config_file.exists():
        raise UserError(f"{workdir} is a workdir already. Name a new or empty folder.")


def save_weights(
    workdir: Workdir, config: Config, tokenizer: Tokenizer, items: dict[str, Arrays], **origin: Any
) -> None:
    with _whole_or_not_at_all(workdir) as staged:
        with contextlib.closing(CheckpointWriter(staged, config, tokenizer, {})) as checkpoints:
            checkpoints.save(Progress(is_scheduled=True), items)
        staged.write_tokenizer(tokenizer)
        code.keep(code.source_of(config.model.plugins.values()), staged, step=0)
        storage.write_json(staged.provenance_file, [describe_start(0, **origin, data={})])
        storage.write_json(staged.results_file, {"step": 0})
        staged.write_config(config)


@contextlib.contextmanager
def _whole_or_not_at_all(workdir: Workdir) -> Iterator[Workdir]:
    """On a disk it is made in a hidden folder, which harms nothing even if a kill leaves it. A bucket cannot rename."""
    is_new, is_remote = not workdir.path.exists(), storage.is_remote(workdir.path)
    staged = workdir if is_remote else Workdir(workdir.path / f".writing-{uuid.uuid4().hex}")
    try:
        staged.path.mkdir(parents=True, exist_ok=True)
        yield staged
    except BaseException as error:
        if staged.path.exists():
            _remove(workdir if is_new else staged, only_ours=is_remote and not is_new)
        if storage.is_full_disk(error):
            raise UserError(f"The disk that holds {workdir} is full. Free some space, or name another.") from None
        if isinstance(error, PermissionError | NotADirectoryError):
            raise UserError(f"Cannot write to {workdir}: {error.strerror}. Name another workdir.") from None
        raise
    if not is_remote:
        for entry in sorted(staged.path.iterdir(), key=lambda entry: entry == staged.config_file):
            entry.rename(workdir.path / entry.name)
        staged.path.rmtree()


def _remove(workdir: Workdir, only_ours: bool) -> None:
    for path in [workdir.path / name for name in strangers(workdir.path)] if only_ours else [workdir.path]:
        path.rmtree() if path.is_dir() else path.unlink()
