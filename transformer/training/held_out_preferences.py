"""Measures a preference objective on the validation set."""

import collections
import functools
import math
from collections.abc import Sequence

import jax
import numpy as np

from transformer.console import log
from transformer.corpora.corpus import nfc
from transformer.corpora.preferences import Chosen
from transformer.corpora.sets import TextSet, first_set
from transformer.data.batch import Example, Examples
from transformer.data.loader import Loader, Variant
from transformer.data.splits import describe
from transformer.data.tasks import preference
from transformer.data.tokenising import Counts, as_sides, truncated_if_asked, within_limits
from transformer.errors import UserError
from transformer.tokenizers.protocol import Tokenizer
from transformer.training.state import TrainState
from transformer.training.step import TrainStep


class HeldOutPreferences:
    """Those of the first set. If it has only pairs, it measures nothing."""

    def __init__(self, step: TrainStep, sets: Sequence[TextSet], tokenizer: Tokenizer) -> None:
        config, dropped, kept, starts = step.config, Counts(), list[Example](), list[int]()
        for _, languages, records in first_set(sets):
            directed = tokenizer.directed(config.data.towards(*languages))
            pairs = [
                (nfc(source), nfc(one)) for source, *targets in records for one in targets if _is_whole(source, one)
            ]
            made = truncated_if_asked(
                preference(pairs, directed, np.random.default_rng(), {}), config, directed, Counts()
            )
            keep = within_limits(as_sides(made, config, directed), config, dropped)
            kept += [one for number, one in enumerate(made) if keep[number // 2]]
            starts += [directed.start] * int(keep.sum())
        if +dropped:
            log.info(f"The validation loss leaves out these preferences: {describe(dropped)}.")
        if not kept and config.train.best_by == "loss":
            raise UserError(
                f"data.valid ({config.data.valid}) has no preference to measure {config.train.objective} on. "
                "Name one that has, such as holdout:500, or choose checkpoints by a metric, as in train.best_by=chrf."
            )
        chosen, rejected = (Examples.of(kept[side::2], np.array(starts)) for side in range(2))
        variant = Variant(chosen, [(len(starts), 1.0)], [rejected])
        self._loader = Loader.of([variant], config, step.companion_rows) if kept else None
        self._step, self._measure = step, jax.jit(step.measure)

    def __call__(self, state: TrainState) -> dict[str, float]:
        if self._loader is None:
            return {}
        sums = collections.defaultdict[str, float](float)
        for number in range(1, math.ceil(self._loader.rows_per_epoch / self._step.config.rows) + 1):
            loss = self._measure(state, self._step.batches.place(functools.partial(self._loader.one_epoch, number)))
            for name, value in {"loss": loss.total, "": loss.weight, **loss.metrics}.items():
                sums[name] += float(value)
        return {name: total / sums[""] for name, total in sums.items() if name}


def _is_whole(source: str, target: str) -> bool:
    return isinstance(target, Chosen) and all(map(str.strip, (source, target, target.rejected)))
