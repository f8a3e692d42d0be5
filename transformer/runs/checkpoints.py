"""Orbax checkpoints: one folder a step, whose items are flat dictionaries of arrays."""

import dataclasses
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from transformer.config.schema import Config
from transformer.console import warn_once
from transformer.data.vocabulary import Vocabulary
from transformer.errors import RunError, UserError
from transformer.runs.workdir import Workdir
from transformer.sharding import processes

Arrays = dict[str, Any]

# These may differ between a checkpoint and the model that opens it, as in fine-tuning.
_HARMLESS = ("dropout", "attention_dropout", "token_dropout", "dtype")
_PASSING = re.compile(
    "UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED|Too many open"
)


class Progress(NamedTuple):
    """How far training had come. `is_scheduled` marks the regular saves, which averaging draws on."""

    step: int = 0
    is_scheduled: bool = False
    valid_loss: float | None = None
    best_valid_loss: float | None = None
    validations_since_best: int = 0

    @property
    def is_best(self) -> bool:
        return self.valid_loss is not None and self.validations_since_best == 0

    def advanced_to(self, step: int, valid_loss: float | None) -> "Progress":
        moved = self._replace(step=step, valid_loss=valid_loss)
        if valid_loss is None:
            return moved
        if self.best_valid_loss is None or valid_loss < self.best_valid_loss:
            return moved._replace(best_valid_loss=valid_loss, validations_since_best=0)
        return moved._replace(validations_since_best=self.validations_since_best + 1)


class DamagedCheckpoint(Exception):
    pass


def best_of(saved: Iterable[Progress]) -> Progress | None:
    validated = [
        (progress.valid_loss, progress.step, progress) for progress in saved if progress.valid_loss is not None
    ]
    return min(validated)[-1] if validated else None


class Checkpoints:
    """Reads a workdir's checkpoints, and changes nothing."""

    def __init__(self, workdir: Workdir, config: Config, vocabulary: Vocabulary) -> None:
        self.workdir = workdir
        model = {
            f"model.{key}": value for key, value in dataclasses.asdict(config.model).items() if key not in _HARMLESS
        }
        self.identity = model | {"the vocabulary's SHA-256": vocabulary.sha256}

    def saved(self) -> list[Progress]:
        """Those whose record is whole, oldest first."""
        found = []
        for step in finished_steps(self.workdir):
            try:
                found.append(Progress(**self._record(step)["progress"]))
            except DamagedCheckpoint as damage:
                warn_once(str(damage))
        return found

    def restore(self, step: int, wanted: Mapping[str, Arrays]) -> dict[str, Arrays]:
        """The wanted items, placed as their ShapeDtypeStructs say, whatever mesh saved them."""
        record = self._record(step)
        self._require_match(step, record, wanted)
        restored, failure = {}, None
        try:
            for item, abstract in wanted.items():
                arguments = ocp.args.StandardRestore(abstract)
                restored[item] = ocp.StandardCheckpointHandler().restore(self.folder(step) / item, args=arguments)
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax and TensorStore report a bad file in many ways.
            if isinstance(error, PermissionError | TimeoutError | ConnectionError) or _PASSING.search(str(error)):
                raise RunError(f"Cannot read {self.folder(step)} now, though it may be whole: {error}") from error
            failure = (str(error) or type(error).__name__).splitlines()[0][:200]
        # Each process reads its own shards, so they must agree on the outcome.
        failure = next(filter(None, _of_all_holders(wanted, failure)), None)
        if not failure and any(checksum(arrays) != record["checksums"][item] for item, arrays in restored.items()):
            failure = "its values do not match their checksum"
        if failure:
            raise DamagedCheckpoint(f"The checkpoint {self.folder(step)} is damaged: {failure}.")
        return restored

    def count_parameters(self) -> int | None:
        """From the newest record, so no weights are read and no researcher's code is run."""
        saved = self.saved()
        return sum(map(math.prod, self._record(saved[-1].step)["shapes"].values())) if saved else None

    def folder(self, step: int) -> Any:
        return self.workdir.checkpoints / str(step)

    def _record(self, step: int) -> dict[str, Any]:
        try:
            return json.loads((self.folder(step) / "record" / "metadata").read_bytes())
        except (FileNotFoundError, ValueError):
            raise DamagedCheckpoint(
                f"The checkpoint {self.folder(step)} is damaged: its record is unreadable."
            ) from None

    def _require_match(self, step: int, record: dict[str, Any], wanted: Mapping[str, Arrays]) -> None:
        there, here = dict(record["identity"]), {key: self.identity.get(key) for key in record["identity"]}
        for item, arrays in wanted.items():
            if item not in record["checksums"]:
                raise UserError(
                    f"This run kept no {item!r} weights. Train with optimizer.ema_decay above 0 to have them."
                )
            if item != "optimizer":
                there |= record["shapes"]
                here |= {name: list(array.shape) for name, array in arrays.items()}
        if different := [key for key in there | here if there.get(key) != here.get(key)]:
            listed = "; ".join(f"{key} is {there.get(key)} there and {here.get(key)} here" for key in different[:3])
            raise UserError(f"The checkpoint {self.folder(step)} belongs to another model: {listed}.")


def finished_steps(workdir: Workdir) -> list[int]:
    folders = workdir.checkpoints.iterdir() if workdir.checkpoints.exists() else ()
    return sorted(int(f.name) for f in folders if f.name.isdecimal() and ocp.path.step.is_path_finalized(f))


def checksum(arrays: Arrays) -> int:
    """The sum of all 32-bit words, which is the same on any mesh."""
    shards = (shard for array in arrays.values() for shard in array.addressable_shards if shard.replica_id == 0)
    total = sum(int(np.ascontiguousarray(shard.data).view(np.uint32).sum(dtype=np.uint32)) for shard in shards)
    return sum(_of_all_holders(arrays, total)) % 2**32


def _of_all_holders(arrays: Any, value: Any) -> list[Any]:
    """The value in each process that holds a part of these arrays."""
    is_ours_alone = all(array.sharding.is_fully_addressable for array in jax.tree.leaves(arrays))
    return [value] if is_ours_alone else processes.gather(value)
