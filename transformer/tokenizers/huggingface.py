"""A published model's tokenizer. Transformers turns text into ids, and framing.json says what goes around them."""

import functools
import hashlib
import importlib.util
import json
import logging
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from transformer.config.schema import DataConfig
from transformer.console import warn_once
from transformer.corpora.languages import find_label, lacking
from transformer.errors import UserError
from transformer.tokenizers.protocol import Side, SpecialTokens, Tokenizer

FOLDER = "tokenizer"
FRAMING = f"{FOLDER}/framing.json"
ORIGINAL_CONFIG = f"{FOLDER}/config.json"
_SETTINGS = f"{FOLDER}/tokenizer_config.json"


class HuggingFaceTokenizer(Tokenizer):
    """In the framing, "source" and "target" stand for the tokens of those languages, which `directed` fills in."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = files
        self._framing = framing = json.loads(files[FRAMING])
        self._library = _Library(files, framing["size"], set(framing["languages"].values()))
        self.sha256 = hashlib.sha256(b"".join(files[name] for name in sorted(files))).hexdigest()
        self.size, self.eos, self.unknown = framing["size"], framing["eos"], framing["unknown"]
        self.never_written, self.languages = tuple(framing["never_written"]), framing["languages"]
        self.is_of_documents = framing["is_of_documents"]
        self._frame()

    def directed(self, data: DataConfig) -> Self:
        directed = super().directed(data)
        asked = {"source": data.source_language, "target": data.target_language}
        places = [self._framing["start"], *(token for side in asked for part in self._framing[side] for token in part)]
        directed.codes = {side: self._code(language, side) for side, language in asked.items() if side in places}
        directed._frame()
        return directed

    def exported_files(self) -> Mapping[str, bytes]:
        files = {name: content for name, content in self.files.items() if name != FRAMING}
        if "source" in self.codes:
            languages = {"src_lang": self.codes["source"], "tgt_lang": self.codes["target"]}
            files[_SETTINGS] = json.dumps(json.loads(files[_SETTINGS]) | languages, indent=2).encode()
        return files

    def left_to_the_user(self) -> str:
        is_marian = self.codes.keys() == {"target"}
        return repr(f">>{self.codes['target']}<< {self.source_prefix}") if is_marian else super().left_to_the_user()

    def encode_all(self, texts: Sequence[str], side: Side) -> list[list[int]]:
        encoded = self._encode(texts, side)
        if side == "source" and any(self._library.tags.intersection(ids[:1]) for ids in encoded):
            warn_once("A source starts with a language's token, and gets another. Use --target_language in its place.")
        only_text = self._library.only_text
        return [
            self._as_text(text, side) if only_text.intersection(ids) else ids
            for text, ids in zip(texts, encoded, strict=True)
        ]

    def decode(self, ids: Sequence[int]) -> str:
        pieces, tags = self._library.pieces, self._library.tags
        kept = [token for token in map(int, ids) if token in pieces and token not in tags]
        return self._library.tokenizer.decode(kept, skip_special_tokens=True)

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """A table may have more rows than its tokenizer has pieces."""
        return [self._library.pieces.get(token, f"<unused_{token}>") for token in map(int, ids)]

    def legible_pieces(self, ids: Iterable[int]) -> list[str]:
        """BART's and GPT-2's pieces are bytes in disguise, with Ġ for a space and none before the first word."""
        pieces, library = self.pieces(ids), self._library
        if "Ġ" not in library.ids or "▁" in library.ids:
            return pieces
        texts = [library.tokenizer.convert_tokens_to_string([piece]).replace(" ", "▁") for piece in pieces]
        first = int(pieces[:1] == [library.tokenizer.bos_token])
        return [f"▁{text.removeprefix('▁')}" if index == first else text for index, text in enumerate(texts)]

    def ids(self, pieces: Iterable[str]) -> list[int]:
        known = self._library.ids
        return [known[piece] if piece in known else int(re.sub(r"\D", "", piece)) for piece in pieces]

    def _encode(self, texts: Sequence[str], side: Side, **options: bool) -> list[list[int]]:
        given = {"text" if side == "source" else "text_target": list(texts)}
        return (
            self._library.tokenizer(**given, add_special_tokens=False, verbose=False, **options)["input_ids"]
            if texts
            else []
        )

    def _as_text(self, text: str, side: Side) -> list[int]:
        """Transformers would read a literal </s> as the end. It is spelt out, as far as the vocabulary can."""
        library, spelt = self._library, list[int]()
        for token in self._encode([text], side, split_special_tokens=True)[0]:
            is_literal = token in library.only_text
            spelt += (
                [library.ids.get(letter, self.unknown) for letter in library.pieces[token]] if is_literal else [token]
            )
        return spelt

    def _code(self, language: str, side: str) -> str:
        codes = list(self.languages)
        if (index := find_label(language, codes, "The model", side)) is None:
            raise lacking("The model", side, language, codes, most=len(codes))
        return codes[index]

    def _frame(self) -> None:
        tokens = {side: self.languages[code] for side, code in self.codes.items()}

        def filled(part: list[Any]) -> tuple[int, ...]:
            return tuple(tokens.get(token, token) for token in part)

        (self.start,) = filled([self._framing["start"]])
        self.special_tokens = {
            "source": SpecialTokens(*map(filled, self._framing["source"])),
            "target": SpecialTokens(*map(filled, self._framing["target"])),
        }


class _Library:
    """Transformers' own tokenizer. It takes seconds to import, so it is opened only once text comes."""

    def __init__(self, files: Mapping[str, bytes], size: int, tags: set[int]) -> None:
        self._files, self._size, self.tags = files, size, tags

    @functools.cached_property
    def tokenizer(self) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self._files.items():
                Path(folder, Path(name).name).write_bytes(content)
            tokenizer = open_tokenizer(folder)
        if hasattr(tokenizer, "src_lang"):  # M2M100's will not cut a target without one, though it makes no difference.
            tokenizer.tgt_lang = tokenizer.src_lang
        return tokenizer

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        return {self.tokenizer.convert_ids_to_tokens(tag): tag for tag in self.tags} | self.tokenizer.get_vocab()

    @functools.cached_property
    def pieces(self) -> dict[int, str]:
        return {token: piece for piece, token in self.ids.items()}

    @functools.cached_property
    def only_text(self) -> set[int]:
        """Tokens that a text must not become: those of the frame, and any that the model has no row for."""
        of_frame = {self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, self.tokenizer.pad_token_id}
        return of_frame | {token for token in self.pieces if token >= self._size}


def import_transformers() -> Any:
    if not all(map(importlib.util.find_spec, ("transformers", "safetensors", "huggingface_hub"))):
        raise UserError("A published model needs Transformers. In the checkout, run: pip install '.[pretrained]'")
    logging.getLogger("transformers").addFilter(_is_not_about_pytorch)
    return importlib.import_module("transformers")


def open_tokenizer(folder: str) -> Any:
    return import_transformers().AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def _is_not_about_pytorch(record: logging.LogRecord) -> bool:
    """It warns that its models need PyTorch, and we use none of them."""
    return "PyTorch was not found" not in record.getMessage()
