"""The tasks that make examples of records: `seq2seq`, `preference` and a researcher's own.

Those of running text are in pretraining.py.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, cast

import numpy as np

from transformer import plugins
from transformer.config.schema import Config
from transformer.corpora.languages import Pair
from transformer.corpora.preferences import Chosen
from transformer.data.batch import Example
from transformer.data.noise import code_fingerprint
from transformer.tokenizers.protocol import Tokenizer

Rng = np.random.Generator
Options = Mapping[str, Any]
Task = Callable[[Sequence[Pair], Tokenizer, Rng, Options], list[Example]]


def seq2seq(records: Sequence[Pair], tokenizer: Tokenizer, rng: Rng, options: Options) -> list[Example]:
    sources, targets = zip(*records, strict=True)
    examples = map(Example, tokenizer.framed(sources, "source"), tokenizer.framed(targets, "target"))
    return [as_a_conversation(one, pair, tokenizer) for one, pair in zip(examples, records, strict=True)]


def preference(records: Sequence[Pair], tokenizer: Tokenizer, rng: Rng, options: Options) -> list[Example]:
    """Two examples of each record: the chosen target, and then the rejected one. Only a last reply has a loss."""
    both = [(source, text) for source, target in records for text in (target, cast(Chosen, target).rejected)]
    sources, targets = (
        tokenizer.framed([source for source, _ in records], "source"),
        tokenizer.framed([text for _, text in both], "target"),
    )
    return [Example(sources[n // 2], tokenizer.last_reply(*pair) or targets[n]) for n, pair in enumerate(both)]


def as_a_conversation(example: Example, pair: Pair, tokenizer: Tokenizer) -> Example:
    """In a conversation, every turn of the assistant's has a loss. So the target begins at the first."""
    if reply := tokenizer.last_reply(pair[0], pair[1]):
        example = example._replace(target=reply)
    if not (replies := tokenizer.replies_in(pair[0])):
        return example
    tokens, first = [*example.source, *example.target], replies[0].start
    turns = [*replies, range(len(example.source), len(tokens))]
    return Example(
        tokens[:first], tokens[first:], [float(any(n in turn for turn in turns)) for n in range(first, len(tokens))]
    )


def make_task(config: Config) -> Callable[[Sequence[Pair], Tokenizer, Rng], list[Example]]:
    task: Task = _OwnTask(config) if config.data.has_own_task else seq2seq
    task = preference if config.data.task == "preference" else task
    options = MappingProxyType(config.data.options)
    return lambda records, tokenizer, rng: task(records, tokenizer, rng, options)


def task_fingerprint(config: Config, tokenizer: Tokenizer) -> list[object]:
    """All that the examples depend on, besides the records."""
    data, is_checked = config.data, config.data.has_own_task and config.model.architecture
    templates = [data.source_prefix, data.source_template, data.target_template, data.chat, data.prompted]
    return [code_fingerprint(data.task), data.options, tokenizer.sha256, templates, is_checked]


class _OwnTask:
    """Calls a researcher's function on each record, and checks every example that it makes."""

    def __init__(self, config: Config) -> None:
        self._function = plugins.load("data.task", config.data.task)
        self._refusal = functools.partial(plugins.refusal, "data.task", config.data.task)
        self._config = config
        self._fields: set[str] | None = None

    def __call__(self, records: Sequence[Pair], tokenizer: Tokenizer, rng: Rng, options: Options) -> list[Example]:
        examples: list[Example] = []
        with plugins.explaining_mistakes():
            for source, target in records:
                made = self._function({"source": source, "target": target}, tokenizer, rng, options)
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
        if len(example.source) != len(example.target) and not self._config.model.has_decoder:
            return "a source and a target of different lengths, but an encoder-only model has a label for each token"
        fields = dict(example.fields or {})
        self._fields = set(fields) if self._fields is None else self._fields
        if self._fields != set(fields) or not all(str(name).isidentifier() and name != "weights" for name in fields):
            return f"the fields {list(fields)}, but all examples need the same, named by plain words"
        for name, values in zip(
            [*fields, "weights"], map(np.asarray, [*fields.values(), example.weights]), strict=True
        ):
            is_finite = values.dtype.kind in "biuf" and np.isfinite(values).all()
            if not is_finite or values.shape not in ((), (len(example.target),)):
                counts = f"{values.size} for {len(example.target)}"
                return f"{name} that are neither a finite number nor one for each target token ({counts})"
        return "a weight below 0" if np.min(example.weights) < 0 else None
