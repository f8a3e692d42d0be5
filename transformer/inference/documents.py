"""Scores running text of any length: every token once, in windows that do not overlap."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from transformer.config.schema import Config
from transformer.corpora.passages import of_texts, passages
from transformer.data.batch import Example, Examples
from transformer.data.pretraining import window_examples, window_length
from transformer.data.shards import encoded
from transformer.inference import scoring
from transformer.inference.ensemble import Ensemble
from transformer.tokenizers.protocol import Tokenizer


class Measured(NamedTuple):
    """Unknown tokens have no weight."""

    log_probability: float
    weight: int  # How many tokens were predicted.
    unknown: int
    length: int  # The document's tokens.


def measure_documents(
    texts: Sequence[str], lines: Sequence[int], ensemble: Ensemble, tokenizer: Tokenizer, config: Config, with_end: bool
) -> list[Measured]:
    """The task's noise follows from `data.seed` and the document's number, so it is the same in every validation."""
    cut = [list(passages(of_texts([text]))) for text in texts]
    ids = iter(encoded([passage for document in cut for passage in document], tokenizer))
    width, examples, starts, sizes = window_length(config, tokenizer), list[Example](), list[int](), []
    for document, line in zip(cut, lines, strict=True):
        own = itertools.chain.from_iterable(itertools.islice(ids, len(document)))
        tokens, before = np.array([tokenizer.eos, *own, *[tokenizer.eos] * with_end]), len(examples)
        for first in range(1, len(tokens), width):
            rng = np.random.default_rng([config.data.seed, line, first])
            made = window_examples(tokens[first : first + width], int(tokens[first - 1]), tokenizer, rng, config)
            examples += made[0]
            starts += made[1]
        sizes.append((len(examples) - before, tokenizer.count_unknown(tokens[1:].tolist()), len(tokens) - 1))

    unknown = -1 if tokenizer.unknown == tokenizer.eos else tokenizer.unknown
    examples = [one._replace(weights=(np.array(one.target) != unknown) * np.asarray(one.weights)) for one in examples]
    joined = Examples.of(examples, np.array(starts), with_values=True)
    totals = iter(scoring.log_probabilities(ensemble, joined).tolist() if examples else [])
    weights = (int(np.sum(one.weights)) for one in examples)
    return [
        Measured(math.fsum(itertools.islice(totals, count)), sum(itertools.islice(weights, count)), *others)
        for count, *others in sizes
    ]
