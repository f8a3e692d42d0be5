import json
import shutil
import signal
import sys

import pytest
from transformer.launch.tpu_slice import call

import transformer
from tests.support.commands import ended, free_port, losses, spawn, started, wait_until
from tests.support.configs import sweep_file
from tests.support.installing import ROOT, offline


@pytest.fixture
def cloud(tools, tmp_path):
    """The stand-in's folder, and the arguments and options of a launch from the user's own folder."""
    tools("gcloud", sys.executable, ROOT / "tests/support/gcloud.py")
    for name in ("cloud", "home"):
        (tmp_path / name).mkdir()
    shutil.copy(ROOT / "tests/support/own_modules.py", tmp_path / "home/mine.py")
    config = sweep_file(tmp_path / "home/my config.py", "[]", model__attention="mine:RelativeAttention")
    port = free_port()
    environment = offline(tmp_path) | {
        "STAND_IN": str(tmp_path / "cloud"),
        "JAX_COORDINATOR_PORT": str(port),
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
        "UV_PYTHON_PREFERENCE": "only-system",
    }
    flags = ["--zone=z", "--tpu_type=v5litepod-8", "--spot", "--name=slice", "--poll_seconds=1", "--yes"]
    arguments = ["launch", "tpu", f"--config={config}", f"--workdir={tmp_path}/shared/a $(run)", *flags]
    return tmp_path / "cloud", [*arguments, f"--mounted={tmp_path}/shared"], {"env": environment, "cwd": config.parent}


def calls(folder, action):
    return (folder / "calls").read_text().split().count(action)


def test_a_call_that_stalls_fails():
    answer = call(["sh", "-c", "sleep 600 & wait"], seconds=0.1)
    assert (answer.returncode != 0, "No answer" in answer.stderr) == (True, True)


@pytest.mark.slow
def test_a_preempted_slice_is_made_anew_and_finishes_the_model(cloud, tmp_path):
    folder, arguments, options = cloud
    run, note = tmp_path / "shared/a $(run)", 'it\'s "$(touch hacked)" `x`'
    (folder / "preempt").write_text(str(run / "checkpoints/200"))
    overrides = {"train.steps": 600, "train.checkpoint_every": 200, "model.options.note": note}
    result = spawn(*arguments, *(f"--config.{key}={value}" for key, value in overrides.items()), **options)

    assert "slice was preempted" in result.err
    assert (calls(folder, "create"), calls(folder, "delete"), (folder / "slice").exists()) == (2, 2, False)
    first, second = json.loads((run / "provenance.json").read_text())
    assert (first["from_step"], second["from_step"] >= 200, second["devices"]["processes"]) == (0, True, 2)
    assert list(losses(run)) == list(range(1, 601))
    assert any("Trained for 600 steps" in log.read_text() for log in run.glob("logs/*.log"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(options["cwd"])
        assert transformer.load(run, trust_code=True).config.model.options == {"note": note}


@pytest.mark.slow
def test_ctrl_c_saves_the_run_and_deletes_the_slice(cloud, tmp_path):
    folder, arguments, options = cloud
    run = tmp_path / "shared/a $(run)"
    with started(
        *arguments, "--config.train.steps=100000", "--config.train.checkpoint_every=100000", **options
    ) as launcher:
        wait_until(lambda: losses(run), launcher)
        launcher.send_signal(signal.SIGINT)
        ended(launcher, 130)
    assert (run / f"checkpoints/{max(losses(run))}").exists()
    assert not (folder / "slice").exists()


@pytest.mark.slow
def test_a_run_that_fails_is_not_restarted(cloud):
    folder, arguments, options = cloud
    result = spawn(*arguments, "--config.model.attention=mine:Missing", status=1, **options)
    assert "mine:Missing is not defined" in result.err
    assert (calls(folder, "create"), (folder / "slice").exists()) == (1, False)


@pytest.mark.slow
def test_a_slice_is_deleted_after_a_failure_unless_kept_and_no_other_command_takes_it_over(cloud):
    folder, arguments, options = cloud
    (folder / "fail").touch()
    assert "Connection refused" in spawn(*arguments, status=1, **options).err
    assert not (folder / "slice").exists()
    assert "costs money" in spawn(*arguments, "--keep", status=1, **options).err
    assert "exists already" in spawn(*arguments, "--config.seed=5", status=2, **options).err
    assert (folder / "slice").exists()
