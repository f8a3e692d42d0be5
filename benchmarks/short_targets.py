"""A step with 512-token sources and 32-token targets, beside one with equal rows, in `base`'s shape.

python benchmarks/short_targets.py CORPUS SOURCE_COLUMN TARGET_COLUMN
"""

import functools
import statistics
import sys
from collections.abc import Iterator

from measuring import alternate
from train_speed import SHAPES, ours

import transformer
from transformer.config.resolving import resolve
from transformer.config.schema import Config


def steps(config: Config) -> Iterator[float]:
    return (1.0 for _ in ours(config, 1))


if __name__ == "__main__":
    settings = dict(zip(("data.train", "data.source_language", "data.target_language"), sys.argv[1:], strict=True))
    settings |= {f"model.{key}": value for key, value in SHAPES["base"].items()}
    settings |= {"data.valid": "", "data.test": "", "data.vocab_size": 16_000, "data.max_length": 512}
    settings |= {"data.truncate": True, "train.batch_tokens": 2048}
    configs = {n: resolve(transformer.load_config("base", settings | {"data.target_max_length": n})) for n in (32, 512)}
    short, equal = alternate({str(n): functools.partial(steps, one) for n, one in configs.items()}, rounds=5).values()
    ratios = [one / other for one, other in zip(short.rates, equal.rates, strict=True)]
    print(f"{statistics.median(ratios):.2f}× as fast ({min(ratios):.2f} to {max(ratios):.2f})")
