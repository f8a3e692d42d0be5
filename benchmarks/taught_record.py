"""The record's second row: two short runs of its model, each of which goes on to learn from both.

python benchmarks/taught_record.py FOLDER [KEY=VALUE ...]

Every run is a workdir in FOLDER, and gets the KEY=VALUE. Stop it at any time, and the same command resumes.
"""

import json
import sys
from pathlib import Path
from typing import Any

import transformer

SEEDS = (0, 1)
SHORT = {"train.r_drop": 0.0, "train.microbatches": 2}
TEACHER = SHORT | {"train.steps": 2000, "train.eval_every": 2000, "train.score_test": False}
STUDENT = SHORT | {
    "model.token_dropout": 0.0,
    "train.teacher_weight": 0.7,
    "train.steps": 125,
    "train.eval_every": 125,
    "optimizer.learning_rate": 1e-3,
    "optimizer.warmup_steps": 10,
}


def train(workdir: Path, overrides: dict[str, Any]) -> Path:
    results = transformer.train(transformer.load_config("multi30k:record", overrides), workdir)
    scores = {split: round(results[split]["token_bleu"], 2) for split in ("valid", "test") if split in results}
    print(workdir.name, json.dumps(scores), flush=True)
    return workdir


def lessons(seed: int, teachers: list[Path]) -> dict[str, Any]:
    return {"seed": seed, "train.init_from": teachers[seed], "train.teacher": ",".join(map(str, teachers))}


def main(folder: str, *flags: str) -> None:
    transformer.tune_process()
    runs, settings = Path(folder).absolute(), dict(flag.split("=", 1) for flag in flags)
    teachers = [train(runs / f"teacher-{seed}", TEACHER | settings | {"seed": seed}) for seed in SEEDS]
    for seed in SEEDS:
        train(runs / f"student-{seed}", STUDENT | settings | lessons(seed, teachers))


if __name__ == "__main__":
    main(*sys.argv[1:])
