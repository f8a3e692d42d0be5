"""Runs commands in processes that stop when this one is told to, and die if it does."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from transformer import signals

_PR_SET_PDEATHSIG = 1  # From Linux's prctl.h.
STOPPED = (128 + signal.SIGINT, 128 + signal.SIGTERM)


class Children:
    """Passes SIGTERM and Ctrl-C on as SIGTERM, which asks a trainer to save. A second Ctrl-C kills."""

    def __init__(self) -> None:
        self.stop_signal = 0
        self._hearing = contextlib.ExitStack()
        self._processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> "Children":
        self._hearing.enter_context(signals.handling(self._hear, *signals.STOPPING))
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self._processes:
            process.kill()
            process.wait()
        self._hearing.close()

    def start(
        self, arguments: Sequence[str], environment: Mapping[str, str] = {}, cores: Iterable[int] = (), **options: Any
    ) -> "subprocess.Popen[bytes]":
        """Starts `transformer ARGUMENTS`. On Linux it is held to `cores`, if any are given."""
        set_option = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

        def in_the_child() -> None:
            if set_option:
                set_option(_PR_SET_PDEATHSIG, signal.SIGKILL)
                if cores:
                    os.sched_setaffinity(0, cores)

        command = [sys.executable, "-P", "-m", "transformer", *arguments]
        process = subprocess.Popen(command, env={**os.environ, **environment}, preexec_fn=in_the_child, **options)
        self._processes.append(process)
        if self.stop_signal:  # It came while the process was being made.
            process.terminate()
        return process

    def _hear(self, number: int) -> None:
        is_repeated = self.stop_signal == number == signal.SIGINT
        self.stop_signal = self.stop_signal or number
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                process.send_signal(signal.SIGKILL if is_repeated else signal.SIGTERM)


def status_of(process: "subprocess.Popen[bytes]") -> int:
    """Waits, and gives the exit status as a shell would."""
    status = process.wait()
    return 128 - status if status < 0 else status
