"""A real Slurm, with one node, on loopback."""

import getpass
import json
import os
import shutil
import socket
import subprocess
import time

import pytest

from tests.support.commands import free_port, losses, spawn, wait_until
from tests.support.configs import sweep_file

SBATCH = shutil.which("sbatch")
CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
# How long a requeued job waits, which by default is two minutes.
AuthInfo=cred_expire=15
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=2
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def slurm(tools, tmp_path, monkeypatch):
    if not (SBATCH and shutil.which("slurmctld") and os.geteuid() == 0):
        pytest.skip("needs root and Debian's slurm-wlm")
    tools("sbatch", SBATCH)
    values = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser(), "folder": tmp_path}
    (tmp_path / "slurm.conf").write_text(CONFIGURATION.format(ports=[free_port(), free_port()], **values))
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    for name in ("state", "spool"):
        (tmp_path / name).mkdir()
    daemons = [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
    try:
        wait_until(lambda: "idle" in subprocess.getoutput("sinfo"), daemons[1])
        yield daemons[0]
    finally:
        subprocess.run(["scancel", "--partition=all"])
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()


@pytest.mark.slow
def test_an_array_job_runs_a_sweep_and_is_requeued_before_its_time_limit(slurm, tmp_path):
    long = {"train.steps": 1500, "train.checkpoint_every": 1500}
    config = sweep_file(tmp_path / "my config.py", f"trial('short') + trial('long', {long})")
    workdir, note = tmp_path / "it's 100%j $(here)", 'a "b" $(touch hacked)'
    flags = [
        "--sweep",
        "--gpus=0",
        "--time=60",
        f"--mounted={tmp_path}",
        f"--config.model.options.note={note}",
        "--yes",
    ]
    identifier = spawn("launch", "slurm", f"--config={config}", f"--workdir={workdir}", *flags).out.split()[-1]

    # The signal that --signal asks for, sent now to spare the hour.
    wait_until(lambda: losses(workdir / "long"), slurm)
    subprocess.run(["scancel", "--signal=TERM", f"{identifier}_1"], check=True)

    def is_over():
        time.sleep(1)
        return not subprocess.getoutput("squeue --noheader")

    wait_until(is_over, slurm)
    log = (workdir / f"logs/slurm-{identifier}_1.log").read_text()
    assert "Stopped by SIGTERM" in log
    assert "Resuming after step" in log
    assert list(losses(workdir / "long")) == list(range(1, 1501))
    assert len(json.loads((workdir / "short/provenance.json").read_text())) == 1
    assert json.loads((workdir / "short/config.json").read_text())["model"]["options"] == {"note": note}
