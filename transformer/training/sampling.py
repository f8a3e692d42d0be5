"""`train.reward`: each step samples from the model as it is, scores the samples, and trains on them."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from transformer.config.metrics import REWARD
from transformer.config.schema import Config, DecodeConfig
from transformer.console import ignoring_lines, without_bars
from transformer.corpora.sets import TextSet, first_set
from transformer.data.batch import Batch, Example, Examples, RowLengths
from transformer.data.packing import pack
from transformer.data.records import Prompt
from transformer.evaluation.metrics import scorer_of, utilities
from transformer.evaluation.references import References
from transformer.inference.corpus_scores import shared_out
from transformer.inference.reading import Reader
from transformer.inference.requests import Request
from transformer.inference.searching import Hypothesis, Searcher
from transformer.inference.translator import Translator
from transformer.tokenizers.protocol import Tokenizer
from transformer.training.decoder import Decoder
from transformer.training.state import TrainState
from transformer.training.step import REWARD_FIELDS, TrainStep

# Any other value of these would draw from another distribution than the one whose gradient is taken.
_UNSHAPED: dict[str, Any] = {
    "strategy": "sample",
    "top_k": 0,
    "top_p": 1.0,
    "min_tokens": 0,
    "no_repeat_ngram": 0,
    "repetition_penalty": 1.0,
    "processors": "",
    "force_last": False,
    "draft": "",
}


class Group(NamedTuple):
    """The samples of one prompt. The first tokens of each are `forced`, as a language's token is."""

    source: list[int]
    start: int
    forced: int
    outputs: list[list[int]]
    rewards: list[float]
    unfinished: int = 0  # So many stop at the limit.


class WithSampling:
    """Stands for the compiled update, and takes prompts in the place of a batch."""

    def __init__(self, update: Callable[..., Any], step: TrainStep, tokenizer: Tokenizer) -> None:
        self._update, self._step, self._decoder = update, step, Decoder(step.config, tokenizer, merges_lora=False)

    def __call__(self, state: TrainState, prompts: Sequence[Prompt], number: np.int32) -> tuple[TrainState, Any]:
        config = self._step.config
        with without_bars():
            first_line = (int(number) - 1) * len(prompts) % 2**31
            groups = sample(self._decoder(state), prompts, config.train.sampling.samples, config.seed, first_line)
        batches = self._step.batches.place(functools.partial(lay_out, groups, config.row_lengths))
        state, metrics = self._update(state, batches, number)
        return state, metrics | {name: np.float64(value) for name, value in means_of(groups).items()}


def mean_reward(model: Translator, sets: Sequence[TextSet]) -> dict[str, float]:
    """Of one sample for each source of the first set, drawn with the same random numbers every time."""
    prompts = [(one.languages, record) for one in first_set(sets) for record in one.records]
    prompts = [(languages, record) for languages, record in prompts if record[0].strip()]
    return means_of(sample(model, prompts, 1, model.config.data.seed, 0))


def means_of(groups: Sequence[Group]) -> dict[str, float]:
    return {
        REWARD: statistics.fmean(reward for group in groups for reward in group.rewards),
        "length": statistics.fmean(len(output) - group.forced for group in groups for output in group.outputs),
        "unfinished": statistics.fmean(group.unfinished / len(group.outputs) for group in groups),
    }


def sample(model: Translator, prompts: Sequence[Prompt], count: int, seed: int, first_line: int) -> list[Group]:
    """The samples depend on the weights, the seed and each prompt's line alone."""
    config = model.config
    decode = dataclasses.replace(config.decode, **_UNSHAPED, temperature=config.train.sampling.temperature, seed=seed)

    def of_share(share: range) -> list[Group]:
        found: dict[int, Group] = {}
        for languages in dict.fromkeys(prompts[n][0] for n in share):
            own = {first_line + n + 1: prompts[n][1] for n in share if prompts[n][0] == languages}
            directed = model.directed(*languages) if config.data.directions else model
            found |= zip(own, _of_records(directed, decode, own, count), strict=True)
        return [found[line] for line in sorted(found)]

    with ignoring_lines():
        return [Group(*one) for one in shared_out(model, of_share, len(prompts))]


def lay_out(groups: Sequence[Group], row_lengths: RowLengths, rows: np.ndarray) -> tuple[Batch]:
    """These rows of the packed samples."""
    examples, starts = [], []
    for source, start, forced, outputs, rewards, _ in groups:
        of_group = statistics.fmean(rewards), statistics.stdev(rewards)
        for output, reward in zip(outputs, rewards, strict=True):
            weights = [float(place >= forced) for place in range(len(output))]
            examples.append(
                Example(source, output, weights, dict(zip(REWARD_FIELDS, (reward, *of_group), strict=True)))
            )
            starts.append(start)
    joined = Examples.of(examples, np.array(starts), with_values=True)
    their_rows = pack(joined.lengths_in(has_encoder=row_lengths[0] > 0), row_lengths)
    own = np.argsort(their_rows, kind="stable")
    own = own[np.isin(their_rows[own], rows)]
    return (joined.batch(own, np.searchsorted(rows, their_rows[own]), len(rows), row_lengths),)


def _of_records(model: Translator, decode: DecodeConfig, records: dict[int, Any], count: int) -> list[Group]:
    config, tokenizer, positions = model.config, model.tokenizer, model.live.most_positions
    searcher, texts = Searcher(config, decode, tokenizer, positions), [record[0] for record in records.values()]
    cutting = dataclasses.replace(config, data=dataclasses.replace(config.data, truncate=True))
    sources = Reader(cutting, decode, tokenizer, positions).sources(texts, list(records))
    requests = []
    for source, line, text in zip(sources, records, texts, strict=True):
        source, room = _within_a_row(source, config, tokenizer)
        request = searcher.request(source, [], line, text)
        requests.append(request._replace(limit=min(request.limit, room)))
    found = searcher.search(model.live.ensemble.in_dtype(decode.dtype), requests, count)

    outputs = [one.text.strip() if tokenizer.is_prompted else one.text for group in found for one in group]
    each = [record[: 1 if config.data.task == "prompts" else None] for record in records.values() for _ in range(count)]
    # A vector's rounding depends on its batch, so one from an earlier step would make a resumed run differ.
    scorer_of(config.train.reward, config.data.target_language).forget()
    rewards = utilities(config.train.reward, outputs, References.of(each, config.data.target_language))

    def as_a_group(request: Request, drawn: list[Hypothesis], own: list[float]) -> Group:
        ids, unfinished = (
            [tokenizer.ids(one.pieces) for one in drawn],
            sum(searcher.reaches_its_limit(one, request) for one in drawn),
        )
        return Group(request.source, request.start, len(request.prefix), ids, own, unfinished)

    return list(map(as_a_group, requests, found, rewards.reshape(-1, count).tolist()))


def _within_a_row(source: list[int], config: Config, tokenizer: Tokenizer) -> tuple[list[int], int]:
    """With the room for an output. A source may be too long if it is held out, or if the run has data.truncate."""
    least = 1 + len(tokenizer.special_tokens["target"].before)
    least = max(least, min(config.data.max_lengths[1], config.longest_example // 2)) if config.data.truncate else least
    source = tokenizer.cut(source, "source", min(config.data.max_length, config.longest_example - least))
    return source, min(config.data.max_lengths[1], config.longest_example - len(source))
