"""The trainer's side of checkpoints: resuming, saving and pruning."""

import time
from collections.abc import Mapping
from typing import Any

import orbax.checkpoint as ocp

from transformer import storage
from transformer.config.schema import Config
from transformer.console import log
from transformer.data.vocabulary import Vocabulary
from transformer.errors import UserError
from transformer.runs.checkpoints import (
    Arrays,
    Checkpoints,
    DamagedCheckpoint,
    Progress,
    best_of,
    checksum,
    finished_steps,
)
from transformer.runs.workdir import Workdir
from transformer.sharding import processes

_REMOVING = ".removing"


class CheckpointWriter(Checkpoints):
    """Saves in the background. Keeps the best, the newest two, and the scheduled saves that averaging needs."""

    def __init__(self, workdir: Workdir, config: Config, vocabulary: Vocabulary) -> None:
        super().__init__(workdir, config, vocabulary)
        self._average_last, self._pinned = config.decode.average_last, config.decode.checkpoint
        options = ocp.options.AsyncOptions(create_directories_asynchronously=False)
        # OCDBT packs arrays into few files, but relies on conditional writes, which not every object store has.
        handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
        handlers.add(None, ocp.args.JsonSave, ocp.JsonCheckpointHandler())
        handlers.add(
            None, ocp.args.StandardSave, ocp.StandardCheckpointHandler(use_ocdbt=not storage.is_remote(workdir.path))
        )
        composite = ocp.CompositeCheckpointHandler(handler_registry=handlers)
        self._checkpointer = ocp.AsyncCheckpointer(composite, async_options=options)
        self._is_saving = False

    def resume(self, wanted: Mapping[str, Arrays]) -> tuple[Progress, dict[str, Arrays]] | None:
        """The newest checkpoint that opens. Anything newer is set aside, not deleted."""
        resumed = None
        for progress in reversed(self.saved()):
            try:
                resumed = progress, self.restore(progress.step, wanted)
                break
            except DamagedCheckpoint as damage:
                log.warning(str(damage))
        if resumed is None and finished_steps(self.workdir):
            raise UserError(f"No checkpoint in {self.workdir} opens. Restore one from a copy, or name a new workdir.")
        processes.wait_for_all()
        if processes.is_leader():
            self._set_aside_after(resumed[0].step if resumed else 0)
        processes.wait_for_all()
        return resumed

    def save(self, progress: Progress, items: Mapping[str, Arrays]) -> None:
        """Returns once the arrays are off the devices."""
        self.finish()
        record = {
            "progress": progress._asdict(),
            "identity": self.identity,
            "shapes": {name: array.shape for name, array in items["parameters"].items()},
            "checksums": {item: checksum(arrays) for item, arrays in items.items()},
        }
        arguments = {item: ocp.args.StandardSave(arrays) for item, arrays in items.items()}
        self._checkpointer.save(
            self.folder(progress.step), args=ocp.args.Composite(record=ocp.args.JsonSave(record), **arguments)
        )
        self._is_saving = True

    def close(self) -> None:
        self.finish()
        self._checkpointer.close()

    def finish(self) -> None:
        """Waits for the save under way, and only then removes the checkpoints that it replaces."""
        was_saving, self._is_saving = self._is_saving, False
        self._checkpointer.wait_until_finished()
        if not (was_saving and processes.is_leader()):
            return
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
        for folder in list(self.workdir.checkpoints.iterdir()) if self.workdir.checkpoints.exists() else ():
            if folder.name.endswith(_REMOVING):
                folder.rmtree()
            elif folder.name[0].isdecimal() and folder.name not in kept:
                destination = folder.with_name(f"set-aside-{folder.name.partition('.')[0]}-{time.time_ns()}")
                folder.rename(destination)
                log.warning(f"The checkpoint {folder} is half-written or damaged. It is now {destination}.")
