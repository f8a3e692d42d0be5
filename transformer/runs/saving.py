"""Writes a workdir that has only weights, for `import` and for a loaded model's `save`."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator
from typing import Any

from transformer import storage
from transformer.config.schema import Config
from transformer.errors import UserError
from transformer.model.state import Arrays
from transformer.runs import code
from transformer.runs.checkpoint_writer import CheckpointWriter
from transformer.runs.checkpoints import Progress
from transformer.runs.heartbeat import last_status, occupied
from transformer.runs.provenance import describe_start
from transformer.runs.workdir import Workdir
from transformer.tokenizers import huggingface
from transformer.tokenizers.protocol import Tokenizer

_TASK = "saving"
PART_BYTES = 256_000_000


def of_weights_alone(config: Config) -> Config:
    """With no corpus to train on, one checkpoint, and LoRA merged."""
    replace = dataclasses.replace
    return replace(
        config,
        model=replace(config.model, lora_rank=0),
        data=replace(config.data, train="", valid="", test="", synthetic=""),
        train=replace(
            config.train,
            init_from="",
            teacher="",
            frozen_dtype="float32",
            base_model="",
            trainable="",
            best_by="loss",
            patience=0,
            steps=max(config.train.steps, 1),
        ),
        decode=replace(config.decode, checkpoint="last", average_last=1),
    )


def require_new(workdir: Workdir) -> None:
    """It also removes what an unfinished save has left in a bucket."""
    if storage.is_remote(workdir.path) and not workdir.config_file.exists():
        status = last_status(workdir)
        if status.get("state") == "running":
            raise UserError(
                f"Another process has written to {workdir} in the last two minutes. "
                "If it has ended, try again after that time. Otherwise name another workdir."
            )
        if status.get("task") == _TASK:
            _remove_unfinished(workdir)
    workdir.require_ours()
    if workdir.config_file.exists():
        raise UserError(f"{workdir} is a workdir already. Name a new or empty folder.")


def save_weights(
    workdir: Workdir,
    config: Config,
    tokenizer: Tokenizer,
    parameters: Iterable[tuple[str, Any]],
    buffers: Arrays,
    source: code.Code,
    **origin: Any,
) -> None:
    """Whole or not at all. The folder is checked again, since a trainer may have taken it during a long download.

    The parameters are written a part at a time, so that they need never all be in memory.
    """
    writing = _in_place if storage.is_remote(workdir.path) else _staged
    with _explaining_failure(workdir), writing(workdir) as staged:
        with contextlib.closing(CheckpointWriter(staged, config, tokenizer, {})) as checkpoints:
            part: Arrays = {}
            for name, array in parameters:
                if sum(one.nbytes for one in part.values()) > PART_BYTES:
                    checkpoints.share(part)
                    part = {}
                part[name] = array
            checkpoints.save(
                Progress(is_scheduled=True), {"parameters": part} | ({"buffers": buffers} if buffers else {})
            )
        staged.write_tokenizer(tokenizer)
        code.keep(source, staged, step=0)
        storage.write_json(staged.provenance_file, [describe_start(0, **origin, data={})])
        storage.write_json(staged.results_file, {"step": 0})
        staged.write_config(config)


@contextlib.contextmanager
def _staged(workdir: Workdir) -> Iterator[Workdir]:
    is_new = not workdir.path.exists()
    try:
        with workdir.locked():
            try:
                require_new(workdir)
                with storage.staging(workdir.path) as partial:
                    partial.mkdir()
                    yield Workdir(partial)
                    for entry in sorted(partial.iterdir(), key=lambda entry: entry.name == workdir.config_file.name):
                        entry.rename(workdir.path / entry.name)
            finally:
                workdir.lock_file.unlink(missing_ok=True)
    finally:
        if is_new:
            with contextlib.suppress(OSError):  # It goes only if it is empty.
                os.rmdir(workdir.path)


@contextlib.contextmanager
def _in_place(workdir: Workdir) -> Iterator[Workdir]:
    """A bucket can neither rename nor lock, so the heartbeat says who is writing there."""
    require_new(workdir)
    with occupied(workdir, _TASK):
        try:
            yield workdir
        finally:
            _remove_unfinished(workdir)


def _remove_unfinished(workdir: Workdir) -> None:
    """A save writes config.json last and a trainer writes it first, so with that file there is nothing to remove."""
    if not workdir.config_file.exists():
        folders = (
            workdir.checkpoints / "0",
            workdir.shared_weights,
            workdir.code / "0",
            workdir.path / huggingface.FOLDER,
        )
        for path in (*folders, workdir.vocabulary_file, workdir.provenance_file, workdir.results_file):
            storage.remove(path)


@contextlib.contextmanager
def _explaining_failure(workdir: Workdir) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if storage.is_full_disk(error):
            raise UserError(f"The disk that holds {workdir} is full. Free some space, or name another.") from None
        if isinstance(error, PermissionError | NotADirectoryError):
            raise UserError(f"Cannot write to {workdir}: {error.strerror}. Name another workdir.") from None
        raise
