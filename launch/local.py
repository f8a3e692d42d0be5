"""Several processes on this machine. They share out its cores, and its NVIDIA GPUs if it has any."""

import dataclasses
import os
import shlex
import shutil
import socket
import subprocess
import time
from collections.abc import Sequence
from typing import Any

from transformer.launch.job import Job

from transformer.errors import RunError, Stopped, UserError
from transformer.experiments.children import STOPPED, Children, status_of

TOOLS = ()
_GRACE_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class Options:
    processes: int = 1


def describe(job: Job, options: Options) -> str:
    lanes = _commands(job, options, ["<PORT>"] * len(job.lanes()))
    return "\n".join(shlex.join(["transformer", *command]) + " &" for lane in lanes for command in lane) + "\nwait"


def launch(job: Job, options: Options) -> None:
    job.checked_configs(with_files=True)
    lanes = _commands(job, options, [_free_port() for _ in job.lanes()])
    commands, gpus = [command for lane in lanes for command in lane], _gpus()
    if len(gpus) % len(commands):
        raise UserError(
            f"{len(commands)} processes cannot share {len(gpus)} GPUs evenly. "
            "Change --processes or --parallel, or choose GPUs with CUDA_VISIBLE_DEVICES."
        )
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    with Children() as children:
        processes = []
        for index, command in enumerate(commands):
            own_gpus, own_cores = (_share(things, index, len(commands)) for things in (gpus, cores))
            environment = {"CUDA_VISIBLE_DEVICES": ",".join(own_gpus)} if gpus else {}
            processes.append(children.start(command, environment, own_cores))
        _wait([processes[first : first + options.processes] for first in range(0, len(processes), options.processes)])
        statuses = list(map(status_of, processes))
    if stop_signal := children.stop_signal or next((status - 128 for status in statuses if status in STOPPED), 0):
        raise Stopped(stop_signal, "The same command resumes.")
    if any(statuses):
        raise (UserError if 2 in statuses else RunError)(f"The processes ended with the statuses {statuses}.")


def _commands(job: Job, options: Options, ports: Sequence[object]) -> list[list[list[str]]]:
    def joining(port: object, index: int) -> list[str]:
        flags = [f"--coordinator_address=127.0.0.1:{port}", f"--num_processes={options.processes}"]
        return [*flags, f"--process_id={index}"] if options.processes > 1 else []

    return [
        [[*lane, *joining(port, index)] for index in range(options.processes)]
        for lane, port in zip(job.lanes(), ports, strict=True)
    ]


def _wait(lanes: list[list["subprocess.Popen[bytes]"]]) -> None:
    """When a process fails, those that train with it would wait minutes for it. They get a few seconds."""
    deadlines: dict[int, float] = {}
    while any(process.poll() is None for lane in lanes for process in lane):
        time.sleep(0.1)
        for index, lane in enumerate(lanes):
            if any(process.poll() for process in lane):
                deadlines.setdefault(index, time.monotonic() + _GRACE_SECONDS)
            for process in lane if time.monotonic() > deadlines.get(index, float("inf")) else ():
                process.kill()


def _share(things: list[Any], index: int, count: int) -> list[Any]:
    """Nothing, if there are too few to go round."""
    size = len(things) // count
    return things[index * size : (index + 1) * size]


def _gpus() -> list[str]:
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "" if listed.returncode else listed.stdout)
    return visible.replace(",", " ").split()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
