"""What `transformer.load` returns."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import numpy as np

from transformer.config.schema import Config, DecodeConfig
from transformer.console import counting_lines, warn_of_line
from transformer.corpora.conversations import Conversation, read_messages
from transformer.corpora.corpus import nfc
from transformer.corpora.languages import Pair
from transformer.corpora.sentences import join
from transformer.corpora.sets import with_references
from transformer.data.batch import Example, Examples
from transformer.data.tasks import as_a_conversation, make_task
from transformer.errors import UserError
from transformer.inference import corpus_scores, scoring
from transformer.inference.documents import Measured, measure_documents
from transformer.inference.ensemble import Ensemble
from transformer.inference.live import LiveModel
from transformer.inference.options import chosen_metrics, direct, prompting, with_options
from transformer.inference.reading import Reader
from transformer.inference.requests import Request
from transformer.inference.searching import Hypothesis, Searcher
from transformer.inference.texts import one_text, pair_list, text_list
from transformer.model.transformer import Transformer
from transformer.plugins import is_plugin
from transformer.runs import code, saving
from transformer.runs.workdir import Workdir
from transformer.storage import Location, explaining_denial
from transformer.tokenizers.protocol import Tokenizer

if TYPE_CHECKING:
    from transformer.plots.attention import AttentionMaps

Method = TypeVar("Method", bound=Callable[..., Any])

_LINE_BREAK = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
_MOST_GENERATED = 16384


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
    choice: tuple[str, int]  # The checkpoint, and how many to average.


def _taking_languages(method: Method) -> Method:
    @functools.wraps(method)
    def call(model: "Translator", *arguments: Any, **options: Any) -> Any:
        languages = options.pop("source_language", None), options.pop("target_language", None)
        prompt = {name: options.pop(name) for name in ("source_template", "examples") if name in options}
        with counting_lines():
            directed = (
                model.prompted(**prompt, source_language=languages[0], target_language=languages[1])
                if prompt
                else model.directed(*languages)
            )
            return method(directed, *arguments, **options)

    return cast(Method, call)


@dataclasses.dataclass(repr=False, eq=False)
class Translator:
    """A trained model, or an ensemble, with its tokenizer.

    `**options` are keys of the config's `decode` group, or the arguments of `directed` and `prompted`. `line_numbers`
    say where each text stands in a larger input, for warnings and for sampling; they count from 1 by default.
    """

    config: Config
    tokenizer: Tokenizer
    live: LiveModel
    origin: Origin | None = None  # None for the run that is training.
    drafts: dict[str, Ensemble] = dataclasses.field(default_factory=dict)  # Those that have been loaded.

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
            folder,
            saving.of_weights_alone(self.config),
            self.tokenizer,
            items["parameters"].items(),
            items.get("buffers", {}),
            source,
            saved_from=origin,
        )

    def directed(self, source_language: str | None = None, target_language: str | None = None) -> "Translator":
        """A multilingual model, set to other languages. Any other takes only its own."""
        data = direct(self.config.data, self.tokenizer, source_language, target_language)
        if data == self.config.data:
            return self
        config = dataclasses.replace(self.config, data=data)
        return dataclasses.replace(self, config=config, tokenizer=self.tokenizer.directed(data))

    def prompted(
        self,
        source_template: str | None = None,
        examples: Iterable[Pair] = (),
        source_language: str | None = None,
        target_language: str | None = None,
    ) -> "Translator":
        """A language model as a translator. Each source goes in the template, after the `examples` in the same form."""
        data = prompting(self.config, source_template, source_language, target_language)
        tokenizer = self.tokenizer.directed(data)
        tokenizer.shots = [(nfc(source), nfc(target)) for source, target in pair_list(examples, has_source=True)]
        return dataclasses.replace(self, config=dataclasses.replace(self.config, data=data), tokenizer=tokenizer)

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
            advice = (
                "Use `generate`, or prompt it with --source_template."
                if self._continues_text
                else "Fine-tune it on pairs first."
            )
            raise UserError(
                f"This is a language model, trained on no source language, so it cannot translate. {advice}"
            )
        config, texts = with_options(self.config.decode, options), text_list(sentences)
        lines, forced = _numbered(line_numbers, len(texts)), self._forced(prefix, "--prefix")
        sources, searcher = self._reader(config).sources(texts, lines), self._searcher(config, options)
        requests = [
            searcher.request(source, forced, line, text) if text.strip() else None
            for text, source, line in zip(texts, sources, lines, strict=True)
        ]
        found = iter(searcher.search(self._ensemble(config), [request for request in requests if request], count))
        ranked = [next(found) if request else [] for request in requests]
        for request, hypotheses in zip(requests, ranked, strict=True):
            if request and searcher.reaches_its_limit(hypotheses[0], request):
                warn_of_line(request.line, "the output stops at its limit, --max_extra_length or --max_tokens.")
        return [[one._replace(text=self._as_a_line(one.text)) for one in hypotheses] for hypotheses in ranked]

    @counting_lines()
    def generate(
        self,
        prompts: Iterable[Any],
        *,
        max_tokens: int = 50,
        chat: bool = False,
        with_prompt: bool = True,
        line_numbers: Sequence[int] | None = None,
        **options: Any,
    ) -> list[str]:
        """Each prompt, continued to an end token or by `max_tokens` tokens. For a list of messages, the reply alone.

        With `chat`, a text is the user's message too.
        """
        texts = [
            Conversation(read_messages([{"role": "user", "content": one}], "A prompt"))
            if chat and not isinstance(one, Conversation)
            else one
            for one in text_list(prompts)
        ]
        if "max_extra_length" in options:
            raise UserError("There is no source, so --max_extra_length does nothing. Use --max_tokens.")
        if not 1 <= max_tokens <= _MOST_GENERATED:
            raise UserError(f"--max_tokens is {max_tokens}; it must be from 1 to {_MOST_GENERATED}.")
        config, lines = (
            with_options(self.config.decode, options | {"max_tokens": max_tokens}),
            _numbered(line_numbers, len(texts)),
        )
        searcher, outputs = self._searcher(config, options), {}
        for are_conversations in sorted({isinstance(text, Conversation) for text in texts}):
            own = [n for n, text in enumerate(texts) if isinstance(text, Conversation) == are_conversations]
            prompts_of = self._replies if are_conversations else self._continuations
            searcher_of_them, requests = prompts_of([texts[n] for n in own], [lines[n] for n in own], searcher)
            for n, request, (best,) in zip(
                own, requests, searcher_of_them.search(self._ensemble(config), requests, 1), strict=True
            ):
                shown = [request.start] * (not self.tokenizer.needs_start) + request.source + request.prefix
                new = self.tokenizer.ids(best.pieces[len(request.prefix) :])
                before, after = searcher_of_them.text_after([] if are_conversations else shown, new)
                outputs[n] = (texts[n] if before and self.tokenizer.is_of_documents else before) * with_prompt + after
                if are_conversations and searcher_of_them.reaches_its_limit(best, request):
                    warn_of_line(request.line, "the reply stops at its limit, --max_tokens.")
        is_of_lines = not self.tokenizer.is_of_documents and self.config.data.documents == "line"
        return [_LINE_BREAK.sub(" ", outputs[n]) if is_of_lines else outputs[n] for n in range(len(texts))]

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
        with_values = self.config.data.has_own_task or self.tokenizer.is_chat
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
    def attention(self, source: str, target: str | None = None, **options: Any) -> "AttentionMaps":
        """What every head attends to. With no `target`, the model translates. A language model takes one text."""
        from transformer.inference.attention_weights import heads_of  # Matplotlib takes half a second to import.
        from transformer.plots.attention import AttentionMaps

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
            searcher = self._searcher(config, options)
            ((best,),) = searcher.search(self._ensemble(config), [searcher.request(given, [], 1, source)], 1)
            target, example = self._as_a_line(best.text), Example(given, self.tokenizer.ids(best.pieces))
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
            both = zip(reader.examples(pairs, lines), pairs, strict=True)
            return [[as_a_conversation(example, pair, self.tokenizer)] for example, pair in both]
        if self.origin and is_plugin(task := self.config.data.task):
            code.require_trust(self.origin.workdir, [task], self.origin.trust_code)

        make, seed = make_task(self.config), self.config.data.seed

        def of_pair(pair: Pair, line: int) -> list[Example]:
            made = make([(nfc(pair[0]), nfc(pair[1]))], self.tokenizer, np.random.default_rng([seed, line]))
            return [reader.shortened(example, line) for example in made]

        return list(map(of_pair, pairs, lines))

    def _searcher(self, config: DecodeConfig, options: Mapping[str, Any]) -> Searcher:
        unnamed = [name for key, names in config.plugins.items() if key not in options for name in names]
        if self.origin and unnamed:
            code.require_trust(self.origin.workdir, unnamed, self.origin.trust_code)
        return Searcher(self.config, config, self.tokenizer, self.live.most_positions, self._draft(config.draft_run))

    def _draft(self, workdir: str) -> Ensemble | None:
        from transformer.inference.loading import load_draft

        if workdir and workdir not in self.drafts:
            self.drafts[workdir] = load_draft(workdir, self)
        return self.drafts.get(workdir)

    def _as_a_line(self, text: str) -> str:
        line = _LINE_BREAK.sub(" ", text)
        return line.strip() if self.tokenizer.is_prompted else line

    def _forced(self, text: str, flag: str, line: int | None = None) -> list[int]:
        text = nfc(one_text(text, flag))
        encode = self.tokenizer.of_prompt if flag == "--prompt" else self.tokenizer.encode
        text = f" {text}" if text and flag == "--prefix" and self.tokenizer.is_prompted else text
        ids = encode(text if self.tokenizer.is_of_documents else text.rstrip(" "))
        return self._not_too_long(ids, f"Prompt {line}" if line else flag)

    def _not_too_long(self, ids: list[int], flag: str) -> list[int]:
        if len(ids) > (
            most := self._reader(self.config.decode).longest - 1 - len(self.tokenizer.special_tokens["target"].before)
        ):
            raise UserError(f"{flag} has {len(ids):,} tokens, but this model takes at most {most}. Shorten it.")
        return ids

    def _continuations(self, texts: list[str], lines: list[int], searcher: Searcher) -> tuple[Searcher, list[Request]]:
        if self.config.translates and not self.tokenizer.is_of_documents:
            kind = "an encoder-decoder model" if self.config.model.has_encoder else "a translator"
            raise UserError(f"This is {kind}, so it has no text to continue. Use `translate --prefix`.")
        if not (self._continues_text or self.config.translates):
            task = self.config.data.task
            raise UserError(
                f"This model was trained with data.task={task}, and cannot continue text. Fine-tune it first."
            )
        if self.config.translates:
            plain = dataclasses.replace(self.config.data, task="causal_lm")
            searcher = dataclasses.replace(searcher, tokenizer=self.tokenizer.directed(plain))

        def of_text(text: str, line: int) -> Request:
            ids, start = self._forced(text, "--prompt", line if len(texts) > 1 else None), searcher.tokenizer.start
            if self.config.data.task == "prefix_lm":
                if not ids and self.config.model.has_encoder:
                    raise UserError("This model's encoder needs text to read. Give it a --prompt.")
                return searcher.request(ids, [], line, text)
            if ids and (not self.tokenizer.needs_start or (self.tokenizer.is_of_documents and ids[0] == start)):
                start, *ids = ids
            return searcher.continuation(start, ids, line, text)

        return searcher, list(map(of_text, texts, lines))

    def _replies(self, texts: list[str], lines: list[int], searcher: Searcher) -> tuple[Searcher, list[Request]]:
        """A model that was tuned on conversations without a chat template reads their transcripts."""
        data = self.config.data
        if not self.config.translates:
            data = dataclasses.replace(data, task="seq2seq", chat=True)
        tokenizer = self.tokenizer.directed(data)
        searcher = dataclasses.replace(searcher, tokenizer=tokenizer)
        if (
            tokenizer.is_chat and tokenizer.is_of_documents
        ):  # The penalty for repeats then sees them, as in Transformers.
            prompts = zip(tokenizer.framed(texts, "source"), lines, texts, strict=True)
            requests = [
                searcher.continuation(tokenizer.start, self._not_too_long(ids, f"Prompt {line}"), line, text)
                for ids, line, text in prompts
            ]
            return searcher, [one._replace(unscored=len(one.prefix), uncounted=len(one.prefix)) for one in requests]
        sources = dataclasses.replace(self._reader(searcher.decode), tokenizer=tokenizer).sources(texts, lines)
        return searcher, [
            searcher.request(ids, [], line, text) for ids, line, text in zip(sources, lines, texts, strict=True)
        ]


def _numbered(line_numbers: Sequence[int] | None, count: int) -> Sequence[int]:
    if line_numbers is None or not len(line_numbers):
        return range(1, count + 1)
    if len(line_numbers) != count:
        raise UserError(f"There are {len(line_numbers):,} line_numbers for {count:,} texts. Give one for each.")
    return list(line_numbers)
