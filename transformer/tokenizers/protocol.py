"""What the rest of the package asks of a tokenizer."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol, Self, overload

from transformer.config.schema import DataConfig
from transformer.errors import UserError

Side = Literal["source", "target"]
SYNTHETIC_TAG = "<synthetic>"


def language_tag(language: str) -> str:
    return f"<2{language.casefold()}>"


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
    source_prefix: str = ""
    is_causal_lm: bool = False
    tags: tuple[str, ...] = ()  # They go before each source.
    languages: Mapping[str, int] = MappingProxyType({})  # The token of each, if the model must be told.
    codes: Mapping[str, str] = MappingProxyType({})  # Its names for the source's and the target's, if it is told them.
    # As GPT-2's: a prompt has no start token, and the text has line breaks.
    is_of_documents: bool = False

    def directed(self, data: DataConfig) -> Self:
        """A copy that frames text for these languages and this task."""
        directed = copy.copy(self)
        directed.source_prefix = data.source_prefix
        directed.is_causal_lm = data.task == "causal_lm"
        directed.tags = (language_tag(data.target_language),) if data.directions and not self.languages else ()
        return directed

    def merge_scores(self) -> dict[str, float]:
        raise UserError("data.bpe_dropout needs a SentencePiece vocabulary of type bpe, such as `train` learns.")

    def exported_files(self) -> Mapping[str, bytes]:
        """As another library should open them."""
        return self.files

    def left_to_the_user(self) -> str:
        """Describes what they must put before each source there."""
        pieces = [piece for tag in self.tags for piece in self.pieces(self.tag_ids(tag))]
        parts = [f"the pieces {pieces}" if pieces else "", repr(self.source_prefix) if self.source_prefix else ""]
        return " and then ".join(filter(None, parts))

    def tag_ids(self, tag: str) -> list[int]:
        """Its reserved token. Where there is none, it is spelt in ordinary pieces."""
        return self.encode(f"({tag.strip('<>')})", "source")

    def encode_all(self, texts: Sequence[str], side: Side) -> list[list[int]]: ...

    def decode(self, ids: Sequence[int]) -> str:
        """Without the special tokens."""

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
        if side == "target":
            return [self.special_tokens[side].around(ids) for ids in self.encode_all(texts, side)]
        tags = [token for tag in self.tags for token in self.tag_ids(tag)]
        encoded = self.encode_all([self.source_prefix + text for text in texts], side)
        return [self._around_source().around(tags + ids) for ids in encoded]

    def cut(self, framed: list[int], side: Side, most: int) -> list[int]:
        """To `most` tokens. A source must still end. A target must not seem to end where it does not."""
        if len(framed) <= most:
            return framed
        after = self._around_source().after if side == "source" else ()
        return [*framed[: most - len(after)], *after]

    def _around_source(self) -> SpecialTokens:
        """A language model's prompt runs on into its text. Any other source must end, even if it is GPT-2's."""
        before, after = self.special_tokens["source"]
        return SpecialTokens() if self.is_causal_lm else SpecialTokens(before, after or (self.eos,))
