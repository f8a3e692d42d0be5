"""Preparation, restart, packing and loading at a tenth of WMT14's size and at all of it.

python benchmarks/data_scale.py CORPUS [CORPUS ...] [data.KEY=VALUE ...]

The pairs are made by joining random stretches of the given English-German corpora, to WMT's mean length.
"""

import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import measure

import transformer
from transformer.config.resolving import resolve
from transformer.corpora.corpus import open_corpus
from transformer.corpora.languages import Languages
from transformer.data.loader import Loader
from transformer.data.prepare import prepare

SIZES = (450_000, 4_500_000)
STEPS = 1000
SETTINGS = [argument for argument in sys.argv if argument.startswith("data.") and "=" in argument]


def write_corpus(names: list[str], size: int, folder: Path) -> None:
    corpora = [[(s.split(), t.split()) for s, t in open_corpus(name, Languages("en", "de"))] for name in names]
    rng = random.Random(0)
    with (folder / "train.en").open("w") as english, (folder / "train.de").open("w") as german:
        for _ in range(size):
            parts = [(rng.choice(rng.choice(corpora)), rng.uniform(0.4, 1)) for _ in range(rng.choice((1, 2, 2, 3, 4)))]
            for side, file in enumerate((english, german)):
                words = (word for pair, share in parts for word in pair[side][: 1 + int(share * len(pair[side]))])
                print(*words, file=file)


def overrides(folder: Path) -> dict[str, object]:
    return {
        "data.root": folder,
        "data.cache": folder / "cache",
        "data.train": "train",
        "data.valid": "",
        "data.test": "",
    } | dict(setting.split("=") for setting in SETTINGS)


def first_batch(folder: Path) -> Loader:
    """As a run resumed at the paper's last step does it."""
    config = resolve(transformer.load_config("base", overrides(folder)))
    data = prepare(config)
    loader = Loader.of(data.variants, config)
    loader.batch(100_000, np.arange(config.rows))
    return loader


def main(names: list[str]) -> None:
    print("| Pairs | `prepare` | Its peak memory | Second start to first batch | Rows full | Target tokens a second |")
    for size in SIZES:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            write_corpus(names, size, folder)
            flags = (f"--config.{key}={value}" for key, value in overrides(folder).items())
            preparing = measure("-m", "transformer", "prepare", "--config=base", *flags)
            restarting = measure(__file__, "--first_batch", folder, *SETTINGS)
            loader, start = first_batch(folder), time.process_time()
            tokens = sum((loader.batch(step + 1, np.arange(97)).target.segments > 0).sum() for step in range(STEPS))
            speed = tokens / (time.process_time() - start)
        print(
            f"| {size:,} | {preparing.seconds:.0f} s | {preparing.gigabytes:.2f} GB | {restarting.seconds:.1f} s "
            f"| {max(loader.fill):.1%} | {speed / 1e6:.1f}M |",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1] == "--first_batch":
        first_batch(Path(sys.argv[2]))
    else:
        main([argument for argument in sys.argv[1:] if argument not in SETTINGS])
