"""The trainer's side of checkpoints: resuming, saving and pruning."""

import contextlib
import shutil
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp

from transformer import storage
from transformer.config.schema import Config
from transformer.console import log
from transformer.errors import UserError
from transformer.model.state import Arrays
from transformer.runs.checkpoints import (
    Checkpoints,
    Progress,
    UnreadableCheckpoint,
    best_of,
    checksum,
    finished_steps,
    shapes_of,
)
from transformer.runs.migrations import FORMAT_VERSION
from transformer.runs.workdir import Workdir
from transformer.sharding import processes
from transformer.tokenizers.protocol import Tokenizer

_REMOVING = ".removing"


class CheckpointWriter(Checkpoints):
    """Saves in the background. Keeps the best, the newest two, and the scheduled saves that averaging needs."""

    def __init__(
        self,
        workdir: Workdir,
        config: Config,
        tokenizer: Tokenizer,
        hashes: dict[str, str],
        frozen: Collection[str] = (),
    ) -> None:
        super().__init__(workdir, config, tokenizer)
        self._hashes, self._frozen = hashes, frozen
        self._shared: list[dict[str, Any]] = []  # The names and the checksum of each part.
        self._of_shared: Arrays = {}  # Their shapes and types.
        self._average_last, self._pinned = config.decode.average_last, config.decode.checkpoint
        options = ocp.options.AsyncOptions(create_directories_asynchronously=False)
        # OCDBT packs arrays into few files, but relies on conditional writes, which not every object store has.
        handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
        handlers.add(None, ocp.args.JsonSave, ocp.JsonCheckpointHandler())
        self._arrays = ocp.StandardCheckpointHandler(use_ocdbt=not storage.is_remote(workdir.path))
        handlers.add(None, ocp.args.StandardSave, self._arrays)
        composite = ocp.CompositeCheckpointHandler(handler_registry=handlers)
        self._checkpointer = ocp.AsyncCheckpointer(composite, async_options=options)
        self._saving: int | None = None  # The step that is being written.
        self._until_saved = contextlib.ExitStack()

    def resume(self, wanted: Mapping[str, Arrays]) -> tuple[Progress, dict[str, Arrays]] | None:
        """The newest checkpoint that opens. Anything newer is set aside, not deleted."""
        resumed = None
        for progress in reversed(self.saved()):
            try:
                items = {
                    item: one for item, one in wanted.items() if item != "buffers" or self.has(progress.step, item)
                }
                resumed = progress, self.restore(progress.step, items)
                self._shared = self._record(progress.step)["shared"]
                break
            except UnreadableCheckpoint as cause:
                log.warning(str(cause))
        if resumed is None and finished_steps(self.workdir):
            raise UserError(f"No checkpoint in {self.workdir} opens. Restore one from a copy, or name a new workdir.")
        processes.wait_for_all()
        if processes.is_leader():
            self._set_aside_after(resumed[0].step if resumed else 0)
        processes.wait_for_all()
        return resumed

    def share(self, parameters: Arrays) -> None:
        """Writes them now, and once. Every later save refers to them."""
        if processes.is_leader() and not self._shared:
            storage.remove(self.workdir.shared_weights)  # An earlier start may have left some.
            self.workdir.shared_weights.mkdir(parents=True, exist_ok=True)
        processes.wait_for_all()
        with storage.plainly_named(self.workdir.shared_weights) as folder:
            ocp.Checkpointer(self._arrays).save(folder / str(len(self._shared)), args=ocp.args.StandardSave(parameters))
        self._shared.append({"names": list(parameters), "checksum": checksum(parameters)})
        self._of_shared |= {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in parameters.items()}

    def save(self, progress: Progress, items: Mapping[str, Arrays]) -> None:
        """Returns once the arrays are off the devices."""
        self.finish()
        if self._frozen and not self._shared:
            self.share({name: items["parameters"][name] for name in sorted(self._frozen)})
        parameters, shared = (
            self._of_shared | items["parameters"],
            {name for part in self._shared for name in part["names"]},
        )
        items = {item: {name: x for name, x in arrays.items() if name not in shared} for item, arrays in items.items()}
        record = {
            "format_version": FORMAT_VERSION,
            "progress": progress._asdict(),
            "identity": self.identity,
            "data": self._hashes,
            "shapes": shapes_of(parameters),
            "dtypes": {name: x.dtype.name for name, x in parameters.items() if x.dtype.itemsize == 2},
            "shared": self._shared,
            "other_shapes": {item: shapes_of(items[item]) for item in items if item not in ("parameters", "ema")},
            "checksums": {item: checksum(arrays) for item, arrays in items.items()},
        }
        arguments = {item: ocp.args.StandardSave(arrays) for item, arrays in items.items()}
        with self._leaving_nothing_partial(progress.step):
            if not storage.is_remote(self.workdir.path):
                self.workdir.checkpoints.mkdir(exist_ok=True)
            folder = self._until_saved.enter_context(storage.plainly_named(self.workdir.checkpoints))
            everything = ocp.args.Composite(record=ocp.args.JsonSave(record), **arguments)
            self._checkpointer.save(folder / str(progress.step), args=everything)
        self._saving = progress.step

    def close(self) -> None:
        self.finish()
        self._checkpointer.close()

    def finish(self) -> None:
        """Waits for the save under way, and only then removes the checkpoints that it replaces."""
        step, self._saving = self._saving, None
        if step is None:
            return
        with self._until_saved, self._leaving_nothing_partial(step):
            self._checkpointer.wait_until_finished()
        if processes.is_leader() and self._opens(step):
            self._prune()

    @contextlib.contextmanager
    def _leaving_nothing_partial(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception:
            for folder in storage.listing(self.workdir.checkpoints):
                if folder.name.startswith(f"{step}.") and not storage.is_remote(folder):
                    shutil.rmtree(folder, ignore_errors=True)
            raise

    def _opens(self, step: int) -> bool:
        """Opens every parameter, without reading its values."""
        try:
            with storage.plainly_named(self.folder(step)) as folder:
                ocp.StandardCheckpointHandler().metadata(folder / "parameters")
        except Exception as error:  # Orbax and TensorStore report a bad file in many ways.
            log.warning(f"{self.folder(step)} does not open, so all earlier checkpoints are kept: {str(error)[:200]}")
            return False
        return True

    def _prune(self) -> None:
        saved = self.saved()
        scheduled = [progress for progress in saved if progress.is_scheduled]
        keep = {*saved[-2:], *scheduled[-self._average_last :], best_of(saved)}
        for progress in saved:
            if progress not in keep and str(progress.step) != self._pinned:
                self._remove(self.folder(progress.step))

    def _remove(self, folder: Any) -> None:
        """First makes it look unfinished, so that a kill midway leaves nothing that seems whole."""
        if storage.is_remote(folder):
            (folder / "commit_success.txt").unlink(missing_ok=True)
            folder.rmtree()
        else:
            folder.rename(folder.with_name(f"{folder.name}{_REMOVING}")).rmtree()

    def _set_aside_after(self, step: int) -> None:
        kept = {str(finished) for finished in finished_steps(self.workdir) if finished <= step}
        for folder in storage.listing(self.workdir.checkpoints):
            if folder.name.endswith(_REMOVING):
                folder.rmtree()
            elif folder.name[0].isdecimal() and folder.name not in kept:
                destination = folder.with_name(f"set-aside-{folder.name.partition('.')[0]}-{time.time_ns()}")
                folder.rename(destination)
                log.warning(f"The checkpoint {folder} is half-written or damaged. It is now {destination}.")
