"""Orbax checkpoints: one folder a step, whose items are flat dictionaries of arrays.

Weights that never change, such as LoRA's base, lie once in the parts of `shared`, and each step's record lists them.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from transformer import storage
from transformer.config import fields
from transformer.config.schema import Config
from transformer.console import warn_once
from transformer.errors import RunError, UserError
from transformer.model.state import Arrays, count_parameters
from transformer.runs import migrations
from transformer.runs.workdir import Workdir
from transformer.sharding import processes
from transformer.tokenizers.protocol import Tokenizer

_TUNABLE = fields.dotted_keys(Config, fields.Trait.TUNABLE)
_PASSING = re.compile(
    "UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED|Too many open"
)


class Progress(NamedTuple):
    """How far training had come. `is_scheduled` marks the regular saves, which averaging draws on.

    The losses are of whatever `train.best_by` names, negated if higher is better.
    """

    step: int = 0
    is_scheduled: bool = False
    valid_loss: float | None = None
    best_valid_loss: float | None = None
    validations_since_best: int = 0
    microbatches_of_samples: int = 0  # With a reward, their number differs from step to step.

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


class UnreadableCheckpoint(Exception):
    pass


def model_identity(config: Config) -> dict[str, Any]:
    """The keys that must be as they were when the weights were trained."""
    return {key: value for key, value in config.flat().items() if key.startswith("model.") and key not in _TUNABLE}


def best_of(saved: Iterable[Progress]) -> Progress | None:
    validated = [
        (progress.valid_loss, progress.step, progress) for progress in saved if progress.valid_loss is not None
    ]
    return min(validated)[-1] if validated else None


class Checkpoints:
    """Reads a workdir's checkpoints, and changes nothing."""

    def __init__(self, workdir: Workdir, config: Config, tokenizer: Tokenizer) -> None:
        self.workdir = workdir
        self.identity = model_identity(config) | {"the vocabulary's SHA-256": tokenizer.sha256}

    def saved(self) -> list[Progress]:
        """Those whose record is whole, oldest first."""
        found = []
        for step in finished_steps(self.workdir):
            try:
                found.append(Progress(**self._record(step)["progress"]))
            except UnreadableCheckpoint as cause:
                if self._is_there(step):
                    warn_once(str(cause))
        return found

    def restore(self, step: int, wanted: Mapping[str, Arrays]) -> dict[str, Arrays]:
        """The wanted items in the types that they were saved in, and placed as asked, whatever mesh saved them."""
        record = self._record(step)
        names = {item: migrations.stored_names(record, item, arrays) for item, arrays in wanted.items()}
        wanted = {item: {names[item][name]: array for name, array in wanted[item].items()} for item in wanted}
        self._require_match(step, record, wanted)
        shared: Arrays = {}
        for weights in [wanted[item] for item in ("parameters", "ema") if item in wanted]:
            for name, dtype in record["dtypes"].items():
                weights[name] = weights[name].update(dtype=jnp.dtype(dtype))
            parts = {
                str(n): {name: weights.pop(name) for name in one["names"]} for n, one in enumerate(record["shared"])
            }
            checksums = {str(n): one["checksum"] for n, one in enumerate(record["shared"])}
            for part in (
                self._read(step, self.workdir.shared_weights, parts, checksums).values() if parts and not shared else ()
            ):
                shared |= part
        restored = self._read(step, self.folder(step), wanted, record["checksums"])
        return {
            item: {
                name: (restored[item] if stored in restored[item] else shared)[stored]
                for name, stored in names[item].items()
            }
            for item in restored
        }

    def _read(
        self, step: int, parent: Any, wanted: Mapping[str, Arrays], checksums: Mapping[str, int]
    ) -> dict[str, Arrays]:
        restored, failure = {}, None
        try:
            with storage.plainly_named(parent) as folder:
                for item, abstract in wanted.items():
                    arguments = ocp.args.StandardRestore(abstract)
                    restored[item] = ocp.StandardCheckpointHandler().restore(folder / item, args=arguments)
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax and TensorStore report a bad file in many ways.
            if isinstance(error, PermissionError | TimeoutError | ConnectionError) or _PASSING.search(str(error)):
                raise RunError(f"Cannot read {self.folder(step)} now, though it may be whole: {error}") from error
            failure = (str(error) or type(error).__name__).splitlines()[0][:200]
        # Each process reads its own shards, so they must agree on the outcome.
        failure = next(filter(None, _of_all_holders(wanted, failure)), None)
        if not failure and any(checksum(arrays) != checksums[item] for item, arrays in restored.items()):
            failure = "its values do not match their checksum"
        if failure:
            raise self._unreadable(step, failure)
        return restored

    def has(self, step: int, item: str) -> bool:
        return item in self._record(step)["checksums"]

    def weights_checksum(self, step: int) -> int:
        record = self._record(step)
        return (record["checksums"]["parameters"] + sum(part["checksum"] for part in record["shared"])) % 2**32

    def count_parameters(self) -> dict[str, int]:
        """From the newest record, so no weights are read and no researcher's code is run."""
        saved = self.saved()
        return count_parameters(self._record(saved[-1].step)["shapes"]) if saved else {}

    def data_hashes(self) -> dict[str, str] | None:
        """Of the data that the run was trained on."""
        return next((self._record(progress.step)["data"] for progress in reversed(self.saved())), None)

    def folder(self, step: int) -> Any:
        return self.workdir.checkpoints / str(step)

    def _record(self, step: int) -> dict[str, Any]:
        try:
            saved = json.loads((self.folder(step) / "record" / "metadata").read_bytes())
        except (FileNotFoundError, ValueError):
            raise self._unreadable(step, "its record is unreadable") from None
        return migrations.checkpoint_record(saved, self.workdir.read_provenance)

    def _is_there(self, step: int) -> bool:
        return step in finished_steps(self.workdir)

    def _unreadable(self, step: int, cause: str) -> UnreadableCheckpoint:
        fate = f"is damaged: {cause}" if self._is_there(step) else "has just been pruned by the run that is training"
        return UnreadableCheckpoint(f"The checkpoint {self.folder(step)} {fate}.")

    def _require_match(self, step: int, record: dict[str, Any], wanted: Mapping[str, Arrays]) -> None:
        there, here = {key: record["identity"].get(key) for key in self.identity}, dict(self.identity)
        for item, arrays in wanted.items():
            if item == "ema" and item not in record["checksums"]:
                raise UserError("This run kept no 'ema' weights. Train with optimizer.ema_decay above 0 to have them.")
            if item in ("parameters", "ema"):
                there |= record["shapes"]
                here |= shapes_of(arrays)
            elif "other_shapes" in record:
                there |= {f"{item}.{name}": shape for name, shape in record["other_shapes"].get(item, {}).items()}
                here |= {f"{item}.{name}": shape for name, shape in shapes_of(arrays).items()}
        if different := [key for key in there | here if there.get(key) != here.get(key)]:
            listed = "; ".join(f"{key} is {there.get(key)} there and {here.get(key)} here" for key in different[:3])
            raise UserError(f"The checkpoint {self.folder(step)} belongs to another model: {listed}.")


