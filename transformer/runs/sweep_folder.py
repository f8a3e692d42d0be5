"""A sweep's folder: a workdir for each trial, and sweep.json, which keeps their order, names and published figures."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

from transformer import storage
from transformer.config.trials import Trial
from transformer.errors import UserError
from transformer.runs.workdir import Workdir, strangers
from transformer.storage import Location


class SweepFolder:
    def __init__(self, path: Location) -> None:
        self.path = storage.locate(path)
        self.index_file = self.path / "sweep.json"

    def workdir(self, trial: Trial) -> Workdir:
        return Workdir(self.path / trial.folder)

    def set_aside(self, run: Workdir) -> Workdir:
        """Moves a trial's workdir to where `compare` and `status` look only if they are told to."""
        places = (Workdir(self.path / ".stale" / f"{run.path.name}-{number}") for number in itertools.count(1))
        place = next(place for place in places if not place.path.exists())
        # A bucket moves nothing into a folder that holds no file.
        storage.write_whole(place.path.parent / "README.txt", "The earlier runs of trials that became stale.\n")
        with run.locked():
            run.path.rename(place.path)
        return place

    def require_ours(self) -> None:
        if storage.is_in_the_way(self.path):
            raise UserError(f"{self.path} is a file. A sweep needs a new or empty folder.")
        # In this order, since another lane of the same sweep may write the index at any moment.
        if self.path.exists() and (others := strangers(self.path)) and not self.index_file.exists():
            raise UserError(f"{self.path} holds {others[0]} but is not a sweep's folder. Name a new or empty folder.")

    def write_index(self, trials: Sequence[Trial], metric: str) -> None:
        entries = {one.folder: {"name": one.change.name, "published": one.change.published} for one in trials}
        index = {"metric": metric, "trials": entries}
        # An object store refuses many writes to one name, as an array job would make.
        if json.dumps(index) != json.dumps(self.read_index()):
            storage.write_json(self.index_file, index)

    def read_index(self) -> dict[str, Any]:
        return storage.read_json(self.index_file) if self.index_file.exists() else {"trials": {}}
