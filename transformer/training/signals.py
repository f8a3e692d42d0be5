"""Turns SIGTERM and Ctrl-C into a request to stop after the current step."""

import os
import signal
import threading
from typing import Any

import jax
from jax.experimental import multihost_utils

from transformer.sharding import processes


class StopSignals:
    """Alone, our handler hears both. In a job, JAX hears SIGTERM and has all processes stop at the same step."""

    def __init__(self) -> None:
        self._received = 0
        self._is_job = jax.distributed.is_initialized()
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopSignals":
        # A Python handler for SIGTERM would replace JAX's. Only the main thread may set handlers at all.
        numbers = [signal.SIGINT] if self._is_job else [signal.SIGINT, signal.SIGTERM]
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._hear) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def poll(self, step: int) -> int:
        """The signal that asks to stop at this step, or 0. Every process must ask at every step."""
        if not self._is_job:
            return self._received
        if not multihost_utils.reached_preemption_sync_point(step):
            return 0
        return int(max(processes.gather(self._received)) or signal.SIGTERM)

    def _hear(self, number: int, frame: object) -> None:
        if self._received == number == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait for the save.
        if self._received != signal.SIGINT:  # A sweep passes Ctrl-C on as SIGTERM, so both may come.
            self._received = number
        if self._is_job:
            os.kill(os.getpid(), signal.SIGTERM)
