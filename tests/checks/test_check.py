import json
import re
import signal

import jax
import pytest

from tests.support.commands import call, ended, job, refusal, spawn
from tests.support.wrong_kernels import loss_that_rounds_its_terms_apart
from transformer.checks import suite
from transformer.inference.programs import forget_all
from transformer.kernels import attention, dropout, loss, r_drop
from transformer.model import kv_cache
from transformer.training.state import StateLayout

ON_ANY_DEVICE = {"loss kernel", "R-Drop kernel", "attention kernel", "bfloat16 step", "resume", "cached decoding"}


@pytest.fixture
def only(monkeypatch):
    """Runs the command with just these checks."""
    every, handler = suite._checks, signal.getsignal(signal.SIGTERM)

    def run(names, *flags):
        monkeypatch.setattr(suite, "_checks", lambda *given: [one for one in every(*given) if one.name in names])
        monkeypatch.setattr(suite, "measure_speed", lambda dtype: None)
        return call("check", *flags)

    yield run
    signal.signal(signal.SIGTERM, handler)
    forget_all()


def failed(result):
    report = json.loads(result.out)
    assert (result.status, report["ok"]) == (1, False)
    return {check["name"]: check["detail"] for check in report["checks"] if not check["ok"]}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_kernels_pass(only, dtype):
    result = only(
        ["float32 products", *(f"{x} kernel" for x in ("loss", "R-Drop", "attention", "dropout"))], f"--dtype={dtype}"
    )
    assert result.status == 0, result
    assert len(re.findall(r"^ok .*error .*, tolerance", result.out, re.MULTILINE)) == 5
    assert f"jax {jax.__version__}" in result.out


def test_a_loss_that_rounds_its_terms_apart_fails_in_bfloat16(only, monkeypatch):
    monkeypatch.setattr(loss, "cross_entropy", loss_that_rounds_its_terms_apart)
    details = failed(only(["loss kernel", "dropout kernel"], "--dtype=bfloat16", "--json"))
    assert list(details) == ["loss kernel"]
    assert "train.fused_loss=false" in details["loss kernel"]


def refusing(*arguments):
    raise RuntimeError("no such kernel on this device")


@pytest.mark.parametrize(
    ("name", "owner", "function", "wrong", "words"),
    [
        ("attention kernel", attention, "_softmax", lambda z: jax.nn.softmax(1.01 * z), "model.attention=plain"),
        ("R-Drop kernel", r_drop, "r_drop_loss", refusing, "no such kernel on this device. train.fused_loss=false"),
        ("dropout kernel", dropout, "_mix", lambda bits: bits, "model.dropout=0"),
    ],
)
def test_a_wrong_kernel_fails_and_names_its_key(only, monkeypatch, name, owner, function, wrong, words):
    monkeypatch.setattr(owner, function, wrong)
    assert words in failed(only([name], "--dtype=float32", "--json"))[name]


@pytest.mark.slow
def test_a_resume_that_forgets_the_optimizer_and_a_cache_that_forgets_its_keys_fail(only, monkeypatch):
    filled_from = StateLayout.filled_from

    def forgetful(self, items):
        return filled_from(self, items | {"optimizer": jax.tree.map(lambda x: 0 * x, items["optimizer"])})

    monkeypatch.setattr(StateLayout, "filled_from", forgetful)
    monkeypatch.setattr(kv_cache, "_write_row", lambda keys, values, slots, k, v: (keys, values))
    forget_all()
    details = failed(only(["resume", "cached decoding"], "--json"))
    assert [detail.split()[0] for detail in details.values()] == ["error", "error"]


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "dtype"), [(1, "auto"), (8, "bfloat16")])
def test_everything_passes(devices, dtype):
    report = json.loads(spawn("check", "--json", f"--dtype={dtype}", devices=devices).out)
    names = {check["name"] for check in report["checks"] if check["ok"]}
    assert report["ok"]
    assert names >= ON_ANY_DEVICE
    assert ("sharded step" in names) == (report["devices"]["count"] > 1)
    assert report["speed"]["share_of_matrix_rate"] > 0


@pytest.mark.slow
def test_it_runs_in_a_job_and_under_a_launcher(tmp_path):
    with job("check", "--json") as processes:
        first, second = map(ended, processes)
    report = json.loads(first.out[first.out.index("{") :])
    assert (report["ok"], report["devices"]["processes"], "{" in second.out) == (True, 2, False)
    printed = spawn("launch", "local", "--check", "--processes=2", f"--workdir={tmp_path}").out
    assert re.findall(r"^(\w+) +(?:resume|sharded step) ", printed, re.MULTILINE) == ["ok", "ok"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("launcher", ["tpu", "xpk", "slurm"])
def test_every_launcher_starts_it(launcher):
    flags = ["--gpus=4"] if launcher == "slurm" else []
    result = call("launch", launcher, "--check", "--workdir=gs://bucket/checks", *flags, "--dry_run")
    assert "check --workdir=gs://bucket/checks --distributed" in result.out, result.err


def test_mistakes():
    assert "Did you mean bfloat16?" in refusal("check", "--dtype=bfloat")
    assert "Leave out --config" in refusal("launch", "local", "--check", "--config=base", "--workdir=x")
    assert "needs --config" in refusal("launch", "local", "--workdir=x")
