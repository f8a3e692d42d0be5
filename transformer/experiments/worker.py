"""The child process that runs a sweep's trials, and the sweep's end of the pipes to it.

The sweep writes a line with a trial's number and a step to pause at. The child answers each with an empty line.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

from transformer.config.trials import Trial
from transformer.errors import RunError, Stopped
from transformer.experiments.children import STOPPED, Children, status_of
from transformer.runs.workdir import Workdir

Command = tuple[list[str], dict[str, str]]  # With its environment.


class Worker:
    """One child runs trial after trial, unless a trial takes it down. In a job, each trial has its own."""

    def __init__(self, children: Children, command_for: Callable[[Trial], Command], is_job: bool) -> None:
        self._children, self._command_for, self._is_job = children, command_for, is_job
        self._process: Any = None

    def __call__(self, trial: Trial, workdir: Workdir, pause_at: int) -> None:
        children, is_done = self._children, False
        if not children.stop_signal:
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            self._process = self._process or children.start(*self._command_for(trial), **pipes)
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(f"{trial.number} {pause_at}\n".encode())
            is_done = bool(self._process.stdout.readline())
        status = self.close() if self._is_job or not is_done else 0
        if children.stop_signal or status in STOPPED:
            raise Stopped(children.stop_signal or status - 128, "The same command goes on with the sweep.")
        if status or not is_done:
            raise RunError(f"its process ended with status {status}.")

    def close(self) -> int:
        process, self._process = self._process, None
        if process:
            process.communicate()
        return status_of(process) if process else 0


def orders() -> Iterator[tuple[int, int]]:
    """In the child. From this call on, a researcher's `print` cannot reach standard output, which has the answers."""
    answers = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    def read() -> Iterator[tuple[int, int]]:
        for line in sys.stdin:
            number, pause_at = map(int, line.split())
            yield number, pause_at
            os.write(answers, b"\n")

    return read()
