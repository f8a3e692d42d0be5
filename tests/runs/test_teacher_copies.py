import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import transformer
from tests.runs.test_object_store import store  # noqa: F401
from tests.support.commands import call, ended, job, losses, refusal, spawn
from tests.support.configs import tiny_config, tiny_flags
from transformer import storage
from transformer.runs import teacher_copies
from transformer.runs.checkpoints import finished_steps
from transformer.runs.teachers import Teacher
from transformer.runs.workdir import Workdir


def student(teacher, steps, workdir):
    return ["train", *tiny_flags(train__teacher=teacher, train__steps=steps), f"--workdir={workdir}"]


def test_a_checkpoint_that_is_pruned_while_it_is_copied_gives_way_to_the_next(trained, tmp_path, monkeypatch):
    run, copy, plain = Workdir(shutil.copytree(trained, tmp_path / "run")), Workdir(tmp_path / "copy"), storage.copy

    def pruning(source, destination):
        plain(source, destination)
        storage.remove(run.checkpoints / "240")

    monkeypatch.setattr(storage, "copy", pruning)
    teacher_copies._copy(Teacher("run", run, "last", run.read_config(), run.read_tokenizer()), copy)
    assert finished_steps(copy) == [180]
    files = [file for file in tmp_path.glob("copy/checkpoints/180/*/**/*") if file.is_file()]
    assert {file.relative_to(copy.checkpoints).parts[1] for file in files} == {"parameters", "record"}
    assert all(file.stat().st_nlink == 2 for file in files)


@pytest.mark.parametrize("saved", ["format-1/workdir", "format-2-kinds/imported"])
def test_the_copy_of_an_old_or_imported_teacher_is_the_same_teacher(saved, tmp_path):
    def teacher_in(run):
        return Teacher("run", run, "last", run.read_config(), run.read_tokenizer())

    teacher_copies._copy(original := teacher_in(Workdir(Path(__file__).parent / saved)), Workdir(tmp_path))
    copy = teacher_in(Workdir(tmp_path))
    assert (copy.config, copy.fingerprint()) == (original.config, original.fingerprint())
    assert copy.tokenizer.sha256 == original.tokenizer.sha256


@pytest.mark.slow
def test_a_student_resumes_as_if_never_stopped_after_its_teacher_has_trained_on_or_gone(tmp_path):
    teacher, settings = tmp_path / "teacher", {"decode__average_last": 2, "optimizer__ema_decay": 0.5}
    transformer.train(tiny_config(**settings), teacher)
    teachers = f"{teacher}@average,{teacher}@ema"
    assert call(*student(teachers, 4, tmp_path / "whole")).status == 0
    assert call(*student(teachers, 2, tmp_path / "parts")).status == 0
    transformer.train(tiny_config(train__steps=12, **settings), teacher)
    assert not (teacher / "checkpoints/6").exists()
    assert "does not name the weights" in refusal(*student(teacher, 3, tmp_path / "parts"))
    assert call(*student(teachers, 3, tmp_path / "parts")).status == 0
    shutil.rmtree(teacher)
    assert call(*student(teachers, 4, (tmp_path / "parts").rename(tmp_path / "moved"))).status == 0
    assert losses(tmp_path / "moved") == losses(tmp_path / "whole")


@pytest.mark.slow
def test_a_student_without_copies_makes_them_when_it_resumes(tmp_path):
    teacher, run = tmp_path / "teacher", tmp_path / "student"
    transformer.train(tiny_config(), teacher)
    assert call(*student(teacher, 2, run)).status == 0
    shutil.rmtree(run / "teacher-copies")
    transformer.train(tiny_config(train__steps=8), teacher)
    assert "add its @STEP" in refusal(*student(teacher, 3, run))
    assert call(*student(f"{teacher}@6", 3, run)).status == 0
    shutil.rmtree(teacher)
    assert call(*student(f"{teacher}@6", 4, run)).status == 0


@pytest.mark.slow
def test_on_two_processes(trained, tmp_path):
    teacher = shutil.copytree(trained, tmp_path / "teacher")
    for steps in (2, 3):
        with job(*student(teacher, steps, tmp_path / "student")) as hosts:
            for host in hosts:
                ended(host)
        shutil.rmtree(teacher, ignore_errors=True)
    assert list(losses(tmp_path / "student")) == [1, 2, 3]


@pytest.mark.slow
def test_in_a_bucket_with_one_teacher_there_and_one_on_a_disk(store, trained, tmp_path):  # noqa: F811
    def in_python(statement):
        program = f"from transformer.storage import copy, locate, remove; {statement}"
        subprocess.run([sys.executable, "-c", program], env=os.environ | store, check=True)

    local, run = shutil.copytree(trained, tmp_path / "teacher"), "gs://bucket/student"
    teachers = f"gs://bucket/teacher@last,{local}@last"
    in_python(f"copy(locate('{local}'), locate('gs://bucket/teacher'))")
    spawn(*student(teachers, 1, run), env=store)
    in_python(f"remove(locate('gs://bucket/teacher/checkpoints')); remove(locate('{local}'))")
    assert "Resuming after step 1" in spawn(*student(teachers, 2, run), env=store).err
