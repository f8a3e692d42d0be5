"""The record's second row: each seed goes on to learn from both, on the 29,000 pairs and text made of them.

python benchmarks/taught_record.py FOLDER [KEY=VALUE ...]

Every run is a workdir in FOLDER, and gets the KEY=VALUE. Stop it at any time, and the same command resumes.
"""

import json
import sys
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import transformer
from transformer.data.corpus import open_corpus
from transformer.data.languages import Languages
from transformer.storage import write_output

RECIPE = "multi30k:record"
SEEDS = (0, 1)
BACK_TRANSLATIONS = 3
BACKWARD = {
    "data.source_language": "de",
    "data.target_language": "en",
    "train.r_drop": 0.0,
    "train.steps": 1300,
    "train.eval_every": 1300,
    "train.score_test": False,
}
STUDENT = {
    "model.token_dropout": 0.0,
    "train.r_drop": 0.0,
    "train.teacher_weight": 0.7,
    "train.steps": 1740,
    "optimizer.learning_rate": 3e-3,
    "optimizer.warmup_steps": 50,
}


def train(workdir: Path, overrides: dict[str, Any]) -> Path:
    results = transformer.train(transformer.load_config(RECIPE, overrides), workdir)
    scores = {split: round(results[split]["token_bleu"], 2) for split in ("valid", "test") if split in results}
    print(workdir.name, json.dumps(scores), flush=True)
    return workdir


def synthesise(file: Path, teachers: list[Path], backward: Path, data: ConfigDict) -> None:
    """The teachers' German for each English sentence, and sampled English for each German one."""
    english, german = zip(*open_corpus(data.train, Languages("en", "de"), data.root).as_written(), strict=True)
    pairs = list(zip(english, transformer.load(teachers).translate(english), strict=True))
    sampler = transformer.load(backward)
    for seed in range(BACK_TRANSLATIONS):
        pairs += zip(
            sampler.translate(german, strategy="sample", top_k=10, temperature=0.8, seed=seed), german, strict=True
        )
    write_output(file, "".join(json.dumps({"en": en, "de": de}) + "\n" for en, de in pairs))


def teach(workdir: Path, seed: int, teachers: list[Path], corpora: str, settings: dict[str, str]) -> None:
    lessons = {
        "seed": seed,
        "train.init_from": teachers[seed],
        "train.teacher": ",".join(map(str, teachers)),
        "data.train": corpora,
    }
    train(workdir, STUDENT | settings | lessons)


def main(folder: str, *flags: str) -> None:
    transformer.tune_process()
    runs, settings = Path(folder).absolute(), dict(flag.split("=", 1) for flag in flags)
    teachers = [train(runs / f"record-{seed}", settings | {"seed": seed}) for seed in SEEDS]
    data, synthetic = transformer.load_config(RECIPE, settings).data, runs / "synthetic.jsonl"
    if not synthetic.exists():
        synthesise(synthetic, teachers, train(runs / "backward", BACKWARD | settings), data)
    for seed in SEEDS:
        teach(runs / f"student-{seed}", seed, teachers, f"{data.train},{synthetic}", settings)


if __name__ == "__main__":
    main(*sys.argv[1:])
