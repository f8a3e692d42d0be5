"""One TPU slice, as gcloud's queued resources offer it, and the SSH key that reaches its VMs."""

import dataclasses
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformer.errors import UserError

GONE = "NOT_FOUND"
_KEY = "~/.ssh/google_compute_engine"


@dataclasses.dataclass(frozen=True)
class Slice:
    """Each method gives a command, so that a dry run prints the very ones that a real run uses."""

    name: str
    place: Sequence[str]  # The flags for the zone and the project.
    kind: Sequence[str]  # The flags for what to create.
    mark: str  # Kept as the slice's description, by which a later launch knows its own.

    def create(self) -> list[str]:
        node = [f"--node-id={self.name}", f"--description={self.mark}"]
        return self._gcloud("queued-resources", "create", self.name, *node, *self.kind)

    def describe(self, field: str = "state.state") -> list[str]:
        return self._gcloud("queued-resources", "describe", self.name, f"--format=value({field})")

    def describe_mark(self) -> list[str]:
        return self.describe("tpu.nodeSpec[0].node.description")

    def describe_node(self) -> list[str]:
        return self._gcloud("tpu-vm", "describe", self.name, "--format=value(state,health)")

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
    if answer.returncode:
        return GONE if GONE in answer.stderr else None
    return answer.stdout.strip()


def fault_of(tpu: Slice) -> str | None:
    """The node's state or health if it is a bad one, such as REPAIRING or TIMEOUT. The queued resource stays ACTIVE."""
    words = call(tpu.describe_node()).stdout.split()
    return next((word for word in words if word not in ("READY", "HEALTHY", "HEALTH_UNSPECIFIED")), None)


def require_usable_key() -> None:
    """gcloud refuses an agent that holds only other keys. With none it makes do, but cannot ask for a passphrase."""
    key, agent = Path(_KEY).expanduser(), call(["ssh-add", "-l"])
    agent_has_keys = agent.returncode == 0
    if not key.exists():
        if agent_has_keys:
            raise UserError(
                f"gcloud needs its key in ssh-agent, and has no key yet. Run: ssh-keygen -f {_KEY} && ssh-add {_KEY}"
            )
        return

    listed = call(["ssh-keygen", "-l", "-f", str(key)])
    if listed.returncode:
        raise UserError(f"gcloud's key cannot be read: {listed.stderr.strip()} Make another with: ssh-keygen -f {_KEY}")
    fingerprint = listed.stdout.split()[1]
    if agent_has_keys:
        if fingerprint not in agent.stdout:
            raise UserError(f"gcloud needs its key in ssh-agent to reach the workers. Run: ssh-add {_KEY}")
    elif call(["ssh-keygen", "-y", "-P", "", "-f", str(key)]).returncode:
        raise UserError(
            "gcloud's key does not open without a passphrase, so it must be in ssh-agent. "
            f'Run: eval "$(ssh-agent)" && ssh-add {_KEY}'
        )
