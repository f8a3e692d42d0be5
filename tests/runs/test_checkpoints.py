import os
import shutil
import subprocess

import jax
import numpy as np
import pytest

import transformer
from tests.support.commands import PROGRAM, call, losses, refusal
from tests.support.configs import tiny_config, tiny_flags
from tests.support.models import weights_of
from transformer.runs.checkpoints import Checkpoints
from transformer.runs.migrations import FORMAT_VERSION


def weights(workdir, checkpoint, **options):
    return jax.device_get(weights_of(transformer.load(workdir, checkpoint=checkpoint, **options)))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("whole")
    transformer.train(tiny_config(), workdir)
    return workdir


def test_the_average_is_of_the_last_scheduled_saves(trained, capsys):
    expected = jax.tree.map(
        lambda *arrays: np.mean(arrays, axis=0), *(weights(trained, step) for step in (120, 180, 240))
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), weights(trained, "average"), expected)
    assert not capsys.readouterr().err
    jax.tree.map(
        np.testing.assert_array_equal, weights(trained, "average", average_last=9), weights(trained, "average")
    )
    assert "average_last is 9, but the number of checkpoints to average is 3" in capsys.readouterr().err


@pytest.mark.slow
def test_the_moving_average_is_that_of_every_step(tmp_path):
    transformer.train(tiny_config(optimizer__ema_decay=0.5, train__steps=3, train__checkpoint_every=1), tmp_path)
    steps = [weights(tmp_path, step) for step in (1, 2, 3)]
    expected = jax.tree.map(lambda *arrays: np.average(arrays, axis=0, weights=[1, 2, 4]), *steps)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), weights(tmp_path, "ema"), expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [("5", "pruned, or never saved. It has: 2, 4, 6"), ("ema", "ema_decay"), ("newest", "best, last")],
)
def test_a_checkpoint_that_is_not_there(whole, name, message):
    assert message in refusal("score", f"--workdir={whole}", "--data=toy:test", f"--checkpoint={name}")


def test_a_moved_workdir_translates_without_its_optimizer_and_is_not_changed(trained, translator, tmp_path):
    moved = shutil.copytree(trained, tmp_path / "moved", ignore=shutil.ignore_patterns("optimizer"))
    before = {file: file.stat().st_mtime_ns for file in moved.rglob("*")}
    assert transformer.load(moved).translate(["A cat hears a fox."]) == translator.translate(["A cat hears a fox."])
    assert {file: file.stat().st_mtime_ns for file in moved.rglob("*")} == before


@pytest.mark.parametrize("name", ["lr[0.1]", "back\\slash", "ü *?#%41 a|b:c", os.fsdecode(b"latin\xe9")])
@pytest.mark.slow
def test_any_legal_path_saves_prunes_resumes_and_opens(whole, tmp_path, name):
    for steps in (4, 6):
        transformer.train(tiny_config(train__steps=steps, decode__average_last=1), tmp_path / name)
    assert (os.listdir(tmp_path), sorted(os.listdir(tmp_path / name / "checkpoints"))) == ([name], ["4", "6"])
    jax.tree.map(np.testing.assert_array_equal, weights(tmp_path / name, "last"), weights(whole, "last"))


def test_a_name_that_a_bucket_would_take_for_a_pattern_is_refused_before_any_work():
    assert "wildcard" in refusal("train", *tiny_flags(), "--workdir=gs://bucket/lr[01]")


def test_nothing_is_pruned_for_a_checkpoint_that_does_not_open(whole, tmp_path, monkeypatch, capsys):
    async def merge_nothing(*arguments, **options):
        pass

    workdir = shutil.copytree(whole, tmp_path / "run")
    with monkeypatch.context() as patched:
        patched.setattr("orbax.checkpoint._src.serialization.ocdbt_utils.merge_ocdbt_per_process_files", merge_nothing)
        transformer.train(tiny_config(train__steps=10, decode__average_last=1), workdir)
    assert "all earlier checkpoints are kept" in capsys.readouterr().err
    jax.tree.map(np.testing.assert_array_equal, weights(workdir, "last"), weights(whole, "last"))


