"""What `transformer.load` returns."""

import dataclasses
import math
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from transformer.config.schema import Config, DecodeConfig
from transformer.console import log, progress_bar
from transformer.data.batch import TokenPairs
from transformer.data.corpus import nfc
from transformer.data.languages import Pair
from transformer.data.vocabulary import Vocabulary
from transformer.decoding.mbr import expected_chrf
from transformer.errors import UserError
from transformer.inference import scoring
from transformer.inference.ensemble import Ensemble
from transformer.inference.options import require_nbest, with_options
from transformer.inference.searching import Found, Request, search

if TYPE_CHECKING:
    from transformer.plots.attention import AttentionMaps

_LINE_BREAK = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
_MOST_GENERATED = 16384


class Hypothesis(NamedTuple):
    """`score` ranks it: the log-probability over the length penalty, or for MBR the expected chrF."""

    text: str
    score: float
    log_probability: float
    pieces: list[str]


class PairScore(NamedTuple):
    log_probability: float
    tokens: int


@dataclasses.dataclass(frozen=True, repr=False)
class Translator:
    """A trained model, or an ensemble, with its vocabulary.

    `**options` are keys of the config's `decode` group. `line_numbers` say where each text stands in a larger input,
    for warnings and for sampling; they count from 1 by default.
    """

    config: Config
    vocabulary: Vocabulary
    ensemble: Ensemble

    def translate(
        self, sentences: Iterable[str], *, prefix: str = "", line_numbers: Sequence[int] | None = None, **options: Any
    ) -> list[str]:
        """One line for each sentence, which starts with `prefix`. A blank sentence gives a blank line."""
        found = self.nbest(sentences, 1, prefix=prefix, line_numbers=line_numbers, **options)
        return [hypotheses[0].text if hypotheses else "" for hypotheses in found]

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
        if not self.config.model.num_encoder_layers:
            raise UserError("This is a decoder-only language model, so it cannot translate. Use `generate`.")
        config, texts = with_options(self.config.decode, options), _listed(sentences)
        lines, forced = line_numbers or range(1, len(texts) + 1), self._forced(prefix, "--prefix")
        requests = [
            Request(source, forced, len(source) + len(forced) + config.max_extra_length, line) if text.strip() else None
            for text, source, line in zip(texts, self._encode(texts, lines, "source"), lines, strict=True)
        ]
        found = iter(self._decode([request for request in requests if request], config, count))
        return [next(found) if request else [] for request in requests]

    def generate(self, prompts: Iterable[str], *, max_tokens: int = 50, **options: Any) -> list[str]:
        """Each prompt, continued by a decoder-only model to the end token or by `max_tokens` pieces."""
        if self.config.model.num_encoder_layers:
            raise UserError(
                "This is an encoder-decoder model, so it has no text to continue. Use `translate --prefix`."
            )
        if "max_extra_length" in options:
            raise UserError("There is no source, so --max_extra_length does nothing. Use --max_tokens.")
        if not 1 <= max_tokens <= _MOST_GENERATED:
            raise UserError(f"--max_tokens is {max_tokens}; it must be from 1 to {_MOST_GENERATED}.")
        forced = [self._forced(prompt, "--prompt") for prompt in _listed(prompts)]
        requests = [Request([], pieces, len(pieces) + max_tokens, line) for line, pieces in enumerate(forced, 1)]
        return [found[0].text for found in self._decode(requests, with_options(self.config.decode, options), 1)]

    def score(
        self, pairs: Iterable[Pair], *, line_numbers: Sequence[int] | None = None, **options: Any
    ) -> list[PairScore]:
        """log p(target | source) of each pair, unsmoothed, and its number of pieces with the end token."""
        if not (pairs := list(pairs)):
            return []
        lines = line_numbers or range(1, len(pairs) + 1)
        has_source = self.config.model.num_encoder_layers > 0
        sources = self._encode([pair[0] for pair in pairs], lines, "source") if has_source else [[]] * len(pairs)
        targets = self._encode([pair[1] for pair in pairs], lines, "target")
        ensemble = self.ensemble.in_dtype(with_options(self.config.decode, options).dtype)
        totals = scoring.log_probabilities(ensemble, TokenPairs.of(sources, targets, self.vocabulary.eos))
        return [PairScore(total, len(target)) for total, target in zip(totals.tolist(), targets, strict=True)]

    def evaluate(self, pairs: Iterable[Pair], **options: Any) -> dict[str, Any]:
        """The scores that the `evaluate` command prints."""
        from transformer.inference.evaluating import evaluate

        return evaluate(self, list(pairs), **options).scores

    def attention(self, source: str, target: str | None = None, **options: Any) -> "AttentionMaps":
        """What every head attends to. With no `target`, the model translates. A language model takes one text."""
        from transformer.inference.looking import heads_of
        from transformer.plots.attention import AttentionMaps

        if not isinstance(source, str) or not source.strip():
            raise UserError(f"The source is {source!r}. Give one sentence.")
        if not self.config.model.num_encoder_layers:
            if target is not None:
                raise UserError("A language model has one text. Give it as --source, and leave out --target.")
            source, target = "", source
        given = self._encode([source], [1], "source")[0] if source else []
        if target is None:
            config = with_options(self.config.decode, options)
            ((best,),) = self._decode([Request(given, [], len(given) + config.max_extra_length, 1)], config, 1)
            target, written = best.text, self.vocabulary.ids(best.pieces)
        else:
            (written,) = self._encode([target], [1], "target")
        ensemble = self.ensemble.in_dtype(with_options(self.config.decode, options).dtype)
        return AttentionMaps(source, target, heads_of(ensemble, self.vocabulary, given, written))

    def _encode(self, texts: Sequence[str], lines: Sequence[int], side: str) -> list[list[int]]:
        eos, most = self.vocabulary.eos, self.ensemble.max_length
        encoded = [[*pieces, eos] for pieces in self.vocabulary.encode([nfc(text) for text in texts])]
        for line, pieces in zip(lines, encoded, strict=True):
            if len(pieces) > most:
                log.warning(
                    f"line {line}: the {side} has {len(pieces):,} pieces, and is cut to data.max_length={most}."
                )
                # A source must still end. A target must not be scored as if it ended here.
                pieces[most - 1 :] = [eos if side == "source" else pieces[most - 1]]
        return encoded

    def _forced(self, text: str, flag: str) -> list[int]:
        (pieces,) = self.vocabulary.encode([nfc(text).rstrip(" ")])
        if len(pieces) >= self.ensemble.max_length:
            most = self.ensemble.max_length - 1
            raise UserError(f"{flag} has {len(pieces):,} pieces, but this model takes at most {most}. Shorten it.")
        return pieces

    def _decode(self, requests: list[Request], config: DecodeConfig, count: int) -> list[list[Hypothesis]]:
        require_nbest(config, count)
        draws = {"beam": 1, "sample": count, "mbr": config.samples}[config.strategy]
        rows = [
            request._replace(limit=int(min(request.limit, self.ensemble.most_positions)), draw=draw)
            for request in requests
            for draw in range(draws)
        ]
        with progress_bar("Decoding", total=len(rows), unit=" rows", delay=1) as bar:
            found = search(self.ensemble.in_dtype(config.dtype), self.vocabulary, rows, config, count, bar.update)
        groups = ([one for row in found[start : start + draws] for one in row] for start in range(0, len(rows), draws))
        return [self._rank(group, config)[:count] for group in groups]

    def _rank(self, found: list[Found], config: DecodeConfig) -> list[Hypothesis]:
        if not found or any(math.isnan(one.score) for one in found):
            raise UserError("The model's probabilities are not finite. Choose an earlier --checkpoint.")
        texts = [_LINE_BREAK.sub(" ", self.vocabulary.decode(one.tokens)) for one in found]
        scores = expected_chrf(texts) if config.strategy == "mbr" else [one.score for one in found]
        hypotheses = [
            Hypothesis(text, score, one.log_probability, self.vocabulary.pieces(one.tokens))
            for text, score, one in zip(texts, scores, found, strict=True)
        ]
        return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)


def _listed(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str):
        raise UserError(f"Pass a list of sentences, as in [{texts[:40]!r}], and not one string.")
    return list(texts)
