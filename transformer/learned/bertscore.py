"""BERTScore (Zhang et al. 2020): the F1 of matching each token with the most similar one of the other text."""

import functools
import re
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from transformer.data.batch import Sequences
from transformer.evaluation.references import References
from transformer.evaluation.scorers import OfSentences
from transformer.learned.encoder import Encoder, Remembered, Vectors
from transformer.model.blocks import Activations
from transformer.pretrained.hub import Repository

# The layers that its authors chose on WMT16.
_LAYERS = {
    "bert-base-uncased": 9,
    "bert-large-uncased": 18,
    "bert-base-multilingual-cased": 9,
    "bert-base-chinese": 8,
    "distilroberta-base": 5,
    "roberta-base": 10,
    "roberta-large": 17,
    "roberta-large-mnli": 19,
    "xlm-roberta-base": 9,
    "xlm-roberta-large": 17,
}


@functools.lru_cache(3)  # A metric, a utility and a reward.
def scorer(name: str) -> OfSentences:
    """MODEL, or MODEL@LAYER."""
    model, layer = named.groups() if (named := re.fullmatch(r"(.+)@(\d+)", name)) else (name, None)
    encoder = Encoder(Repository(model), int(layer) if layer else _LAYERS.get(model.rstrip("/").rpartition("/")[2]))
    space = " " * (encoder.family.model_type == "roberta")  # So that the first word is spelt like any other.
    known = Remembered(
        "BERTScore", lambda texts: encoder.vectors([text and space + text for text in texts], Partial(_unit_vectors))
    )

    def values(hypotheses: Sequence[str], references: References) -> np.ndarray:
        rows = [
            [text.strip() for text in (given, *right)]
            for given, right in zip(hypotheses, references.of_each(), strict=True)
        ]
        each = (row for chunk in known.of_rows(rows) for row in chunk)
        return np.array([100 * max(f1(given, one) for one in right) for given, *right in each])

    return OfSentences(
        values, signature=lambda _: f"model:{model}|layer:{encoder.layers}|idf:no|rescaled:no", forget=known.forget
    )


def f1(hypothesis: Vectors, reference: Vectors) -> float:
    """The special token at each end may be a match, but seeks none."""
    if min(len(hypothesis), len(reference)) <= 2:
        return 0.0
    cosines = hypothesis @ reference.T
    precision, recall = cosines[1:-1].max(axis=1).mean(), cosines[:, 1:-1].max(axis=0).mean()
    return float(2 * precision * recall / (precision + recall))


def _unit_vectors(outputs: list[Activations], source: Sequences) -> Activations:
    return outputs[-1] / jnp.linalg.norm(outputs[-1], axis=-1, keepdims=True)
