"""What all launchers share, and `local`."""

import io
import json
import os
import re
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.commands import call, ended, losses, refusal, spawn, started, wait_until
from tests.support.configs import sweep_file, tiny_flags
from transformer import load_config
from transformer.config.loading import shipped_configs
from transformer.errors import UserError

AWKWARD = "a b 'c' \"d\" $(touch hacked) `touch hacked` ${HOME} 100%j {x}\nEND_OF_SCRIPT"
CLOUD = ["--config=multi30k", "--workdir=gs://bucket/run"]
TPU = ["--zone=z", "--tpu_type=v6e-8"]


@pytest.mark.parametrize("launcher", ["local", "tpu", "xpk", "slurm"])
def test_a_dry_run_needs_nothing_and_carries_every_override(launcher, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    monkeypatch.chdir(tmp_path)
    result = call(
        "launch", launcher, "--config=table3", "--sweep", "--workdir=gs://bucket/t", "--config.seed", "3", "--dry_run"
    )
    assert result.status == 0, result.err
    assert "sweep --workdir=gs://bucket/t --config=table3 --config.seed=3" in result.out
    assert ("--zone=<ZONE>" in result.out) == (launcher in ("tpu", "xpk"))
    assert [path.name for path in tmp_path.iterdir()] == ["tools"]


def shipped_variants():
    """Each config, and each variant that it offers in place of an unknown one."""
    for name in shipped_configs():
        yield name
        try:
            load_config(f"{name}:?")
        except UserError as error:
            if offered := re.search(r"Choose from: (.*)\.", str(error)):
                yield from (f"{name}:{variant}" for variant in offered[1].split(", "))


@pytest.mark.parametrize("launcher", ["tpu", "xpk"])
@pytest.mark.parametrize("config", list(shipped_variants()))
def test_every_shipped_config_launches(config, launcher, request):
    flags = ["--sweep"] if config.startswith(("table3", "methods")) else []
    if config.startswith(("finetune", "summarize")):  # They have no model or data of their own.
        parent = request.getfixturevalue("trained")
        flags = [f"--config.train.init_from={parent}", f"--mounted={parent}", "--config.data.train=gs://bucket/a.tsv"]
    if config.endswith((":grpo", ":minimum_risk")):  # Otherwise the corpus is opened, to see if it has targets.
        flags.append("--config.data.task=seq2seq")
    result = call("launch", launcher, f"--config={config}", "--workdir=gs://bucket/run", *flags, "--dry_run")
    assert result.status == 0, result.err


def test_parallel_deals_out_every_trial_once():
    command = ["launch", "local", "--config=table3", "--sweep", "--workdir=gs://bucket/t", "--dry_run"]
    for flag, lanes in (("--parallel", 20), ("--parallel=3", 3)):
        lines = call(*command, flag).out.splitlines()[:-1]
        names = [word for line in lines for word in shlex.split(line) if word.startswith("--trial=")]
        assert (len(lines), len(names), len(set(names))) == (lanes, 20, 20)
    assert "--array=0-19%3" in call("launch", "slurm", *command[2:], "--parallel=3").out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (CLOUD, "needs one launcher"),
        (["tpus", *CLOUD], "Did you mean tpu"),
        (["tpu", *CLOUD, "--yes"], "needs --zone and --tpu_type"),
        (["tpu", *CLOUD, *TPU, "--yes"], "needs `gcloud`"),
        (["xpk", *CLOUD, *TPU, "--cluster=c", "--yes"], "needs `xpk`"),
        (["slurm", *CLOUD, "--yes"], "needs `sbatch`"),
        (["tpu", *CLOUD, *TPU, "--workdir=here"], "workers cannot reach"),
        (["tpu", *CLOUD, *TPU, "--config.data.root=/data"], "data.train is /data/train"),
        (["xpk", *CLOUD, "--dry_run", "--config.data.valid=gs://b/v,./mine.tsv@2"], "mine.tsv, which the workers"),
        (["tpu", *CLOUD, *TPU, "--config.data.source_language=cs"], "multi30k/train, which the workers"),
        (["slurm", *CLOUD, "--nodes=2", "--workdir=/tmp/run"], "each node has its own"),
        (["tpu", *CLOUD, *TPU, "--config.data.train=./mine.tsv", "--mounted=."], "Write it in full"),
        (["slurm", *CLOUD, "--time=5"], "leaves no time"),
        (["slurm", *CLOUD, "--spot"], "no use for --spot"),
        (["tpu", *CLOUD, *TPU, "--name=My Run"], "small letters"),
        (["tpu", *CLOUD, "--zone=z", "--tpu_type=h100"], "v5litepod-16"),
        (["tpu", *CLOUD, *TPU, "--config.model.num_heads=3"], "does not divide"),
        (["local", *CLOUD, "--processes=0"], "1 or more"),
        (["local", *CLOUD, "--parallel"], "Add --sweep"),
        (["local", *CLOUD, "--sweep"], "no sweep"),
    ],
)
def test_what_cannot_work_is_refused(arguments, words):
    assert words in refusal("launch", *arguments)


