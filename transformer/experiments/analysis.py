"""Where systems differ: by the length of the sentence, and sentence by sentence."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from sacrebleu.metrics import CHRF

from transformer.config.metrics import title_of
from transformer.evaluation.metrics import scorer_of
from transformer.runs.outputs import Outputs

_BUCKETS = 5
_SPACED_WORD_CHARACTERS = 12  # Where the mean "word" is longer, the script has no spaces.


def analyse(systems: Mapping[str, Outputs | None], metric: str) -> dict[str, Any] | None:
    """Of the systems that translated the first one's text. None if there are no translations."""
    if not (translated := {name: outputs for name, outputs in systems.items() if outputs}):
        return None
    references = next(iter(translated.values())).references
    same_text = {
        name: one.translations for name, one in translated.items() if one.references.streams == references.streams
    }
    # Runs of earlier releases kept no sources.
    references = next((one for name in same_text if (one := translated[name].references).sources), references)
    scorer, chrf, right = scorer_of(metric, references.language), CHRF(), references.of_each()
    unit, buckets = _buckets(list(references.sources or references.first))

    def describe(name: str, lines: list[str]) -> dict[str, Any]:
        return {
            "name": name,
            "lines": lines,
            "chrf": [round(chrf.sentence_score(*both).score, 1) for both in zip(lines, right, strict=True)],
            "by_length": [scorer.score([lines[i] for i in one], references.among(one)) for one in buckets.values()],
        }

    return {
        "metric": title_of(metric),
        "unit": f"{unit.capitalize()} in the {'source' if references.sources else 'reference'}",
        "buckets": {label: len(indices) for label, indices in buckets.items()},
        "sources": references.sources,
        "references": right,
        "systems": [describe(*system) for system in same_text.items()],
    }


def _buckets(texts: list[str]) -> tuple[str, dict[str, list[int]]]:
    """The unit of length, and ranges of it with about as many sentences each."""
    words, characters = np.array([len(text.split()) for text in texts]), np.array([len(text) for text in texts])
    has_spaces = characters.sum() <= _SPACED_WORD_CHARACTERS * words.sum()
    lengths = words if has_spaces else characters
    places = np.searchsorted(np.quantile(lengths, np.arange(1, _BUCKETS) / _BUCKETS), lengths)
    groups = [np.flatnonzero(places == place) for place in np.unique(places)]
    labels = ["–".join(map(str, sorted({lengths[group].min(), lengths[group].max()}))) for group in groups]
    buckets = {label: group.tolist() for label, group in zip(labels, groups, strict=True)}
    return "words" if has_spaces else "characters", buckets
