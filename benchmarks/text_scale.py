"""Preparing and reading running text, at 100M tokens and at 1B.

python benchmarks/text_scale.py TEXT [MILLIONS ...]

The documents are made of TEXT's lines, in random order. The vocabulary is learnt once beforehand, and is not timed.
"""

import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import Usage, measure

import transformer
from transformer.config.resolving import resolve
from transformer.corpora.documents import Format, open_documents
from transformer.training.inputs import prepared

A_FILE = 10_000_000  # Tokens.
SETTINGS = {"data.max_length": 512, "train.batch_tokens": 32_768}


def write_files(lines: list[str], tokens_a_line: float, numbers: range, folder: Path) -> None:
    for number in numbers:
        rng, left = random.Random(number), A_FILE / tokens_a_line
        with (folder / f"{number:05}.jsonl").open("w") as file:
            while left > 0:
                left -= (count := rng.randint(5, 200))
                print(json.dumps({"text": "".join(rng.choices(lines, k=count))}), file=file)


def overrides(folder: Path, cache: str) -> dict[str, object]:
    places = {
        "data.train": folder / "text",
        "data.cache": folder / cache,
        "data.vocabulary": folder / "vocabulary.model",
    }
    return SETTINGS | places


def preparing(folder: Path, cache: str, cores: list[int]) -> Usage:
    every = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    flags = (f"--config.{key}={value}" for key, value in overrides(folder, cache).items())
    usage = measure("-m", "transformer", "prepare", "--config=pretrain", *flags)
    os.sched_setaffinity(0, every)
    return usage


def tokens_a_second(folder: Path, cache: str, variant: str, steps: int) -> float:
    """From the millionth step on. The shards are the same for every task."""
    config = resolve(transformer.load_config(f"pretrain:{variant}", overrides(folder, cache)))
    loader, start = prepared(config).loader(config), time.monotonic()
    for step in range(steps):
        loader.batch(1_000_000 + step, np.arange(config.rows))
    return steps * config.train.batch_tokens / (time.monotonic() - start)


def main(text: str, *millions: str) -> None:
    lines = [
        line for one in open_documents(text, Format()) for part in one.passages() for line in part.text.splitlines(True)
    ]
    cores, files = sorted(os.sched_getaffinity(0)), 0
    with tempfile.TemporaryDirectory() as temporary:
        ((folder := Path(temporary)) / "text").mkdir()
        learning = {"data.train": text, "data.valid": "", "data.cache": folder / "first"}
        tokenizer = prepared(resolve(transformer.load_config("pretrain:span", learning))).tokenizer
        (folder / "vocabulary.model").write_bytes(tokenizer.files["vocabulary.model"])
        tokens_a_line = len(tokenizer.encode("".join(random.Random(0).choices(lines, k=20_000)))) / 20_000

        print(
            "| Tokens | Cores | `prepare` | Its memory | To the first batch | Its memory | Read: causal, span, masked |"
        )
        for size in map(int, millions or (100, 1000)):
            write_files(lines, tokens_a_line, range(files, files := size * 10**6 // A_FILE), folder / "text")
            for own in [cores[:1], cores] if size <= 100 else [cores]:
                made = preparing(folder, cache := f"{size}-{len(own)}", own)
                started = measure(__file__, "--first_batch", folder, cache)
                speeds = (
                    f"{tokens_a_second(folder, cache, one, 200) / 1e6:.1f}M" for one in ("causal", "span", "masked")
                )
                times = (f"{one.seconds:.1f} s | {one.gigabytes:.2f} GB" for one in (made, started))
                print(f"| {size}M | {len(own)} | {' | '.join(times)} | {', '.join(speeds)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "--first_batch":
        tokens_a_second(Path(sys.argv[2]), sys.argv[3], "causal", 1)
    else:
        main(*sys.argv[1:])
