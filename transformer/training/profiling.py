"""Writes a profiler trace of a few steps, for TensorBoard, XProf or Perfetto."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from transformer import storage
from transformer.console import log
from transformer.runs.workdir import Workdir

_WARM_UP_STEPS = 3


class Profiled:
    """Wraps the compiled step, and traces `steps` calls of it once it is warm."""

    def __init__(self, update: Callable[..., Any], steps: int, workdir: Workdir) -> None:
        self._update, self._steps, self._workdir = update, steps, workdir
        self._calls = 0
        self._staging: tempfile.TemporaryDirectory[str] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._calls == _WARM_UP_STEPS:
            jax.block_until_ready(arguments)
            self._staging = tempfile.TemporaryDirectory()
            jax.profiler.start_trace(self._staging.name)
        result = self._update(*arguments)
        self._calls += 1
        if self._calls == _WARM_UP_STEPS + self._steps:
            jax.block_until_ready(result)
            self.close()
        return result

    def close(self) -> None:
        """The trace is staged on this disk, since the workdir may be an object store."""
        staging, self._staging = self._staging, None
        if staging is None:
            return
        with staging as folder:
            jax.profiler.stop_trace()
            for file in filter(Path.is_file, Path(folder).rglob("*")):
                storage.write_whole(self._workdir.tensorboard / file.relative_to(folder), file.read_bytes())
        log.info(f"The profiler's trace is in {self._workdir.tensorboard / 'plugins/profile'}.")
