"""Slurm: one process for each GPU, and an array job for a sweep. The nodes must see this Python and this folder."""

import dataclasses
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from transformer.launch.job import Job, is_mounted

from transformer import storage
from transformer.console import log
from transformer.errors import RunError, UserError

TOOLS = ("sbatch",)
_OF_ONE_NODE = ("/tmp", "/var/tmp", "/dev/shm")

# Before the time limit, Slurm sends SIGTERM to the tasks but not to this script. They save and exit with 143.
_SCRIPT = """\
#!/bin/bash
cd {folder} || exit
export SRUN_CPUS_PER_TASK="${{SLURM_CPUS_PER_TASK:-1}}"
srun {command}
status=$?
if [ "$status" = 143 ] && [ "${{SLURM_RESTART_COUNT:-0}}" -lt {max_restarts} ]; then
  scontrol requeue {job_id}
fi
exit "$status"
"""


@dataclasses.dataclass(frozen=True)
class Options:
    nodes: int = 1
    gpus: int = 1
    cpus: int | None = None
    time: str | None = None
    partition: str | None = None
    account: str | None = None
    warning_seconds: int = 300
    name: str = "transformer"
    max_restarts: int = 10
    mounted: Sequence[str] = ()
    extra: Sequence[str] = ()


def describe(job: Job, options: Options) -> str:
    for flag, path in job.local_paths():
        if is_mounted(path, _OF_ONE_NODE) and not is_mounted(path, options.mounted):
            problem = (
                f"{flag} is {path}, and each node has its own such folder. If they share it, say so with --mounted."
            )
            if options.nodes > 1:
                raise UserError(problem)
            log.warning(problem)
    if options.time and _seconds(options.time) <= options.warning_seconds + 60:
        raise UserError(
            f"--time={options.time} leaves no time to train before --warning_seconds={options.warning_seconds}."
        )
    if job.is_sweep and (waiting := [one.name for one in job.trials if one.waits_for(job.trials)]):
        log.warning(
            f"The task of {'; '.join(waiting)} fails if the trials it needs have not finished. Then launch again."
        )
    return f"{shlex.join(_sbatch(job, options))} <<'END_OF_SCRIPT'\n{_script(job, options)}END_OF_SCRIPT"


def launch(job: Job, options: Options) -> None:
    job.checked_configs(with_files=True)
    _logs(job).mkdir(parents=True, exist_ok=True)
    if subprocess.run(_sbatch(job, options), input=_script(job, options), text=True).returncode:
        raise RunError("sbatch refused the job.")
    log.info(f"Its logs will be in {_logs(job)}.")


def _sbatch(job: Job, options: Options) -> list[str]:
    """Options go on the command line, since #SBATCH lines cannot quote every path."""
    flags = {
        "job-name": options.name,
        "array": _array(job) if job.is_sweep else None,
        "nodes": options.nodes,
        "ntasks-per-node": max(options.gpus, 1),
        # Not --gpus-per-task, which hides from each process the GPUs that it must talk to.
        "gres": f"gpu:{options.gpus}" if options.gpus else None,
        "cpus-per-task": options.cpus,
        "time": options.time,
        "partition": options.partition,
        "account": options.account,
        "signal": f"TERM@{options.warning_seconds}",
        "output": str(_logs(job)).replace("%", "%%") + ("/slurm-%A_%a.log" if job.is_sweep else "/slurm-%j.log"),
        "open-mode": "append",
    }
    return ["sbatch", *(f"--{flag}={v}" for flag, v in flags.items() if v is not None), "--requeue", *options.extra]


def _array(job: Job) -> str:
    numbers = [trial.number for trial in job.trials]
    tasks = ",".join(map(str, numbers)) if job.chosen else f"0-{numbers[-1]}"
    return f"{tasks}%{job.parallel}" if job.parallel else tasks


def _script(job: Job, options: Options) -> str:
    command = shlex.join([sys.executable, "-P", "-m", "transformer", *job.arguments()])
    if options.nodes * max(options.gpus, 1) > 1:
        command += " --distributed"
    if job.is_sweep:
        command += ' --trial="$SLURM_ARRAY_TASK_ID"'
    return _SCRIPT.format(
        folder=shlex.quote(str(Path.cwd())),
        command=command,
        max_restarts=options.max_restarts,
        # The last task of an array has the whole array's id.
        job_id='"${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"' if job.is_sweep else '"$SLURM_JOB_ID"',
    )


def _logs(job: Job) -> Path:
    """Slurm writes only to a disk."""
    folder = (Path.cwd() if storage.is_remote(job.workdir) else Path(job.workdir)) / "logs"
    if "\\" in str(folder):
        raise UserError(f"Slurm cannot write logs to {folder}, because of its backslash. Name another --workdir.")
    return folder


def _seconds(time: str) -> int:
    """M, M:S, H:M:S, D-H, D-H:M or D-H:M:S, as sbatch reads them."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time):
        raise UserError(f"--time is {time!r}. Give it as Slurm takes it, such as 90, 4:00:00 or 2-12.")
    days, _, rest = time.rpartition("-")
    parts = list(map(int, rest.split(":")))
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
