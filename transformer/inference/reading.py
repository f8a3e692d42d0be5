"""A caller's texts as the tokens that a model reads. Only a run that was trained with `data.truncate` cuts any."""

import dataclasses
from collections.abc import Sequence

from transformer.config.schema import Config, DecodeConfig
from transformer.console import warn_of_line
from transformer.corpora.conversations import Conversation
from transformer.corpora.corpus import nfc
from transformer.corpora.languages import Pair
from transformer.corpora.sentences import halves, split
from transformer.data.batch import Example
from transformer.errors import UserError
from transformer.inference.texts import tidy
from transformer.tokenizers.protocol import Tokenizer

_LONGEST = 4096  # Tokens in a source or a target, unless the run was trained on more. Attention is quadratic in them.


@dataclasses.dataclass(frozen=True)
class Reader:
    config: Config
    decode: DecodeConfig
    tokenizer: Tokenizer
    positions: float

    def parts(self, texts: Sequence[str], by_sentence: bool) -> list[list[str]]:
        """What to translate apart. No sentence is longer than the model has learnt, and no text than it can read."""
        data, groups = self.config.data, [[text] for text in texts]
        if by_sentence:
            sentences = (
                [] if isinstance(text, Conversation) else split(tidy(text), data.source_language) for text in texts
            )
            groups = [several if len(several) > 1 else whole for several, whole in zip(sentences, groups, strict=True)]
        if data.truncate:
            return groups
        most = min(self._room(), data.max_length + self.tokenizer.tokens_in_shots) if by_sentence else self._room()

        def within(text: str, length: int) -> list[str]:
            if length <= most or len(text) < 2 or isinstance(text, Conversation):
                return [text]
            both = list(filter(None, halves(text)))
            return [part for half, ids in zip(both, self._framed(both), strict=True) for part in within(half, len(ids))]

        if self.tokenizer.tokens_in_shots >= most:
            raise UserError(
                f"The examples alone have {self.tokenizer.tokens_in_shots:,} tokens, which is too many. Lower --shots."
            )
        lengths = map(len, self._framed([text for group in groups for text in group]))
        return [[part for text in group for part in within(text, next(lengths))] for group in groups]

    def sources(self, texts: Sequence[str], lines: Sequence[int]) -> list[list[int]]:
        """For decoding."""
        sources = [self._cut(ids, line, self._room()) for ids, line in zip(self._framed(texts), lines, strict=True)]
        for ids, line in zip(sources, lines, strict=True):
            if len(ids) > self._room():
                raise UserError(
                    f"Line {line} has {len(ids):,} tokens, but this model reads at most {self._room():,} at once. "
                    "Plain `translate` takes it in parts."
                )
            if self.tokenizer.count_unknown(ids):
                warn_of_line(line, "the source has characters that the model cannot read.")
        return sources

    def examples(self, pairs: Sequence[Pair], lines: Sequence[int]) -> list[Example]:
        sources = self._framed([source for source, _ in pairs])
        targets = self.tokenizer.framed([nfc(target) for _, target in pairs], "target")
        return list(map(self.shortened, map(Example, sources, targets), lines))

    def shortened(self, example: Example, line: int) -> Example:
        return example._replace(source=self._cut(list(example.source), line, self._room(len(example.target))))

    def excess(self, example: Example) -> str | None:
        """Why the model cannot read all of this example, if it cannot."""
        lengths = {"the source has": len(example.source), "the target has": len(example.target)}
        excess = [(words, length, float(self.longest)) for words, length in lengths.items()]
        if not self.config.model.has_encoder:
            excess.append(("the source and the target have", sum(lengths.values()), self.positions))
        return next(
            (f"{words} {n:,} tokens, past this model's {most:,.0f}" for words, n, most in excess if n > most), None
        )

    def require_whole(self, examples: Sequence[Example], lines: Sequence[int]) -> None:
        for example, line in zip(examples, lines, strict=True):
            if excess := self.excess(example):
                raise UserError(f"In line {line}, {excess}. Split it, or leave it out.")

    @property
    def longest(self) -> int:
        return int(min(self.positions, max(_LONGEST, self.config.data.max_length)))

    def _room(self, output: int | None = None) -> int:
        """The most tokens in a source. In a decoder-only model, it shares the positions with the output."""
        if self.config.model.has_encoder:
            return self.longest
        output = output or self.decode.max_tokens or self.decode.max_extra_length + 1
        return int(min(self.longest, self.positions - min(output, self.longest / 2)))

    def _framed(self, texts: Sequence[str]) -> list[list[int]]:
        tidied = [
            nfc(text if self.decode.keep_whitespace or isinstance(text, Conversation) else tidy(text)) for text in texts
        ]
        sources = self.tokenizer.framed(tidied, "source")
        if self.config.translates or self.config.model.has_encoder:
            return sources
        return [ids if text else [] for text, ids in zip(texts, sources, strict=True)]  # It needs no prompt.

    def _cut(self, source: list[int], line: int, room: int) -> list[int]:
        if not self.config.data.truncate or len(source) <= (most := min(room, self.config.data.max_length)):
            return source
        fault = f"the source is cut to {most:,} tokens, as in training, before it is translated or scored."
        warn_of_line(line, "the source is cut, as in training, before it is translated or scored.", fault)
        return self.tokenizer.cut(source, "source", most)
