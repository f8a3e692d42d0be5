"""What the rest of the package asks of a tokenizer."""

import copy
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol, Self, overload

import numpy as np
from jaxtyping import Integer

from transformer.config.schema import DataConfig
from transformer.corpora import templates
from transformer.corpora.languages import Languages
from transformer.errors import UserError
from transformer.tokenizers.growth import BYTE, Growth

Side = Literal["source", "target"]
SYNTHETIC_TAG = "<synthetic>"
SENTINELS = tuple(f"<extra_id_{number}>" for number in range(100))  # As T5 names them.


def language_tag(language: str) -> str:
    return f"<2{language.casefold()}>"


def framing_of(data: DataConfig) -> tuple[str, str]:
    """The text that goes before and after every source, in training and in use."""
    has_frame = bool(data.source_template) and templates.is_frame(data.source_template)
    before, after = _literals(data.source_template, data) if has_frame else ("", "")
    return data.source_prefix + before, after


def _literals(template: str, data: DataConfig) -> list[str]:
    return templates.parts(template, Languages(data.source_language, data.target_language)) if template else []


class SpecialTokens(NamedTuple):
    """Those around a source or a target."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()

    def around(self, ids: Sequence[int]) -> list[int]:
        return [*self.before, *ids, *self.after]


class Tokenizer(Protocol):
    """Turns text into ids and back, and knows how the model wants a source and a target framed."""

    files: Mapping[str, bytes]  # As they lie in a workdir.
    sha256: str
    size: int
    start: int  # The decoder's first input.
    eos: int
    unknown: int
    never_written: tuple[int, ...]
    special_tokens: Mapping[Side, SpecialTokens]
    never_sampled: tuple[int, ...] = ()  # Control characters, and bytes that are in no text.
    own_mask: int | None = None  # A published encoder's.
    spells_everything: bool  # In bytes, at worst.
    framing: tuple[str, str] = ("", "")
    joints: Mapping[Side, Sequence[str]] = MappingProxyType({})  # The literal text of a template that joins columns.
    runs_on: bool = False  # A language model's prompt runs on into its text, with no token between.
    tags: tuple[str, ...] = ()  # They go before each source.
    languages: Mapping[str, int] = MappingProxyType({})  # The token of each, if the model must be told.
    codes: Mapping[str, str] = MappingProxyType({})  # Its names for the source's and the target's, if it is told them.
    # Of a published language model. Its text has line breaks, and spells its special tokens in letters.
    is_of_documents: bool = False
    needs_start: bool = True  # Before a prompt to continue.
    has_chat_template: bool = False
    is_chat: bool = False  # A source is the user's message.
    is_prompted: bool = False  # A target follows its source as in a list of examples, and a line break ends it.
    shots: Sequence[tuple[str, str]] = ()  # Pairs that go before every source.

    def directed(self, data: DataConfig) -> Self:
        """A copy that frames text for these languages and this task."""
        directed = copy.copy(self)
        directed.framing = framing_of(data)
        joining = "" if templates.is_frame(data.source_template or "{source}") else data.source_template
        directed.joints = {"source": _literals(joining, data), "target": _literals(data.target_template, data)}
        directed.is_chat = data.chat and not data.is_running_text
        if directed.is_chat and not self.has_chat_template:
            raise UserError("This model's tokenizer has no chat template. Leave out --chat, or set data.chat=false.")
        directed.is_prompted = data.prompted and not (data.chat or data.is_running_text)
        directed.runs_on = data.task in ("causal_lm", "prefix_lm") or directed.is_prompted
        directed.tags = (language_tag(data.target_language),) if data.directions and not self.languages else ()
        return directed

    @property
    def ends(self) -> tuple[int, ...]:
        """Any of them ends an output."""
        return (self.eos,)

    @property
    def tokens_in_shots(self) -> int:
        return len(self.framed([""], "source")[0]) if self.shots else 0

    def replies_in(self, source: str) -> list[range]:
        """Where a conversation's earlier replies lie in the framed source, if the decoder reads them."""
        return []

    def last_reply(self, source: str, target: str) -> list[int]:
        """The target of a conversation, if a chat template says how to write it."""
        return []

    def token_bytes(self) -> list[bytes]:
        """What each token adds to a text."""
        pieces = self.pieces(range(self.size))
        return [bytes.fromhex(one[3:5]) if BYTE.fullmatch(one) else one.replace("▁", " ").encode() for one in pieces]

    def of_prompt(self, text: str) -> list[int]:
        """In which a special token's name is that token."""
        return self._filled([""], "target", text, "")[0]

    @functools.cached_property
    def sentinels(self) -> list[int]:
        """They stand for the spans that span corruption takes out. A vocabulary has all or none."""
        return self.ids(SENTINELS) if all(map(self.has, SENTINELS)) else []

    @property
    def mask(self) -> int:
        return self.sentinels[0] if self.own_mask is None else self.own_mask

    def has(self, piece: str) -> bool: ...

    def merge_scores(self) -> dict[str, float]:
        raise UserError("data.bpe_dropout needs a SentencePiece vocabulary of type bpe, such as `train` learns.")

    def exported_files(self) -> Mapping[str, bytes]:
        """As another library should open them."""
        return self.files

    def left_to_the_user(self) -> str:
        """Describes what they must put around each source there."""
        pieces = [piece for tag in self.tags for piece in self.pieces(self.tag_ids(tag))]
        before = [f"the pieces {pieces}" if pieces else "", repr(self.framing[0]) if self.framing[0] else ""]
        return self._advice(" and then ".join(filter(None, before)))

    def count_unknown(self, ids: Sequence[int]) -> int:
        return 0 if self.unknown in self.ends else list(ids).count(self.unknown)

    def missing_pieces(self, texts: Sequence[str], side: Side) -> set[str]:
        """What the vocabulary would need, to spell these texts."""

    def loses_spaces(self, texts: Sequence[str]) -> bool:
        """Whether decoding would delete a space of these targets."""
        return False

    def missing_languages(self, data: DataConfig) -> list[str]:
        """Of a multilingual model, those of a run's languages that have no token."""

    def spellings(self, words: Sequence[str]) -> list[list[tuple[str, ...]]]:
        """Each word's pieces, in the runs that a subword may span."""
        return [[tuple(self.pieces(ids))] for ids in self.encode_all(words, "target")]

    def grown(self, growth: Growth) -> "Tokenizer": ...

    def named_tokens(self) -> Mapping[str, int]:
        """Those that are tokens in a template, but text in a corpus."""
        return {self.pieces([self.eos])[0]: self.eos}

    def tag_ids(self, tag: str) -> list[int]:
        """Its reserved token. Where there is none, it is spelt in ordinary pieces."""
        return self.encode(f"({tag.strip('<>')})", "source")

    def encode_all(self, texts: Sequence[str], side: Side) -> list[list[int]]: ...

    def encode_to_arrays(self, texts: Sequence[str]) -> list[Integer[np.ndarray, " _"]]:
        """As `encode`, for much text."""
        return [np.array(ids, np.int32) for ids in self.encode_all(texts, "target")]

    def decode(self, ids: Sequence[int]) -> str:
        """Without padding, and the start, end and language tokens. An unknown token shows as ⁇."""

    def pieces(self, ids: Iterable[int]) -> list[str]: ...

    def legible_pieces(self, ids: Iterable[int]) -> list[str]:
        """For pictures: with ▁ where a word starts."""
        return self.pieces(ids)

    def ids(self, pieces: Iterable[str]) -> list[int]: ...

    @overload
    def encode(self, text: str, side: Side = ...) -> list[int]: ...  # type: ignore[overload-overlap]
    @overload
    def encode(self, text: Sequence[str], side: Side = ...) -> list[list[int]]: ...
    def encode(self, text: Any, side: Side = "target") -> Any:
        """The ids of a text, or of each in a list, with no special token."""
        return self.encode_all([text], side)[0] if isinstance(text, str) else self.encode_all(list(text), side)

    def framed(self, texts: Sequence[str], side: Side) -> list[list[int]]:
        """Sources as the model reads them, or targets as the decoder must write them."""
        if isinstance(texts, str) or side not in ("source", "target"):
            raise UserError('`framed` takes a list of texts and a side, as in framed(["A dog."], "source").')
        if self.is_prompted:
            return self._prompted(texts, side)
        if side == "target":
            return [self.special_tokens[side].around(ids) for ids in self._filled(texts, side, "", "")]
        tags = [token for tag in self.tags for token in self.tag_ids(tag)]
        return [self._around_source().around(tags + ids) for ids in self._filled(texts, side, *self.framing)]

    def cut(self, framed: list[int], side: Side, most: int) -> list[int]:
        """To `most` tokens. A source must still end. A target must not seem to end where it does not."""
        if len(framed) <= most:
            return framed
        suffix = self._filled([""], side, "", self.framing[1].strip())[0] if self.framing[1] else []
        after = [*suffix, *self._around_source().after][-max(most - 1, 1) :] if side == "source" else []
        return [*framed[: most - len(after)], *after]

    def _prompted(self, texts: Sequence[str], side: Side) -> list[list[int]]:
        """The space before a target is its own, as in any text that the model has read."""
        before, after = self.framing
        if side == "target":
            letter, space = ("\n", "") if after.endswith("\n") else ("a", " ")
            return [ids[len(self.encode(letter)) :] for ids in self._filled(texts, side, letter + space, "\n")]
        sources = self._filled([*(source for source, _ in self.shots), *texts], side, before, after.rstrip(" "))
        targets = self._prompted([target for _, target in self.shots], "target")
        shown = [token for pair in zip(sources, targets, strict=False) for ids in pair for token in ids]
        return [shown + ids for ids in sources[len(self.shots) :]]

    def _filled(self, texts: Sequence[str], side: Side, before: str, after: str) -> list[list[int]]:
        """A special token that a template names is that token. In the user's own text it stays text."""
        joints = self.joints.get(side, ())
        named = self.named_tokens() if before or after or any(joints) else {}
        if not any(name in literal for name in named for literal in (before, after, *joints)):
            return self.encode_all([before + text + after for text in texts], side)
        pattern = re.compile(f"({'|'.join(map(re.escape, named))})")

        def of_text(text: str) -> list[int]:
            parts = pattern.split(before)  # Text and tokens, in turn.

            def add(plain: str, literal: str) -> None:
                first, *rest = pattern.split(literal)
                parts[-1:] = [parts[-1] + plain + first, *rest]

            for joint in filter(None, joints):
                plain, found, text = text.partition(joint)
                add(plain, found)
            add(text, after)
            encoded = self.encode_all(parts[::2], side)
            tokens = [[named[name]] for name in parts[1::2]]
            return [token for ids, one in zip(encoded, [*tokens, []], strict=True) for token in (*ids, *one)]

        return list(map(of_text, texts))

    def _advice(self, before: str) -> str:
        around = [f"{before} before" if before else "", f"{self.framing[1]!r} after" if self.framing[1] else ""]
        return " and ".join(filter(None, around))

    def _around_source(self) -> SpecialTokens:
        """A source that a decoder is tuned on must end, even if it is GPT-2's."""
        before, after = self.special_tokens["source"]
        return SpecialTokens() if self.runs_on else SpecialTokens(before, after or (self.eos,) * self.is_of_documents)
