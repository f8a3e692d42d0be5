"""What `transformer.load` returns."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from transformer.config.schema import Config, DecodeConfig
from transformer.console import counting_lines, progress_bar, warn_of_line
from transformer.corpora.corpus import nfc
from transformer.corpora.languages import Pair
from transformer.corpora.sentences import join
from transformer.corpora.sets import with_references
from transformer.data.batch import Example, Examples
from transformer.data.tasks import make_task
from transformer.decoding.mbr import expected_chrf
from transformer.errors import UserError
from transformer.inference import corpus_scores, scoring
from transformer.inference.attention_weights import heads_of
from transformer.inference.documents import Measured, measure_documents
from transformer.inference.ensemble import Ensemble
from transformer.inference.live import LiveModel
from transformer.inference.options import chosen_metrics, direct, require_nbest, with_options
from transformer.inference.reading import Reader
from transformer.inference.requests import Request
from transformer.inference.scheduler import Found, search
from transformer.inference.texts import one_text, pair_list, text_list
from transformer.model.transformer import Transformer
from transformer.plots.attention import AttentionMaps
from transformer.plugins import is_plugin
from transformer.runs import code, saving
from transformer.runs.workdir import Workdir
from transformer.storage import Location, explaining_denial
from transformer.tokenizers.protocol import Tokenizer

Method = TypeVar("Method", bound=Callable[..., Any])

_LINE_BREAK = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
_MOST_GENERATED = 16384


class Hypothesis(NamedTuple):
    """`score` ranks it: the log-probability over the length penalty, or for MBR the expected chrF."""

    text: str
    score: float
    log_probability: float
    pieces: list[str]


class _Scored(NamedTuple):
    log_probability: Any
    tokens: int


class PairScore(_Scored):
    """`log_probability` is None for a target that the vocabulary cannot spell, and `unknown` counts those tokens."""

    unknown: int
    document: Measured | None  # For running text.

    def __new__(
        cls, log_probability: float | None, tokens: int, unknown: int = 0, document: Measured | None = None
    ) -> "PairScore":
        score = super().__new__(cls, None if unknown else log_probability, tokens)
        score.unknown, score.document = unknown, document
        return score


class Origin(NamedTuple):
    workdir: Workdir
    trust_code: bool


def _taking_languages(method: Method) -> Method:
    @functools.wraps(method)
    def call(model: "Translator", *arguments: Any, **options: Any) -> Any:
        languages = options.pop("source_language", None), options.pop("target_language", None)
        with counting_lines():
            return method(model.directed(*languages), *arguments, **options)

    return cast(Method, call)


@dataclasses.dataclass(repr=False, eq=False)
class Translator:
    """A trained model, or an ensemble, with its tokenizer.

    `**options` are keys of the config's `decode` group, or the arguments of `directed`. `line_numbers` say where each
    text stands in a larger input, for warnings and for sampling; they count from 1 by default.
    """

    config: Config
    tokenizer: Tokenizer
    live: LiveModel
    origin: Origin | None = None  # None for the run that is training.

    @property
    def module(self) -> Transformer:
        """The model as an NNX module, with dropout off and any LoRA merged. Every method sees what is done to it."""
        return self.live.module

    @module.setter
    def module(self, module: Transformer) -> None:
        self.live.module = module

    @explaining_denial()
    def save(self, workdir: Location) -> None:
        """Writes a new workdir with the weights that `module` has now."""
        saving.require_new(folder := Workdir(workdir))
        items, origin = self.live.checkpoint_items(), self.origin and str(self.origin.workdir)
        source = code.kept_code(self.origin.workdir) if self.origin else {}  # `evaluate` runs its task too.
        source |= code.source_of(self.config.model.plugins.values())
        saving.save_weights(
            folder, saving.of_weights_alone(self.config), self.tokenizer, items, source, saved_from=origin
        )

    def directed(self, source_language: str | None = None, target_language: str | None = None) -> "Translator":
        """A multilingual model, set to other languages. Any other takes only its own."""
        data = direct(self.config.data, self.tokenizer, source_language, target_language)
        if data == self.config.data:
            return self
        config = dataclasses.replace(self.config, data=data)
        return dataclasses.replace(self, config=config, tokenizer=self.tokenizer.directed(data))

    @_taking_languages
    def translate(
        self,
        sentences: Iterable[str],
        *,
        prefix: str = "",
        split_sentences: bool | None = None,
        line_numbers: Sequence[int] | None = None,
        **options: Any,
    ) -> list[str]:
        """One line for each sentence, which starts with `prefix`. A blank sentence gives a blank line."""
        texts, data, config = text_list(sentences), self.config.data, with_options(self.config.decode, options)
        lines = _numbered(line_numbers, len(texts))
        if split_sentences and prefix:
            raise UserError("--prefix would start every sentence of a line. Leave out it or --split_sentences.")
        by_sentence = config.split_sentences if split_sentences is None else split_sentences
        groups = [[text] for text in texts]
        if self.config.translates and not prefix:
            groups = self._reader(config).parts(texts, by_sentence)
        numbers = [line for line, group in zip(lines, groups, strict=True) for _ in group]
        found = iter(self.nbest(itertools.chain(*groups), 1, prefix=prefix, line_numbers=numbers, **options))
        translated = ([best[0].text for best in itertools.islice(found, len(group)) if best] for group in groups)
        return [join(group, data.target_language) for group in translated]

    @_taking_languages
    def nbest(
        self,
        sentences: Iterable[str],
        count: int,
        *,
        prefix: str = "",
        line_numbers: Sequence[int] | None = None,
        **options: Any,
    ) -> list[list[Hypothesis]]:
        """Up to `count` translations of each sentence, best first. A blank sentence has none."""
        if not self.config.translates:
            advice = "Use `generate`." if self._continues_text else "Fine-tune it on pairs first."
            raise UserError(
                f"This is a language model, trained on no source language, so it cannot translate. {advice}"
            )
        config, texts = with_options(self.config.decode, options), text_list(sentences)
        lines, forced = _numbered(line_numbers, len(texts)), self._forced(prefix, "--prefix")
        sources = self._reader(config).sources(texts, lines)
        requests = [
            self._request(source, forced, line, config) if text.strip() else None
            for text, source, line in zip(texts, sources, lines, strict=True)
        ]
        found = iter(self._decode([request for request in requests if request], config, count))
        ranked = [next(found) if request else [] for request in requests]
        for request, hypotheses in zip(requests, ranked, strict=True):
            if request and self._reaches_its_limit(hypotheses[0], request, config):
                warn_of_line(request.line, "the output stops at its limit, --max_extra_length or --max_tokens.")
        return ranked

    def generate(self, prompts: Iterable[str], *, max_tokens: int = 50, **options: Any) -> list[str]:
        """Each prompt, continued by a language model to the end token or by `max_tokens` tokens."""
        if self.config.translates:
            kind = "an encoder-decoder model" if self.config.model.has_encoder else "a translator"
            raise UserError(f"This is {kind}, so it has no text to continue. Use `translate --prefix`.")
        if not self._continues_text:
            task = self.config.data.task
            raise UserError(
                f"This model was trained with data.task={task}, and cannot continue text. Fine-tune it first."
            )
        if "max_extra_length" in options:
            raise UserError("There is no source, so --max_extra_length does nothing. Use --max_tokens.")
        if not 1 <= max_tokens <= _MOST_GENERATED:
            raise UserError(f"--max_tokens is {max_tokens}; it must be from 1 to {_MOST_GENERATED}.")
        config = with_options(self.config.decode, options | {"max_tokens": max_tokens})
        requests = [self._continuation(prompt, line, config) for line, prompt in enumerate(text_list(prompts), 1)]
        found = [best for (best,) in self._decode(requests, config, 1)]
        given = ([request.start] * self.tokenizer.is_of_documents + request.source for request in requests)
        texts = [
            self.tokenizer.decode(ids + self.tokenizer.ids(best.pieces)) for ids, best in zip(given, found, strict=True)
        ]
        is_of_lines = not self.tokenizer.is_of_documents and self.config.data.documents == "line"
        return [_LINE_BREAK.sub(" ", text) for text in texts] if is_of_lines else texts

    @_taking_languages
    def score(
        self, pairs: Iterable[Pair], *, line_numbers: Sequence[int] | None = None, **options: Any
    ) -> list[PairScore]:
        """log p(target | source) of each pair, unsmoothed, and its number of target tokens with the end token."""
        pairs, config = pair_list(pairs, self.config.translates), with_options(self.config.decode, options)
        lines, reader = _numbered(line_numbers, len(pairs)), self._reader(config)
        if self._are_documents(pairs):
            return self._score_documents(pairs, lines, config, with_end=True)
        reader.require_whole(examples := reader.examples(pairs, lines), lines)
        totals = self._log_probabilities(Examples.of(examples, self.tokenizer.start), config)
        both = zip(totals, (one.target for one in examples), strict=True)
        return [PairScore(total, len(target), self.tokenizer.count_unknown(target)) for total, target in both]

    @_taking_languages
    def score_examples(
        self, pairs: Iterable[Pair], *, line_numbers: Sequence[int] | None = None, **options: Any
    ) -> list[PairScore]:
        """As `score`, but summed over the examples that the run's task makes of each pair, with their loss weights.

        A pair that is too long for the model is not refused, and has no `log_probability`.
        """
        pairs, config = pair_list(pairs, self.config.translates), with_options(self.config.decode, options)
        lines, reader = _numbered(line_numbers, len(pairs)), self._reader(config)
        if self._are_documents(pairs):  # A file may stop anywhere, so only a line's end token is predicted.
            return self._score_documents(pairs, lines, config, with_end=self.config.data.documents == "line")
        groups, too_long = self._examples_of_each(pairs, lines, reader), set()
        for index, line in enumerate(lines):
            if excess := next(filter(None, map(reader.excess, groups[index])), None):
                fate = "It is left out of the loss and the perplexity, and of no other score."
                warn_of_line(line, f"too long for the model. {fate}", f"{excess}. {fate}")
                groups[index] = []
                too_long.add(index)
        examples = [example for group in groups for example in group]
        with_values = self.config.data.has_own_task
        totals = iter(self._log_probabilities(Examples.of(examples, self.tokenizer.start, with_values), config))

        def of_group(index: int, group: list[Example]) -> PairScore:
            total = math.fsum(itertools.islice(totals, len(group)))
            weight = sum(np.resize(one.weights, len(one.target)).sum().item() for one in group)
            unknown = sum(self.tokenizer.count_unknown(one.target) for one in group)
            return PairScore(None if index in too_long else total, weight, unknown)

        return list(itertools.starmap(of_group, enumerate(groups)))

    @_taking_languages
    def evaluate(
        self,
        pairs: Iterable[Pair],
        *,
        references: Iterable[Iterable[str]] = (),
        metrics: str | Sequence[str] | None = None,
        tokenize: str | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """The scores that the `evaluate` command prints. Each of `references` is a further one for every pair."""
        pairs = pair_list(pairs, self.config.translates)
        examples = with_references(pairs, [(f"references[{n}]", text_list(one)) for n, one in enumerate(references)])
        return corpus_scores.evaluate(self, examples, chosen_metrics(self.config, metrics), tokenize, **options)[0]

    @_taking_languages
    def attention(self, source: str, target: str | None = None, **options: Any) -> AttentionMaps:
        """What every head attends to. With no `target`, the model translates. A language model takes one text."""
        if not isinstance(source, str) or not source.strip():
            raise UserError(f"The source is {source!r}. Give one sentence.")
        if not self.config.model.has_decoder:
            if target is not None:
                raise UserError("An encoder-only model has one text. Give it as --source, and leave out --target.")
            target = source
        elif not self.config.translates and not self.config.model.has_encoder:
            if target is not None:
                raise UserError("A language model has one text. Give it as --source, and leave out --target.")
            source, target = "", source
        config = with_options(self.config.decode, options)
        if target is None:
            (given,) = self._reader(config).sources([source], [1])
            ((best,),) = self._decode([self._request(given, [], 1, config)], config, 1)
            target, example = best.text, Example(given, self.tokenizer.ids(best.pieces))
        else:
            (example,) = self._reader(config).examples([(source, one_text(target, "The target"))], [1])
            self._reader(config).require_whole([example], [1])
        return AttentionMaps(source, target, heads_of(self._ensemble(config), self.tokenizer, example))

    @property
    def _continues_text(self) -> bool:
        task = self.config.data.task
        return task in ("causal_lm", "prefix_lm") or (is_plugin(task) and not self.config.model.has_encoder)

    def _are_documents(self, pairs: Sequence[Pair]) -> bool:
        has_prompts = any(source for source, _ in pairs)
        if has_prompts and self.config.data.needs_sentinels:
            raise UserError(f"{self.config.data.task} makes its own source from the text. Pass '' as each source.")
        return self.config.data.is_running_text and not has_prompts

    def _score_documents(
        self, pairs: Sequence[Pair], lines: Sequence[int], config: DecodeConfig, with_end: bool
    ) -> list[PairScore]:
        texts = [text for _, text in pairs]
        measured = measure_documents(texts, lines, self._ensemble(config), self.tokenizer, self.config, with_end)
        return [PairScore(one.log_probability, one.weight, one.unknown, one) for one in measured]

    def _ensemble(self, config: DecodeConfig) -> Ensemble:
        return self.live.ensemble.in_dtype(config.dtype)

    def _log_probabilities(self, examples: Examples, config: DecodeConfig) -> list[float]:
        return scoring.log_probabilities(self._ensemble(config), examples).tolist() if len(examples.lengths) else []

    def _reader(self, config: DecodeConfig) -> Reader:
        return Reader(self.config, config, self.tokenizer, self.live.most_positions)

    def _examples_of_each(self, pairs: Sequence[Pair], lines: Sequence[int], reader: Reader) -> list[list[Example]]:
        if not self.config.data.has_own_task:
            return [[example] for example in reader.examples(pairs, lines)]
        if self.origin and is_plugin(task := self.config.data.task):
            code.require_trust(self.origin.workdir, [task], self.origin.trust_code)

        make, seed = make_task(self.config), self.config.data.seed

        def of_pair(pair: Pair, line: int) -> list[Example]:
            made = make([(nfc(pair[0]), nfc(pair[1]))], self.tokenizer, np.random.default_rng([seed, line]))
            return [reader.shortened(example, line) for example in made]

        return list(map(of_pair, pairs, lines))

    def _reaches_its_limit(self, best: Hypothesis, request: Request, config: DecodeConfig) -> bool:
        has_ended = self.tokenizer.ids(best.pieces[-1:]) == [self.tokenizer.eos]
        return len(best.pieces) >= request.limit and (config.force_last or not has_ended)

    def _forced(self, text: str, flag: str) -> list[int]:
        text = nfc(one_text(text, flag))
        ids = self.tokenizer.encode(text if self.tokenizer.is_of_documents else text.rstrip(" "))
        if len(ids) > (
            most := self._reader(self.config.decode).longest - 1 - len(self.tokenizer.special_tokens["target"].before)
        ):
            raise UserError(f"{flag} has {len(ids):,} tokens, but this model takes at most {most}. Shorten it.")
        return ids

    def _request(self, source: list[int], forced: list[int], line: int, config: DecodeConfig) -> Request:
        """A target's first special tokens count among the new ones, and cost nothing, as in Transformers."""
        first = self.tokenizer.special_tokens["target"].before if config.force_first else ()
        usual = min(len(source) + config.max_extra_length, self.config.data.target_max_length or math.inf)
        most = config.max_tokens or max(usual, config.min_tokens)
        room = self.live.most_positions - (0 if self.config.model.has_encoder else len(source))
        if len(first) + len(forced) >= room:
            raise UserError(f"Line {line} and --prefix together leave none of the model's positions. Shorten one.")
        limit = int(min(len(forced) + max(most, len(first) + 1), room))
        shortest = len(forced) + config.min_tokens
        return Request(source, self.tokenizer.start, [*first, *forced], limit, line, 0, shortest, unscored=len(first))

    def _continuation(self, prompt: str, line: int, config: DecodeConfig) -> Request:
        ids, start = self._forced(prompt, "--prompt"), self.tokenizer.start
        if self.config.data.task == "prefix_lm":
            if not ids and self.config.model.has_encoder:
                raise UserError("This model's encoder needs text to read. Give it a --prompt.")
            return self._request(ids, [], line, config)
        if self.tokenizer.is_of_documents and ids:
            start, *ids = ids
        request = self._request([], ids, line, config)._replace(start=start)
        # Only the exact rule ranks whole texts, so only it needs the prompt's own probability.
        if config.strategy == "beam" and config.beam_size > 1 and config.stopping == "exact":
            return request
        return request._replace(unscored=len(ids), uncounted=len(ids))

    def _decode(self, requests: list[Request], config: DecodeConfig, count: int) -> list[list[Hypothesis]]:
        require_nbest(config, count)
        draws = {"beam": 1, "sample": count, "mbr": config.samples}[config.strategy]
        rows = [request._replace(draw=draw) for request in requests for draw in range(draws)]
        with progress_bar("Decoding", total=len(rows), unit=" rows", delay=1) as bar:
            found = search(self._ensemble(config), self.tokenizer, rows, config, count, bar.update)
        groups = ([one for row in found[start : start + draws] for one in row] for start in range(0, len(rows), draws))
        return [self._rank(group, config)[:count] for group in groups]

    def _rank(self, found: list[Found], config: DecodeConfig) -> list[Hypothesis]:
        if not found or any(math.isnan(one.score) for one in found):
            raise UserError("The model's probabilities are not finite. Choose an earlier --checkpoint.")
        texts = [_LINE_BREAK.sub(" ", self.tokenizer.decode(one.tokens)) for one in found]
        scores = expected_chrf(texts) if config.strategy == "mbr" else [one.score for one in found]
        hypotheses = [
            Hypothesis(text, score, one.log_probability, self.tokenizer.pieces(one.tokens))
            for text, score, one in zip(texts, scores, found, strict=True)
        ]
        return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)


def _numbered(line_numbers: Sequence[int] | None, count: int) -> Sequence[int]:
    if line_numbers is None or not len(line_numbers):
        return range(1, count + 1)
    if len(line_numbers) != count:
        raise UserError(f"There are {len(line_numbers):,} line_numbers for {count:,} texts. Give one for each.")
    return list(line_numbers)