def test_a_checkpoint_that_is_pruned_while_it_is_read_is_not_called_damaged(whole, tmp_path, monkeypatch, capsys):
    workdir, restore = shutil.copytree(whole, tmp_path / "run"), Checkpoints.restore

    def prune_first(self, step, wanted):
        shutil.rmtree(workdir / "checkpoints/2", ignore_errors=True)
        return restore(self, step, wanted)

    monkeypatch.setattr(Checkpoints, "restore", prune_first)
    transformer.load(workdir, checkpoint="average", average_last=3)
    said = capsys.readouterr().err
    assert ("checkpoints/2 has just been pruned" in said, "damaged" in said) == (True, False)


def largest_file(checkpoint):
    return max((checkpoint / "parameters").glob("**/d/*"), key=lambda file: file.stat().st_size)


def flip_a_bit(checkpoint):
    for file in (checkpoint / "parameters").glob("**/d/*"):
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content)


DAMAGE = {
    "half-written": lambda checkpoint: checkpoint.rename(f"{checkpoint}.orbax-checkpoint-tmp"),
    "cut short": lambda checkpoint: os.truncate(largest_file(checkpoint), 100),
    "flipped bit": flip_a_bit,
    "no record": lambda checkpoint: shutil.rmtree(checkpoint / "record"),
}


@pytest.mark.parametrize(
    "damage",
    [pytest.param(one, marks=() if one in ("flipped bit", "half-written") else pytest.mark.slow) for one in DAMAGE],
)
def test_a_damaged_newest_checkpoint_is_set_aside_and_the_one_before_is_used(whole, tmp_path, damage):
    workdir = shutil.copytree(whole, tmp_path / "run")
    DAMAGE[damage](workdir / "checkpoints/6")
    jax.tree.map(np.testing.assert_array_equal, weights(workdir, "last"), weights(whole, 4))
    result = call("train", *tiny_flags(), f"--workdir={workdir}")
    assert f"{workdir}/checkpoints/6" in result.err
    assert "Resuming after step 4" in result.err
    assert len(list(workdir.glob("checkpoints/set-aside-6-*/parameters"))) == 1
    assert losses(workdir) == losses(whole)


def test_a_run_with_no_checkpoint_that_opens_is_not_restarted(whole, tmp_path):
    workdir = shutil.copytree(whole, tmp_path / "run")
    for checkpoint in (workdir / "checkpoints").iterdir():
        DAMAGE["cut short"](checkpoint)
    assert "No checkpoint" in refusal("train", *tiny_flags(), f"--workdir={workdir}")
    assert sorted(os.listdir(workdir / "checkpoints")) == ["2", "4", "6"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"d_ff": 32', '"d_ff": 48', "model.d_ff is 32 there and 48 here"),
        (f'"format_version": {FORMAT_VERSION}', '"format_version": 99', "Upgrade"),
        ('"seed": 0,', '"seed": 0', "not valid JSON"),
    ],
)
def test_a_config_that_does_not_belong_is_refused(whole, tmp_path, old, new, message):
    workdir = shutil.copytree(whole, tmp_path / "run")
    (workdir / "config.json").write_text((whole / "config.json").read_text().replace(old, new))
    with pytest.raises(transformer.UserError, match=message):
        transformer.load(workdir)


def test_another_vocabulary_is_refused(whole, language_model, tmp_path):
    workdir = shutil.copytree(whole, tmp_path / "run")
    shutil.copy(language_model / "vocabulary.model", workdir)
    with pytest.raises(transformer.UserError, match="the vocabulary's SHA-256"):
        transformer.load(workdir)


@pytest.mark.slow
@pytest.mark.parametrize("kilobytes", [700, 900])
def test_a_full_disk_stops_the_run_and_earlier_checkpoints_open(tmp_path, kilobytes):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs a mount namespace, for a small disk of its own")
    (tmp_path / "disk").mkdir()
    script = f'mount -t tmpfs -o size={kilobytes}k none disk && "$@"; status=$?; cp -r disk/run copy; exit $status'
    train = [*PROGRAM, "train", *tiny_flags(train__steps=99, decode__average_last=99), "--workdir=disk/run"]
    result = subprocess.run(
        [*unshare, "sh", "-c", script, "sh", *train], cwd=tmp_path, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 1
    assert "is full. Earlier checkpoints are intact" in result.stderr
    assert "ERROR:absl" not in result.stderr
    assert all(name.isdecimal() for name in os.listdir(tmp_path / "copy/checkpoints"))
    assert (tmp_path / "copy/metrics.jsonl").read_text().endswith("}\n")
    assert "Resuming after step" in call("train", *tiny_flags(train__steps=30), f"--workdir={tmp_path}/copy").err
