"""Measures the training text, for the keys that are left unset."""

import collections
import dataclasses
import itertools
import json
from pathlib import Path

import numpy as np
from jaxtyping import Int

from transformer.config.schema import Config
from transformer.console import progress_bar
from transformer.corpora.sentences import split
from transformer.data.cache import cached
from transformer.data.noise import Noise, noise_fingerprint
from transformer.data.splits import Splits
from transformer.data.tasks import make_task, task_fingerprint
from transformer.data.tokenising import chunks, tokenizer_for
from transformer.tokenizers.protocol import Tokenizer

_SAMPLED_SOURCES = 2000


def example_lengths(config: Config, splits: Splits, tokenizer: Tokenizer) -> Int[np.ndarray, "examples 2"]:
    """Of each source and target, before random noise."""
    data, dropped = dataclasses.replace(config.data, case_noise=0.0, copy_noise=0.0), collections.Counter[str]()

    def measure(folder: Path) -> None:
        task, rng, lengths = make_task(config), np.random.default_rng([data.seed, 0, 1]), []
        pairs = progress_bar("Measuring", Noise(data, 0)(splits.training_pairs(dropped)), unit=" pairs")
        for index, chunk in chunks(iter(pairs), dropped):
            examples = task(chunk, tokenizer_for(splits.corpora[index], tokenizer, data), rng)
            lengths.append(np.array([(len(one.source), len(one.target)) for one in examples], np.int32).reshape(-1, 2))
        if not sum(map(len, lengths)):
            raise splits.nothing_left(+dropped)
        np.save(folder / "lengths.npy", np.concatenate(lengths))

    depends_on = [splits.fingerprint, task_fingerprint(config, tokenizer), noise_fingerprint(data)]
    return np.load(cached(data.cache, "lengths", depends_on, measure) / "lengths.npy")


def source_shares(splits: Splits) -> dict[str, float]:
    """Of the first training sources: those that are one sentence, and those with more than plain spaces."""

    def measure(folder: Path) -> None:
        pairs = list(itertools.islice(splits.training_pairs(collections.Counter()), _SAMPLED_SOURCES))
        single = sum(len(split(pair[0], splits.corpora[index].languages.source)) == 1 for index, pair in pairs)
        spaced = sum(" ".join(source.split()) != source.strip(" ") for _, (source, _) in pairs)
        shares = {"single": single / (len(pairs) or 1), "spaced": spaced / (len(pairs) or 1)}
        (folder / "shares.json").write_text(json.dumps(shares))

    return json.loads(
        (cached(splits.config.cache, "sources", splits.fingerprint, measure) / "shares.json").read_bytes()
    )
