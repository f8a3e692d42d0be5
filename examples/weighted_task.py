"""A task of one's own: each pair, with more weight on its first target token, and sometimes a copy of the target.

transformer train --config=examples/weighted_task.py --workdir=workdirs/weighted --config.data.options.copies=0.2
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import transformer


def task(record: Mapping, tokenizer: Any, rng: np.random.Generator, options: Mapping) -> Iterator[transformer.Example]:
    (target,) = tokenizer.framed([record["target"]], "target")
    source, copy = tokenizer.framed([record["source"], record["target"]], "source")
    yield transformer.Example(source, target, weights=[options["first_weight"]] + [1] * (len(target) - 1))
    if rng.random() < options["copies"]:  # Copied text as a source (Currey et al. 2017).
        yield transformer.Example(copy, target, weights=0.5)


def get_config() -> ConfigDict:
    config = transformer.load_config("quickstart")
    config.data.task = "examples.weighted_task:task"
    config.data.options = {"first_weight": 2.0, "copies": 0.1}
    return config
