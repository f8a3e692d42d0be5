"""`train.callbacks`: Weights & Biases and a researcher's functions, which are told each line of metrics.jsonl."""

import os
import sys
import tempfile
import time
import uuid
from typing import Any

from transformer import plugins, storage
from transformer.config.fields import listed
from transformer.config.schema import Config
from transformer.console import log
from transformer.errors import import_extra
from transformer.runs.workdir import Workdir

_PATIENCE_SECONDS = 30  # The longest that training waits for it at a time.
_RETRY_SECONDS = 900


class WeightsAndBiases:
    """It starts at the first line. The workdir keeps the run's id, so a resumed run goes on with the same one.

    The library's own variables, such as WANDB_PROJECT and WANDB_MODE, say where the run goes.
    """

    def __init__(self, config: Config, workdir: Workdir) -> None:
        self._config, self._workdir = config, workdir
        self._run: Any = None
        self._next_try = 0.0

    def __call__(self, step: int, metrics: dict[str, float]) -> None:
        if self._run is None and time.monotonic() >= self._next_try:
            self._next_try = time.monotonic() + _RETRY_SECONDS
            self._run = self._start()
        if self._run is not None:
            self._run.log(metrics, step=step, commit=True)

    def close(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.finish(exit_code=int(sys.exception() is not None))

    def _start(self) -> Any:
        wandb, workdir = import_extra("wandb", extra="wandb", needed_by="train.callbacks=wandb"), self._workdir
        id_file = workdir.path / "wandb-id.txt"
        if not id_file.exists():
            storage.write_whole(id_file, uuid.uuid4().hex[:16])
        here = tempfile.gettempdir() if storage.is_remote(workdir.path) else str(workdir)
        return wandb.init(
            id=id_file.read_text().strip(),
            resume="allow",
            reinit="create_new",
            name=os.environ.get("WANDB_NAME", workdir.path.name),
            project=os.environ.get("WANDB_PROJECT", "transformer"),
            dir=os.environ.get("WANDB_DIR", here),
            config=self._config.flat(),
            allow_val_change=True,
            settings=wandb.Settings(
                console="off",
                init_timeout=_PATIENCE_SECONDS,
                login_timeout=_PATIENCE_SECONDS,
                finish_timeout=_PATIENCE_SECONDS,
            ),
        )


class Callbacks:
    """One that fails is named once and called again at the next line. Training goes on."""

    def __init__(self, config: Config, workdir: Workdir) -> None:
        self._tracker = WeightsAndBiases(config, workdir)
        self._functions = {
            name: self._tracker if name == "wandb" else plugins.load("train.callbacks", name)
            for name in listed(config.train.callbacks)
        }
        self._have_failed: set[str] = set()

    def __call__(self, step: int, metrics: dict[str, float]) -> None:
        for name, function in self._functions.items():
            try:
                with plugins.explaining_mistakes():
                    function(step, {"step": step, **metrics})
            except Exception as error:  # A researcher's code may raise anything.
                if name not in self._have_failed:
                    log.warning(f"The callback {name} failed at step {step}, and training goes on. {error}")
                self._have_failed.add(name)

    def close(self) -> None:
        try:
            self._tracker.close()
        except Exception as error:  # So may a tracker.
            log.warning(f"Weights & Biases could not finish its run. {error}")
