"""A SentencePiece vocabulary, shared by both languages, that gives any text back unchanged."""

import hashlib
import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import sentencepiece
from etils import epath

from transformer.config.schema import DataConfig
from transformer.errors import UserError
from transformer.tokenizers.growth import Growth, grown_model, read_model
from transformer.tokenizers.protocol import Side, SpecialTokens, Tokenizer, language_tag

FILE = "vocabulary.model"
_SPACE_MARK = "▁"
_NO_TEXT = bytes([*range(0x09), *range(0x0B, 0x20), 0x7F, 0xC0, 0xC1, *range(0xF5, 0x100)])
_LONGEST_SAMPLE_LINE = 1000  # Characters. Longer lines are cut up, as SentencePiece would skip them.


class SentencePieceTokenizer(Tokenizer):
    """The end token also starts the decoder. Padding is told by segment, so it needs no token."""

    def __init__(self, serialised: bytes) -> None:
        self.files = {FILE: serialised}
        self.sha256 = hashlib.sha256(serialised).hexdigest()
        self._pieces = sentencepiece.SentencePieceProcessor(model_proto=serialised)
        self.size: int = self._pieces.vocab_size()
        self.eos = self.start = self._pieces.eos_id()
        self.special_tokens = dict.fromkeys(("source", "target"), SpecialTokens(after=(self.eos,)))
        self.unknown: int = self._pieces.unk_id()
        controls = [token for token, is_so in enumerate(self._pieces.is_control(list(range(self.size)))) if is_so]
        specials = {self.unknown, self._pieces.bos_id(), self._pieces.pad_id(), *controls}
        self.never_written = tuple(sorted(specials - {-1, self.eos}))
        in_bytes = self.ids(f"<0x{byte:02X}>" for byte in range(256))
        self.spells_everything = self.unknown not in in_bytes
        self._bytes = {token: byte for byte, token in enumerate(in_bytes) if self.spells_everything}
        self.never_sampled = tuple(token for token, byte in self._bytes.items() if byte in _NO_TEXT)

    @classmethod
    def load(cls, path: epath.Path) -> "SentencePieceTokenizer":
        try:
            vocabulary = cls(path.read_bytes() or b"empty")
        except OSError as error:
            raise UserError(f"Cannot read the vocabulary {path}: {error.strerror}.") from None
        except (RuntimeError, ValueError):
            raise UserError(f"{path} is not a SentencePiece model. Name a .model file.") from None
        if vocabulary.eos < 0:
            raise UserError(f"{path} has no end-of-sentence piece. Train it with an eos_id of 0 or more.")
        return vocabulary

    @classmethod
    def learn(cls, sentences: Iterable[str], size: int, reserved: Sequence[str] = ()) -> "SentencePieceTokenizer":
        """Byte-pair encoding with no normalisation. Rare characters are spelt in bytes. No text becomes `reserved`."""
        model = io.BytesIO()
        step = _LONGEST_SAMPLE_LINE
        controls: dict[str, Any] = {"control_symbols": list(reserved)} if reserved else {}
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=(text[i : i + step] for text in sentences for i in range(0, len(text), step)),
                model_writer=model,
                model_type="bpe",
                vocab_size=size,
                normalization_rule_name="identity",
                remove_extra_whitespaces=False,
                byte_fallback=True,
                character_coverage=0.9999,
                unk_id=0,
                eos_id=1,
                bos_id=-1,
                minloglevel=2,
                **controls,
            )
        except (RuntimeError, ValueError) as error:
            if most := re.search(r"too high.*<= (\d+)", str(error)):
                # At the most, every word is a piece of its own, and a small corpus teaches none of them well.
                advised = f"--config.data.vocab_size={min(int(most[1]), max(int(most[1]) // 4, 600))}"
                remedy = f"is too large for this corpus. Set it to {most[1]} or less, such as {advised}"
            elif least := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
                remedy = f"cannot hold the 256 bytes and this corpus's characters. Set it to {least[1]} or more"
            else:
                remedy = f"could not be learnt from this corpus: {error}"
            raise UserError(f"A vocabulary of data.vocab_size={size} {remedy}.") from None
        return cls(model.getvalue())

    @classmethod
    def of_characters(cls, characters: Iterable[str], reserved: Sequence[str] = ()) -> "SentencePieceTokenizer":
        """With no subwords. Any other character is spelt in bytes."""
        model = read_model()
        model.trainer_spec.model_type, model.trainer_spec.byte_fallback = "BPE", True
        model.trainer_spec.unk_id, model.trainer_spec.eos_id, model.trainer_spec.bos_id = 0, 1, -1
        model.normalizer_spec.name = "identity"
        model.normalizer_spec.add_dummy_prefix = model.normalizer_spec.remove_extra_whitespaces = False
        kinds = {"UNKNOWN": ["<unk>"], "CONTROL": ["</s>", *reserved], "BYTE": [f"<0x{n:02X}>" for n in range(256)]}
        kinds["NORMAL"] = sorted({*characters, _SPACE_MARK} - {" ", "\0"})
        for kind, pieces in kinds.items():
            for piece in pieces:
                model.pieces.add(piece=piece, type=kind)
        return cls(model.SerializeToString())

    def missing_pieces(self, texts: Sequence[str], side: Side) -> set[str]:
        unspelt = [text for text, ids in zip(texts, self.encode(texts), strict=True) if self.unknown in ids]
        letters = {letter for text in unspelt for letter in self._pieces.normalize(text)}
        return {letter for letter in letters if self._pieces.piece_to_id(letter) == self.unknown}

    def missing_languages(self, data: DataConfig) -> list[str]:
        is_multilingual = any(piece.startswith("<2") for piece in self.pieces(self.never_written))
        targets = dict.fromkeys(target for _, target in data.every_direction if data.directions and is_multilingual)
        return [target for target in targets if self.ids([language_tag(target)]) == [self.unknown]]

    def grown(self, growth: Growth) -> "SentencePieceTokenizer":
        return SentencePieceTokenizer(
            grown_model(self.files[FILE], growth, [*map(language_tag, growth.languages), *growth.sentinels])
        )

    def has(self, piece: str) -> bool:
        return self._pieces.piece_to_id(piece) != self.unknown

    def merge_scores(self) -> dict[str, float]:
        """Of the pieces of text. The higher, the sooner it is merged."""
        model = read_model(self.files[FILE])
        if model.trainer_spec.model_type != model.trainer_spec.BPE:
            return super().merge_scores()
        return {piece.piece: piece.score for piece in model.pieces if piece.type == piece.NORMAL}

    def tag_ids(self, tag: str) -> list[int]:
        return [token] if (token := self._pieces.piece_to_id(tag)) != self.unknown else super().tag_ids(tag)

    def encode_all(self, texts: Sequence[str], side: Side) -> list[list[int]]:
        encoded = self._pieces.encode(list(texts), num_threads=_cores() if sum(map(len, texts)) > 20_000 else 1)
        pairs = zip(texts, encoded, strict=True)
        return [self._encode_with_space_mark(text) if _SPACE_MARK in text else ids for text, ids in pairs]

    def encode_to_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Python's integers would be made on one core."""
        if any(_SPACE_MARK in text for text in texts):
            return super().encode_to_arrays(texts)
        return self._pieces.encode(list(texts), num_threads=_cores(), return_type="numpy")

    def decode(self, ids: Sequence[int]) -> str:
        text = self._pieces.decode([int(token) for token in ids])
        return self._pieces.decode(list(self._without_stray_bytes(ids))) if "\ufffd" in text else text

    def pieces(self, ids: Iterable[int]) -> list[str]:
        return self._pieces.id_to_piece(list(ids))

    def ids(self, pieces: Iterable[str]) -> list[int]:
        return self._pieces.piece_to_id(list(pieces))

    def _without_stray_bytes(self, ids: Sequence[int]) -> Iterator[int]:
        """A model may write bytes that make no character."""
        tokens = {byte: token for token, byte in self._bytes.items()}
        for is_bytes, run in itertools.groupby(map(int, ids), self._bytes.__contains__):
            if is_bytes:
                valid = bytes(self._bytes[token] for token in run).decode(errors="ignore").encode()
                yield from (tokens[byte] for byte in valid)
            else:
                yield from run

    def _encode_with_space_mark(self, text: str) -> list[int]:
        """SentencePiece writes spaces as ▁, so a real ▁ would come back as a space unless it is spelt in bytes."""
        null, *mark = (self._pieces.piece_to_id(f"<0x{byte:02X}>") for byte in f"\0{_SPACE_MARK}".encode())
        if null == self.unknown:  # A user's own vocabulary may have no bytes.
            return self._pieces.encode(text)
        # NUL never joins a piece, so it can hold the mark's place.
        originals = iter(re.findall(f"[\0{_SPACE_MARK}]", text))
        ids = self._pieces.encode(text.replace(_SPACE_MARK, "\0"))
        return [new for old in ids for new in (mark if old == null and next(originals) == _SPACE_MARK else [old])]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