@pytest.mark.parametrize(("typed", "starts"), [(None, False), ("\n", False), ("y\n", True)])
def test_nothing_that_costs_money_starts_unasked(typed, starts, tools, tmp_path, monkeypatch):
    tools("sbatch", "sh", "-c", f"touch {tmp_path}/started")
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed or "y\n"))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: typed is not None)
    assert call("launch", "slurm", *tiny_flags(), f"--workdir={tmp_path}/run").status == (0 if starts else 2)
    assert (tmp_path / "started").exists() == (tmp_path / "run").exists() == starts


@pytest.mark.parametrize("launcher", ["slurm", "xpk"])
def test_words_arrive_unchanged_through_the_scripts(launcher, tools, tmp_path, monkeypatch):
    """The scripts really run, up to the program that would train."""
    (here := tmp_path / "it's $(here)").mkdir()
    monkeypatch.chdir(here)
    config, workdir = sweep_file(here / "my $config.py", "[]"), here / "run 'one' $(touch hacked)"
    record = f"import json, os, sys; json.dump([os.listdir(), sys.argv], open('{tmp_path}/arrived', 'w'))"
    for program in ("srun", "python"):
        tools(program, sys.executable, "-c", record)
    tools("sbatch", "sh", "-c", "bash")
    tools("uv", "true")
    tools("gcloud", "false")
    as_xpk = "f = dict(a.split('=', 1) for a in sys.argv[3:]); os.chdir(f['--script-dir']); os.system(f['--command'])"
    tools("xpk", sys.executable, "-c", f"import os, sys; {as_xpk}")
    flags = [f"--config={config}", f"--workdir={workdir}", f"--config.model.options.note={AWKWARD}"]
    cluster = [*TPU, "--cluster=c"] * (launcher == "xpk")
    assert call("launch", launcher, *flags, *cluster, f"--mounted={tmp_path}", "--yes").status == 0
    files, arguments = json.loads((tmp_path / "arrived").read_text())
    assert set(flags[1:]) <= set(arguments)
    assert config.name in files
    assert not [*tmp_path.rglob("hacked")]


@pytest.mark.slow
def test_xpks_own_parser_accepts_the_command(tmp_path):
    python = os.environ.get("TRANSFORMER_TEST_XPK") or pytest.skip("needs xpk: `make test-all` installs it")
    flags = [*CLOUD, *TPU, "--cluster=c", "--project=p", "--num_slices=2", "--dry_run"]
    _, *words = shlex.split(call("launch", "xpk", *flags).out.splitlines()[-1])
    (tmp_path / "SHIPMENT").mkdir()
    # Only the parser: xpk's main would look for updates and report its use.
    program = (
        "import argparse; from xpk.parser.core import set_parser; set_parser(parser := argparse.ArgumentParser());"
        "a = parser.parse_args(); print(a.max_restarts, a.num_slices, a.tpu_type, a.command)"
    )
    parsed = subprocess.check_output([python, "-c", program, *words], cwd=tmp_path, text=True)
    assert parsed == "10 2 v6e-8 exec bash run-0.sh\n"


@pytest.mark.slow
def test_two_local_processes_train_together_and_ctrl_c_stops_both(tmp_path):
    command = [
        "launch",
        "local",
        "--processes=2",
        *tiny_flags(train__checkpoint_every=1000),
        f"--workdir={tmp_path}/run",
    ]
    with started(*command, "--config.train.steps=100000", start_new_session=True) as launcher:
        wait_until(lambda: losses(tmp_path / "run"), launcher)
        trainers = psutil.Process(launcher.pid).children()
        os.killpg(launcher.pid, signal.SIGINT)  # As a terminal does.
        ended(launcher, 130)
    assert [trainer.is_running() for trainer in trainers] == [False, False]
    assert (tmp_path / f"run/checkpoints/{max(losses(tmp_path / 'run'))}").exists()
    assert json.loads((tmp_path / "run/provenance.json").read_text())[0]["devices"]["processes"] == 2


@pytest.mark.slow
def test_local_runs_a_sweeps_trials_side_by_side(tmp_path):
    config = sweep_file(tmp_path / "config.py", "grid({'model.d_ff': [8, 16, 32]})")
    spawn("launch", "local", f"--config={config}", f"--workdir={tmp_path}/sweep", "--sweep", "--parallel=2")
    assert len([*tmp_path.glob("sweep/*/results.json")]) == 3


def test_a_trial_shares_a_lane_with_those_it_needs_and_follows_them(tmp_path):
    printed = call(
        "launch", "local", "--config=methods", f"--workdir={tmp_path}", "--sweep", "--parallel=3", "--dry_run"
    )
    lanes = [re.findall(r"--trial=(\S+)", line) for line in printed.out.splitlines() if "--trial" in line]
    assert lanes[0][:4] == ["base", "base-1", "base-2", "distillation"]
    assert len(lanes) == 3
    assert sorted(name for lane in lanes for name in lane) == sorted(
        t.name for t in load_config("methods").sweep.trials
    )
