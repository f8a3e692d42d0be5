"""TPUs on GKE, through xpk. The cluster restarts a workload that exits with 143, as a preempted run does."""

import dataclasses
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from transformer.launch import shipping
from transformer.launch.job import Job

from transformer.errors import RunError

TOOLS = ("xpk", "gcloud")
_SECONDS_TO_SAVE = 300  # When the cluster evicts a workload. A Spot VM that is taken back does not wait so long.


@dataclasses.dataclass(frozen=True)
class Options:
    cluster: str
    zone: str
    tpu_type: str
    project: str | None = None
    num_slices: int = 1
    image: str = "python:3.12"
    name: str | None = None
    max_restarts: int = 10
    checkout: str | None = None
    mounted: Sequence[str] = ()
    extra: Sequence[str] = ()


def describe(job: Job, options: Options) -> str:
    shipping.require_reachable(job, options.mounted)
    when = "SHIPMENT holds the checkout, the config and the scripts above:"
    return shipping.listing(_scripts(job), [(when, command) for command in _commands(job, options, "SHIPMENT")])


def launch(job: Job, options: Options) -> None:
    job.checked_configs(with_files=not options.mounted)
    with tempfile.TemporaryDirectory() as folder:
        shipping.pack(job, options.checkout, _scripts(job), Path(folder))
        for started, command in enumerate(_commands(job, options, folder)):
            if subprocess.run(command).returncode:
                raise RunError(f"xpk failed, with {started} workloads started. `xpk workload list` shows them.")


def _commands(job: Job, options: Options, shipment: str) -> list[list[str]]:
    """xpk pastes its command into YAML, and Kubernetes expands $(...) in that. So it only names a script."""
    flags = {
        "cluster": options.cluster,
        "project": options.project,
        "zone": options.zone,
        "tpu-type": options.tpu_type,
        "num-slices": options.num_slices,
        "base-docker-image": options.image,
        "script-dir": shipment,
        "max-restarts": options.max_restarts,
        "termination-grace-period-seconds": _SECONDS_TO_SAVE,
    }
    common = [f"--{flag}={value}" for flag, value in flags.items() if value is not None] + list(options.extra)
    return [
        ["xpk", "workload", "create", f"--workload={name}", *common, f"--command=exec bash run-{lane}.sh"]
        for lane, name in enumerate(job.names(options.name, len(job.lanes())))
    ]


def _scripts(job: Job) -> dict[str, str]:
    """Without `exec`, SIGTERM would not reach the trainer."""
    start = shipping.preamble() + "bash ../install.sh\nexec python -P -m transformer "
    return {"install.sh": shipping.install_script(job)} | {
        f"run-{lane}.sh": start + shlex.join([*arguments, "--distributed"]) + "\n"
        for lane, arguments in enumerate(job.lanes(shipping.CONFIG_FOLDER))
    }
