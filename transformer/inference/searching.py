"""From token ids to ranked hypotheses: each request's limits, its logits processors, and the text of its results."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformer import plugins
from transformer.config.fields import listed
from transformer.config.schema import Config, DecodeConfig
from transformer.console import progress_bar
from transformer.decoding.mbr import expected_utilities
from transformer.decoding.stops import Stops, before_any
from transformer.errors import UserError
from transformer.evaluation.metrics import scorer_of
from transformer.inference.ensemble import Ensemble
from transformer.inference.options import require_nbest
from transformer.inference.requests import Request
from transformer.inference.scheduler import Found, search
from transformer.tokenizers.protocol import Tokenizer

_processors: dict[Any, Any] = {}  # A search is compiled for each object, so each is made once.


class Hypothesis(NamedTuple):
    """`score` ranks it: the log-probability over the length penalty, or for MBR the expected utility."""

    text: str
    score: float
    log_probability: float
    pieces: list[str]


@dataclasses.dataclass(frozen=True)
class Searcher:
    config: Config
    decode: DecodeConfig
    tokenizer: Tokenizer
    positions: float
    draft: Ensemble | None = None

    def request(self, source: list[int], forced: list[int], line: int, text: str) -> Request:
        """A target's first special tokens count among the new ones, and cost nothing, as in Transformers."""
        decode, tokenizer = self.decode, self.tokenizer
        first = tokenizer.special_tokens["target"].before if decode.force_first else ()
        own = len(source) - tokenizer.tokens_in_shots
        usual = min(own + decode.max_extra_length, self.config.data.target_max_length or math.inf)
        most = decode.max_tokens or max(usual, decode.min_tokens)
        room = self.positions - (0 if self.config.model.has_encoder else len(source))
        if len(first) + len(forced) >= room:
            raise UserError(f"Line {line} and --prefix together leave none of the model's positions. Shorten one.")
        limit = int(min(len(forced) + max(most, len(first) + 1), room))
        shortest = len(forced) + decode.min_tokens
        return Request(source, tokenizer.start, [*first, *forced], limit, line, 0, shortest, len(first), text=text)

    def continuation(self, start: int, ids: list[int], line: int, text: str) -> Request:
        request, decode = self.request([], ids, line, text)._replace(start=start), self.decode
        # Only the exact rule ranks whole texts, so only it needs the prompt's own probability.
        if decode.strategy == "beam" and decode.beam_size > 1 and decode.stopping == "exact":
            return request
        return request._replace(unscored=len(ids), uncounted=len(ids))

    def search(self, ensemble: Ensemble, requests: Sequence[Request], count: int) -> list[list[Hypothesis]]:
        """Each text starts with its request's prefix."""
        require_nbest(self.decode, count)
        if self.decode.strategy == "mbr":
            scorer_of(self.decode.utility, self.config.data.target_language)  # Refuses a wrong one before the work.
        draws = {"beam": 1, "sample": count, "mbr": self.decode.samples}[self.decode.strategy]
        rows, processors = [one._replace(draw=draw) for one in requests for draw in range(draws)], self._processors()
        ensemble = ensemble.with_draft(self.draft) if self.draft else ensemble
        with progress_bar("Decoding", total=len(rows), unit=" rows", delay=1) as bar, plugins.explaining_mistakes():
            found = search(ensemble, self.tokenizer, rows, self.decode, processors, count, bar.update)
        groups = ([one for row in found[start : start + draws] for one in row] for start in range(0, len(rows), draws))
        each = list(map(self._as_text, groups, requests))
        if self.decode.strategy == "mbr":
            each = self._by_utility(each, [request.text for request in requests])
        return [sorted(hypotheses, key=lambda one: -one.score)[:count] for hypotheses in each]

    def reaches_its_limit(self, best: Hypothesis, request: Request) -> bool:
        if len(best.pieces) < request.limit:
            return False
        return self.decode.force_last or self.tokenizer.ids(best.pieces[-1:])[0] not in self.tokenizer.ends

    def text_after(self, given: list[int], new: Sequence[int]) -> tuple[str, str]:
        """Of the given tokens and of the new ones, which are decoded together. The second ends before any stop."""
        whole = self.tokenizer.decode([*given, *new])
        start = len(os.path.commonprefix([self.tokenizer.decode(given), whole])) if given else 0
        return whole[:start], before_any(whole, self._stops, start)[start:]

    @property
    def _stops(self) -> tuple[str, ...]:
        return self.decode.stop + ("\n",) * self.tokenizer.is_prompted

    def _processors(self) -> tuple[Any, ...]:
        def once(key: Any, make: Any) -> Any:
            key = key, self.tokenizer.sha256
            return _processors[key] if key in _processors else _processors.setdefault(key, make(self.tokenizer))

        classes = [plugins.load("decode.processors", name) for name in listed(self.decode.processors)]
        with plugins.explaining_mistakes():
            own = tuple(once(kind, kind) for kind in classes)
        stops = self._stops
        return (*own, once(stops, lambda tokenizer: Stops(stops, tokenizer.token_bytes()))) if stops else own

    def _as_text(self, found: list[Found], request: Request) -> list[Hypothesis]:
        if not found or any(math.isnan(one.score) for one in found):
            if self.decode.processors:
                raise UserError(
                    f"For line {request.line}, {self.decode.processors} leaves no output with a finite score."
                )
            raise UserError("The model's probabilities are not finite. Choose an earlier --checkpoint.")
        given = len(request.prefix) if self._stops else 0
        texts = ["".join(self.text_after(one.tokens[:given], one.tokens[given:])) for one in found]
        return [
            Hypothesis(text, one.score, one.log_probability, self.tokenizer.pieces(one.tokens))
            for text, one in zip(texts, found, strict=True)
        ]

    def _by_utility(self, groups: list[list[Hypothesis]], sources: list[str]) -> list[list[Hypothesis]]:
        texts = [[one.text for one in group] for group in groups]
        scores = expected_utilities(texts, sources, self.decode.utility, self.config.data.target_language)
        return [
            [one._replace(score=score) for one, score in zip(*both, strict=True)]
            for both in zip(groups, scores, strict=True)
        ]
