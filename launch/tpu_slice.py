"""One TPU slice, as gcloud's queued resources offer it."""

import dataclasses
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Any

GONE = "NOT_FOUND"


@dataclasses.dataclass(frozen=True)
class Slice:
    """Each method gives a command, so that a dry run prints the very ones that a real run uses."""

    name: str
    place: Sequence[str]  # The flags for the zone and the project.
    kind: Sequence[str]  # The flags for what to create.

    def create(self) -> list[str]:
        return self._gcloud("queued-resources", "create", self.name, f"--node-id={self.name}", *self.kind)

    def describe(self) -> list[str]:
        return self._gcloud("queued-resources", "describe", self.name, "--format=value(state.state)")

    def delete(self) -> list[str]:
        return self._gcloud("queued-resources", "delete", self.name, "--force")

    def copy(self, file: str) -> list[str]:
        """To every worker's home folder."""
        return self._gcloud("tpu-vm", "scp", file, f"{self.name}:", "--worker=all")

    def on_workers(self, command: str) -> list[str]:
        return self._gcloud("tpu-vm", "ssh", self.name, "--worker=all", f"--command={command}")

    def _gcloud(self, *words: str) -> list[str]:
        return ["gcloud", "compute", "tpus", *words, *self.place, "--quiet"]


def call(command: Sequence[str], seconds: float = 300) -> "subprocess.CompletedProcess[str]":
    """Out of the terminal's reach, so that Ctrl-C never cuts a creation or a deletion short. A stalled call fails."""
    streams: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, errors="replace", start_new_session=True, **streams) as process:
        try:
            out, err = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            out, err = "", f"No answer in {seconds} seconds."
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def state_of(tpu: Slice) -> str | None:
    """Such as ACTIVE, or GONE. None if gcloud cannot say, as when this machine is offline."""
    answer = call(tpu.describe())
    return answer.stdout.strip() if not answer.returncode else GONE if GONE in answer.stderr else None
