"""`import` and `save` share one way to write a workdir."""

import os
import shutil
import stat
import subprocess
import sys

import pytest

import transformer
from tests.runs.test_object_store import names_in, store  # noqa: F401
from tests.support.commands import PROGRAM, call, spawn
from tests.support.models import weights_of
from tests.support.published import write_model
from transformer.runs import saving
from transformer.runs.workdir import Workdir

# An import that stops before its last file, says so, and waits. Its heartbeat counts as silent at once.
PAUSED = """
import sys, transformer
from transformer.runs.workdir import Workdir
Workdir.write_config = lambda *_: (print(flush=True), input())
transformer.import_model(*sys.argv[1:])
"""
IMPATIENT = """
import sys, transformer
from transformer.runs import heartbeat
heartbeat._SILENCE_SECONDS = 0
transformer.import_model(*sys.argv[1:])
"""


def paused_import(*arguments, env=None):
    command = [sys.executable, "-c", PAUSED, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | (env or {}))


def test_a_save_keeps_out_of_a_folder_that_a_trainer_holds(translator, tmp_path):
    with (run := Workdir(tmp_path / "run")).locked():
        with pytest.raises(transformer.UserError, match="Another process"):
            translator.save(run.path)
        assert os.listdir(run.path) == [".lock"]


def test_a_run_that_has_taken_the_folder_since_the_first_check_is_kept(translator, trained, tmp_path):
    run = Workdir(shutil.copytree(trained, tmp_path / "run"))
    before = sorted(tmp_path.glob("run/**/[!.]*"))
    with pytest.raises(transformer.UserError, match="a workdir already"):
        saving.save_weights(run, translator.config, translator.tokenizer, weights_of(translator).items(), {}, {})
    assert sorted(tmp_path.glob("run/**/[!.]*")) == before


def test_an_interrupted_save_has_held_the_lock_and_removes_only_its_own_files(translator, tmp_path, monkeypatch):
    def interrupt(*_):
        with pytest.raises(transformer.UserError, match="Another process"), Workdir(tmp_path / "run").locked():
            pass
        (tmp_path / "run/notes.txt").touch()
        raise KeyboardInterrupt

    monkeypatch.setattr(Workdir, "write_config", interrupt)
    with pytest.raises(KeyboardInterrupt):
        translator.save(tmp_path / "run")
    assert os.listdir(tmp_path / "run") == ["notes.txt"]


@pytest.mark.slow
def test_after_a_kill_the_next_import_cleans_up_and_all_files_follow_the_umask(tmp_path):
    model, ours = write_model(tmp_path / "theirs", "t5"), tmp_path / "made/ours"
    command = ["import", f"--model={model}", f"--workdir={ours}"]
    with paused_import(model, ours) as first:
        first.stdout.readline()
        assert "Another process" in call(*command).err
        assert list(ours.glob(".*/*/checkpoints/0"))
        first.kill()
    before = os.umask(0o002)
    try:
        assert call(*command).status == 0
        assert call("export", f"--workdir={ours}", f"--output={tmp_path}/made/out", "--format=huggingface").status == 0
    finally:
        os.umask(before)
    assert not list(ours.glob(".*"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("made/*/**/*")} == {0o664, 0o775}


@pytest.mark.slow
def test_in_a_bucket_too(store, tmp_path):  # noqa: F811
    model, ours = write_model(tmp_path / "theirs", "t5"), "gs://bucket/ours"
    with paused_import(model, ours, env=store) as first:
        first.stdout.readline()
        assert "Another process" in spawn("import", f"--model={model}", f"--workdir={ours}", env=store, status=2).err
        assert names_in(store, "ours/checkpoints/0")
        first.kill()
    subprocess.run([sys.executable, "-c", IMPATIENT, model, ours], env=os.environ | store, check=True)
    assert spawn("translate", f"--workdir={ours}", stdin="A dog.\n", env=store).out.count("\n") == 1


@pytest.mark.slow
@pytest.mark.parametrize("kilobytes", [4, 40])
def test_a_full_disk_gets_one_message_and_is_left_empty(tmp_path, kilobytes):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs a mount namespace, for a small disk of its own")
    (tmp_path / "disk").mkdir()
    script = f'mount -t tmpfs -o size={kilobytes}k none disk && "$@"; ls -A disk'
    command = [*PROGRAM, "import", f"--model={write_model(tmp_path / 'theirs', 't5')}", "--workdir=disk/ours"]
    result = subprocess.run(
        [*unshare, "sh", "-c", script, "sh", *command], cwd=tmp_path, capture_output=True, text=True, timeout=600
    )
    message = f"Error: The disk that holds {tmp_path}/disk/ours is full. Free some space, or name another.\n"
    assert (result.stdout, result.stderr) == ("", message)
