"""`data.task`: a task turns records into examples, and knows nothing of the architecture that reads them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from transformer import plugins
from transformer.config.schema import Config
from transformer.corpora.languages import Pair
from transformer.data.batch import Example
from transformer.tokenizers.protocol import Tokenizer

Task = Callable[[Sequence[Pair], Tokenizer], list[Example]]


def seq2seq(records: Sequence[Pair], tokenizer: Tokenizer) -> list[Example]:
    sources, targets = zip(*records, strict=True)
    return list(map(Example, tokenizer.framed(sources, "source"), tokenizer.framed(targets, "target")))


def causal_lm(records: Sequence[Pair], tokenizer: Tokenizer) -> list[Example]:
    return [Example([], target) for target in tokenizer.framed([text for _, text in records], "target")]


_TASKS: dict[str, Task] = {"seq2seq": seq2seq, "causal_lm": causal_lm}


def make_task(config: Config, seed: Sequence[int]) -> Task:
    return _TASKS.get(config.data.task) or _OwnTask(config, np.random.default_rng(seed))


class _OwnTask:
    """Calls a researcher's function on each record, and checks every example that it makes."""

    def __init__(self, config: Config, rng: np.random.Generator) -> None:
        self._function = plugins.load("data.task", config.data.task)
        self._refusal = functools.partial(plugins.refusal, "data.task", config.data.task)
        self._config, self._rng = config, rng
        self._fields: set[str] | None = None

    def __call__(self, records: Sequence[Pair], tokenizer: Tokenizer) -> list[Example]:
        examples, options = list[Example](), MappingProxyType(self._config.data.options)
        with plugins.explaining_mistakes():
            for source, target in records:
                made = self._function({"source": source, "target": target}, tokenizer, self._rng, options)
                if not isinstance(made, Iterable | None):
                    raise self._refusal(f"returns {plugins.describe(made)}")
                examples += [made] if isinstance(made, Example) else made or ()
        for example in examples:
            if fault := self._fault(example, tokenizer.size):
                raise self._refusal(f"gives {fault}")
        return [one._replace(source=list(map(int, one.source)), target=list(map(int, one.target))) for one in examples]

    def _fault(self, example: Any, vocab_size: int) -> str | None:
        if not isinstance(example, Example):
            return f"{plugins.describe(example)} as an example"
        for name, ids in zip(("source", "target"), map(np.asarray, example[:2]), strict=True):
            if ids.ndim != 1 or (
                ids.size and not (ids.dtype.kind in "iu" and 0 <= ids.min() <= ids.max() < vocab_size)
            ):
                return f"a {name} that is not a list of token ids below {vocab_size}"
        if not len(example.target):
            return "an empty target"
        if not len(example.source) and self._config.model.has_encoder:
            return "an empty source, which only a decoder-only model takes"
        fields = dict(example.fields or {})
        self._fields = set(fields) if self._fields is None else self._fields
        if self._fields != set(fields) or not all(str(name).isidentifier() and name != "weights" for name in fields):
            return f"the fields {list(fields)}, but all examples need the same, named by plain words"
        for name, values in zip(
            [*fields, "weights"], map(np.asarray, [*fields.values(), example.weights]), strict=True
        ):
            is_finite = values.dtype.kind in "biuf" and np.isfinite(values).all()
            if not is_finite or values.shape not in ((), (len(example.target),)):
                return f"{name} that are neither a finite number nor one for each target token"
        return "a weight below 0" if np.min(example.weights) < 0 else None
