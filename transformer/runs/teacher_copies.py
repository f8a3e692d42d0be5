"""A student keeps the weights that teach it, so that its teachers may train on, move or go."""

import dataclasses

from transformer import storage
from transformer.config.fields import listed_runs
from transformer.config.schema import Config
from transformer.runs import resume
from transformer.runs.checkpoints import finished_steps
from transformer.runs.teachers import Teacher, teachers_of
from transformer.runs.workdir import Workdir
from transformer.sharding import processes


def with_kept_teachers(config: Config, student: Workdir) -> Config:
    """For a run that has begun. Teachers that it names anew are read where they are, to see if they are the same."""
    is_kept = config.train.teacher == student.read_config().train.teacher and _has_copies(config, student)
    return _reading_copies(config, student) if is_kept else config


def keep_teachers(config: Config, student: Workdir) -> Config:
    """Makes the copies that the student lacks, and returns a config that reads them. Every process must call it."""
    if processes.is_leader():
        teachers, has_begun = teachers_of(config), bool(finished_steps(student))
        if has_begun:
            fingerprint = ", ".join(one.fingerprint() for one in teachers) or None
            resume.require_same_teachers(student.read_config(), fingerprint, student)
        if not (has_begun and _has_copies(config, student)):
            storage.remove(student.teacher_copies)
            for teacher, copy in zip(teachers, _copies(config, student), strict=True):
                _copy(teacher, copy)
    processes.wait_for_all()
    return _reading_copies(config, student)


def _copies(config: Config, student: Workdir) -> list[Workdir]:
    return [Workdir(student.teacher_copies / str(n)) for n, _ in enumerate(listed_runs(config.train.teacher))]


def _has_copies(config: Config, student: Workdir) -> bool:
    return all(copy.config_file.exists() for copy in _copies(config, student))


def _reading_copies(config: Config, student: Workdir) -> Config:
    train = dataclasses.replace(config.train, teacher_copies=tuple(map(str, _copies(config, student))))
    return dataclasses.replace(config, train=train)


def _copy(teacher: Teacher, copy: Workdir) -> None:
    """A workdir with only the checkpoints that teach. Its config.json comes last, and shows that it is whole."""
    while not _copy_checkpoints(teacher, copy):
        storage.remove(copy.checkpoints)
    copy.write_tokenizer(teacher.tokenizer)
    if teacher.workdir.shared_weights.exists():
        storage.copy(teacher.workdir.shared_weights, copy.shared_weights)
    for entry in (teacher.workdir.code, teacher.workdir.provenance_file):
        if entry.exists():
            storage.copy(entry, copy.path / entry.name)
    copy.write_config(teacher.config)


def _copy_checkpoints(teacher: Teacher, copy: Workdir) -> bool:
    """False if the teacher, which may be training, has pruned one meanwhile."""
    steps, unused = teacher.steps(), ("optimizer", "reference", "parameters" if teacher.checkpoint == "ema" else "ema")
    try:
        for step in map(str, steps):
            for item in storage.listing(teacher.workdir.checkpoints / step):
                if item.name not in unused:
                    storage.copy(item, copy.checkpoints / step / item.name)
    except FileNotFoundError:
        if _has_all(teacher, steps):
            raise
    return _has_all(teacher, steps)


def _has_all(teacher: Teacher, steps: list[int]) -> bool:
    return set(steps) <= set(finished_steps(teacher.workdir))