def finished_steps(workdir: Workdir) -> list[int]:
    steps = []
    for folder in storage.listing(workdir.checkpoints):
        with contextlib.suppress(FileNotFoundError, ValueError):  # A running trainer has just pruned it.
            if folder.name.isdecimal() and ocp.path.step.is_path_finalized(folder):
                steps.append(int(folder.name))
    return sorted(steps)


def shapes_of(arrays: Arrays) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in arrays.items()}


def checksum(arrays: Arrays) -> int:
    """The sum of all elements' bits, up to 32 at a time, which is the same on any mesh."""

    def of_shard(values: np.ndarray) -> int:
        return int(values.view(f"uint{8 * min(values.itemsize, 4)}").sum(dtype=np.uint32))

    shards = (shard for array in arrays.values() for shard in array.addressable_shards if shard.replica_id == 0)
    total = sum(of_shard(np.ascontiguousarray(shard.data)) for shard in shards)
    return sum(_of_all_holders(arrays, total)) % 2**32


def _of_all_holders(arrays: Any, value: Any) -> list[Any]:
    """The value in each process that holds a part of these arrays."""
    is_ours_alone = all(array.sharding.is_fully_addressable for array in jax.tree.leaves(arrays))
    return [value] if is_ours_alone else processes.gather(value)
