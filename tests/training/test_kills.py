"""Real processes, really killed."""

import contextlib
import random
import signal
import subprocess
import time

import jax
import numpy as np
import pytest

import transformer
from tests.support.commands import call, ended, job, losses, metrics, refusal, spawn, started, wait_until
from tests.support.configs import tiny_config, tiny_flags
from tests.support.models import weights_of
from transformer.sharding.processes import HEARTBEAT_SECONDS


def command(workdir, **overrides):
    return ["train", *tiny_flags(**overrides), f"--workdir={workdir}"]


def test_a_killed_run_resumes_bit_for_bit(tmp_path):
    settings = {"train__steps": 40, "train__checkpoint_every": 4}
    transformer.train(tiny_config(**settings), tmp_path / "calm")
    with started(*command(tmp_path / "hit", **settings)) as process:
        wait_until(lambda: (tmp_path / "hit/checkpoints/4").exists(), process)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert len(metrics(tmp_path / "hit")) < 40
    assert "Resuming after step" in call(*command(tmp_path / "hit", **settings)).err
    assert losses(tmp_path / "hit") == losses(tmp_path / "calm")
    ends = (weights_of(transformer.load(tmp_path / name, checkpoint="last")) for name in ("hit", "calm"))
    jax.tree.map(np.testing.assert_array_equal, *ends)


@pytest.mark.slow
@pytest.mark.parametrize("kills", [3, 20])
def test_a_run_that_is_killed_again_and_again_equals_one_left_alone(tmp_path, kills):
    settings = {"train__steps": 15 * kills, "train__checkpoint_every": 3, "optimizer__ema_decay": 0.9}
    if kills > 3:
        settings |= {"optimizer__name": "muon", "data__valid": "holdout:8", "train__eval_every": 25}
    calm, hit, rng = tmp_path / "calm", tmp_path / "hit", random.Random(0)
    spawn(*command(calm, **settings))
    for index in range(kills):
        number, moment = [signal.SIGKILL, signal.SIGTERM][index % 2], ["save", "step", "start-up"][index % 3]
        goal = len(metrics(hit)) + rng.randint(1, 8)
        with started(*command(hit, **settings)) as process:
            if moment == "start-up":
                time.sleep(rng.uniform(0.5, 5))
            else:
                wait_until(lambda goal=goal: len(metrics(hit)) >= goal, process)
                if moment == "save":
                    wait_until(lambda: any(hit.glob("checkpoints/[0-9]*tmp*")), process)
                time.sleep(rng.uniform(0, 0.02))
            process.send_signal(number)
            process.communicate()
            assert process.returncode in (
                (-9,) if number == signal.SIGKILL else (143, -15)[: 1 + (moment == "start-up")]
            )
    spawn(*command(hit, **settings))

    def logged(workdir):
        return [
            {key: value for key, value in record.items() if key != "tokens_per_second"} for record in metrics(workdir)
        ]

    assert logged(hit) == logged(calm)
    for checkpoint in ("last", "ema", "average", "best"):
        runs = (weights_of(transformer.load(workdir, checkpoint=checkpoint)) for workdir in (hit, calm))
        jax.tree.map(np.testing.assert_array_equal, *runs)


@pytest.mark.slow
def test_a_second_trainer_is_refused_and_ctrl_c_saves(tmp_path):
    arguments = command(tmp_path, train__steps=10**6, train__checkpoint_every=10**6)
    with started(*arguments) as process:
        wait_until(lambda: metrics(tmp_path), process)
        assert "Another process is training" in refusal(*arguments)
        process.send_signal(signal.SIGINT)
        assert "the same command resumes" in ended(process, 130).err
    assert (tmp_path / "checkpoints" / str(metrics(tmp_path)[-1]["step"])).is_dir()


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_to_one_process_stops_both_at_the_same_step(tmp_path, number, status):
    with job(*command(tmp_path, train__steps=10**6, train__checkpoint_every=10**6)) as (first, second):
        wait_until(lambda: len(metrics(tmp_path)) > 3, first)
        second.send_signal(number)
        messages = [ended(process, status).err for process in (first, second)]
    assert all(f"Step {max(losses(tmp_path))} is saved" in message for message in messages)
    transformer.load(tmp_path, checkpoint=max(losses(tmp_path)))


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_process_dies_the_other_ends(tmp_path, victim):
    with job(*command(tmp_path, train__steps=10**6)) as processes:
        wait_until(lambda: len(metrics(tmp_path)) > 10, processes[0])
        processes[victim].kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            processes[1 - victim].communicate(timeout=4 * HEARTBEAT_SECONDS)
        assert processes[1 - victim].poll() not in (None, 0)
    transformer.load(tmp_path)
