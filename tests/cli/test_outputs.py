"""An output replaces nothing that matters, keeps its mode, and leaves nothing behind."""

import json
import os
import signal
import stat
import subprocess
import sys
import time
import zipfile

import pytest

from tests.support.commands import call, refusal
from transformer import storage

LINES = "Ein Hund rennt über die Wiese.\nZwei Katzen schlafen im Korb.\n"
COMPARE = ["compare", "mine.de", "--reference=reference.de", "--format=csv"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sweep/run/translations").mkdir(parents=True)
    for name in ("mine.de", "reference.de", "sweep/sweep.json", "sweep/run/results.json"):
        (tmp_path / name).write_text(LINES)
    (tmp_path / "sweep/run/config.json").write_text(json.dumps({"format_version": 3}))
    before = os.umask(0o027)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("name", ["mine.de", "./sweep/../reference.de", "soft", "hard"])
def test_an_input_is_never_replaced(name, tmp_path):
    os.symlink("reference.de", "soft")
    os.link("reference.de", "hard")
    assert "also the input" in refusal(*COMPARE, f"--output={name}")
    assert (tmp_path / name).read_text() == LINES


def test_nor_is_an_archive_that_holds_one_or_standard_input(monkeypatch):
    with zipfile.ZipFile("texts.zip", "w") as archive:
        archive.writestr("a.en", "A dog.\n")
    assert "also the input" in refusal("translate", "--workdir=x", "--input=texts.zip/a.en", "--output=texts.zip")
    with open("mine.de") as redirected:
        monkeypatch.setattr(sys, "stdin", redirected)
        assert "also the input" in refusal("translate", "--workdir=x", "--output=mine.de")


@pytest.mark.parametrize(
    "command",
    [
        [*COMPARE, "--output=sweep/run/results.json"],
        [*COMPARE, "--output=sweep/run/metrics.jsonl"],
        [*COMPARE, "--output=sweep/sweep.json"],
        [*COMPARE, "--output=to-file"],
        [*COMPARE, "--page=to-folder/page.html"],
        ["translate", "--workdir=other", "--input=mine.de", "--output=sweep/run/translations/valid.txt"],
        ["attention", "--workdir=other", "--source=A dog.", "--output=sweep/run/code/0/page.html"],
        ["evaluate", "--workdir=other", "--data=toy:test", "--output=sweep/run/translations"],
        ["export", "--workdir=other", "--output=sweep/run/checkpoints/9"],
        ["export", "--workdir=sweep/run", "--output=elsewhere/9"],
    ],
)
def test_no_command_writes_over_a_part_of_a_run_or_a_sweep(command):
    os.symlink("sweep/run/config.json", "to-file")
    os.symlink("sweep/run/translations", "to-folder")
    os.symlink("../../elsewhere", "sweep/run/checkpoints")
    assert "belongs to the" in refusal(*command)


def test_other_names_in_a_workdir_and_the_same_names_elsewhere_are_free(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    outputs = ["sweep/run/table.csv", "sweep/table.csv", "results.json"]
    for _ in range(2):
        assert call(*COMPARE, *(f"--output={name}" for name in outputs)).status == 0
    assert all("mine.de" in (tmp_path / name).read_text() for name in outputs)
    assert "would replace the other" in refusal(*COMPARE, "--output=a.html", "--page=./a.html")


def test_a_replaced_file_keeps_its_mode_and_its_link_and_a_new_one_follows_the_umask(tmp_path):
    (tmp_path / "private").touch(0o600)
    os.symlink("private", "link")
    assert call(*COMPARE, "--output=link", "--output=new").status == 0
    assert (mode("private"), mode("new"), os.readlink("link")) == (0o600, 0o640, "private")
    assert (tmp_path / "private").read_text() == (tmp_path / "new").read_text()


def test_a_pipe_is_written_to_and_not_replaced():
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    storage.write_output("pipe", "table")
    assert os.read(reader, 99) == b"table"
    os.close(reader)


def test_a_new_folders_files_follow_the_umask_whatever_wrote_them():
    os.mkdir("empty", 0o700)
    for name in ("new", "empty"):
        with storage.new_folder(name) as folder:
            (folder / "weights").touch(0o600)
    assert [mode(name) for name in ("new", "new/weights", "empty")] == [0o750, 0o640, 0o700]


def test_the_next_write_removes_what_a_kill_left_and_not_what_is_being_written(tmp_path):
    program = (
        "from transformer import storage\n"
        "with storage.new_folder('exports/a') as folder:\n"
        "    (folder / 'weights').touch(); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        storage.write_output("exports/note", "")
        assert list(tmp_path.glob("exports/.*/*/weights"))
        writer.send_signal(signal.SIGKILL)
        writer.wait()
    with storage.new_folder("exports/a"):
        pass
    assert sorted(os.listdir("exports")) == ["a", "note"]


def test_what_another_host_is_writing_is_left_for_a_day(tmp_path):
    (theirs := tmp_path / ".partial-another-x").mkdir()
    (theirs / "lock").touch()
    for hours, stays in ((1, True), (25, False)):
        (theirs / "content").touch()
        os.utime(theirs / "content", (time.time() - 3600 * hours,) * 2)
        storage.write_output("note", "")
        assert theirs.exists() == stays
