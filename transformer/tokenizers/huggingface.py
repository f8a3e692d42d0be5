"""A published model's tokenizer. Transformers turns text into ids, and framing.json says what goes around them."""

import functools
import hashlib
import importlib.util
import itertools
import json
import logging
import os
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import langcodes

from transformer.config.schema import DataConfig
from transformer.console import waiting
from transformer.corpora.conversations import Conversation, Message
from transformer.corpora.languages import find_label, lacking, language_code, script_of
from transformer.errors import UserError
from transformer.tokenizers.chat import ChatTemplate
from transformer.tokenizers.growth import Growth
from transformer.tokenizers.huggingface_growth import grown_files
from transformer.tokenizers.protocol import Side, SpecialTokens, Tokenizer

FOLDER = "tokenizer"
FRAMING = f"{FOLDER}/framing.json"
ORIGINAL_CONFIG = f"{FOLDER}/config.json"
_UNKNOWN_MARK = "⁇"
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
        self.needs_start = framing.get("needs_start", not self.is_of_documents)
        self.has_chat_template = bool(framing.get("chat"))
        self.own_mask = framing.get("mask")
        self._library.is_strict = self.is_of_documents or self.has_chat_template or self.own_mask is not None
        self._frame()

    def directed(self, data: DataConfig) -> Self:
        directed = super().directed(data)
        directed.codes = {side: self._code(language, side) for side, language in self._named_to_it(data).items()}
        directed._frame()
        return directed

    @property
    def spells_everything(self) -> bool:  # type: ignore[override]
        return self._library.spells_everything

    @property
    def ends(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys([self.eos, *self._framing.get("ends", [self._framing["eos"]])]))

    def replies_in(self, source: str) -> list[range]:
        if not (
            self.is_chat
            and self.is_of_documents
            and any(one["role"] == "assistant" for one in getattr(source, "messages", ()))
        ):
            return []
        messages = self._messages(source)
        ids = self._chat.prompt(messages)
        skipped = len(ids) - len(self._without_start(ids))
        return [range(one.start - skipped, one.stop - skipped) for one in self._chat.replies(messages, self.ends)]

    def last_reply(self, source: str, target: str) -> list[int]:
        is_conversation = self.is_chat and isinstance(source, Conversation)
        return self._chat.reply(self._messages(source), target, self.ends) if is_conversation else []

    def token_bytes(self) -> list[bytes]:
        if not self._library.is_of_bytes:
            return super().token_bytes()
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        of_letter = {letter: bytes([byte]) for byte, letter in bytes_to_unicode().items()}
        return [
            b"".join(of_letter.get(letter, letter.encode()) for letter in one) for one in self.pieces(range(self.size))
        ]

    def exported_files(self) -> Mapping[str, bytes]:
        files = {name: content for name, content in self.files.items() if name != FRAMING}
        settings = json.loads(files[_SETTINGS])
        if "source" in self.codes and self._library.takes(self.codes.values()):
            settings |= {"src_lang": self.codes["source"], "tgt_lang": self.codes["target"]}
        return files | {_SETTINGS: json.dumps(for_every_version(settings), indent=2).encode()}

    def left_to_the_user(self) -> str:
        if self.codes.keys() == {"target"}:  # Marian.
            return self._advice(repr(f">>{self.codes['target']}<< {self.framing[0]}"))
        if self.codes and not self._library.takes(self.codes.values()):
            return self._advice(
                f"the pieces {self.pieces(self.special_tokens['source'].before)}, not its own language,"
            )
        return super().left_to_the_user()

    def named_tokens(self) -> Mapping[str, int]:
        return {self._library.pieces[token]: token for token in self._library.named}

    def has(self, piece: str) -> bool:
        return self._library.ids.get(piece, self.size) < self.size

    def missing_pieces(self, texts: Sequence[str], side: Side) -> set[str]:
        unspelt = [
            text for text, ids in zip(texts, self.encode_all(texts, side), strict=True) if self.count_unknown(ids)
        ]
        return {piece for text in unspelt for piece in self._library.wanted(text, side)}

    def loses_spaces(self, texts: Sequence[str]) -> bool:
        theirs = self._library.tokenizer
        return theirs.clean_up_tokenization_spaces and any(theirs.clean_up_tokenization(text) != text for text in texts)

    def missing_languages(self, data: DataConfig) -> list[str]:
        named = {
            one: side for both in data.every_direction for side, one in self._named_to_it(data.towards(*both)).items()
        }
        absent = [
            one for one, side in named.items() if find_label(one, list(self.languages), "The model", side) is None
        ]
        return list(filter(script_of, absent))  # Any other label is no language, and is refused.

    def spellings(self, words: Sequence[str]) -> list[list[tuple[str, ...]]]:
        if not self._library.is_of_bytes or not words:
            return super().spellings(words)
        encodings = self._library.tokenizer([f" {word}" for word in words], add_special_tokens=False).encodings
        runs = (
            itertools.groupby(zip(one.word_ids, one.tokens, strict=True), lambda pair: pair[0]) for one in encodings
        )
        return [[tuple(piece for _, piece in run) for _, run in of_word] for of_word in runs]

    def grown(self, growth: Growth) -> "HuggingFaceTokenizer":
        old, names = (
            self.pieces(range(self.size)),
            {code: self._library.pieces[n] for code, n in self.languages.items()},
        )
        tags = dict(_like(next(iter(names.items())), language) for language in growth.languages)
        moving = sorted(names.values(), key=old.index) if hasattr(self._library.tokenizer, "encoder_size") else []
        moving = [piece for piece in moving if piece in self._library.tokenizer.lang_token_to_id]
        bare = {Path(name).name: content for name, content in self.files.items()}
        files, ids = grown_files(bare, old, growth, [*tags.values(), *growth.sentinels], moving)
        languages = {code: ids[piece] for code, piece in (names | tags).items()}
        never = [*self.never_written, *(old.index(piece) for piece in moving)]
        framing = self._framing | {"size": len(ids), "languages": languages, "never_written": never}
        grown = {f"{FOLDER}/{name}": content for name, content in files.items()}
        return HuggingFaceTokenizer(grown | {FRAMING: json.dumps(framing, indent=2).encode()})

    def encode_all(self, texts: Sequence[str], side: Side) -> list[list[int]]:
        encoded = self._encode(texts, side)
        only_text = self._library.only_text | (self._library.tags if side == "target" else set())
        only_text = only_text - ({self.unknown} - {self.eos})  # It may stand for a character that is lacking.
        unknown = str(self._library.tokenizer.unk_token)
        return [
            self._as_text(text, side, only_text) if only_text.intersection(ids) or unknown in text else ids
            for text, ids in zip(texts, encoded, strict=True)
        ]

    def framed(self, texts: Sequence[str], side: Side) -> list[list[int]]:
        """A source that starts with a language's token, as Marian's corpora do, does not get a second."""
        if self.is_chat and side == "source" and not isinstance(texts, str):
            chat = self._chat  # Only a conversation's reply may reason first. That of a pair is its target alone.
            return [
                self._without_start(chat.prompt(self._messages(text), may_think=isinstance(text, Conversation)))
                for text in texts
            ]
        framed, tags = super().framed(texts, side), self._library.tags
        return [ids[1:] if side == "source" and tags and tags.issuperset(ids[:2]) else ids for ids in framed]

    def decode(self, ids: Sequence[int]) -> str:
        library = self._library
        removed = library.tags | library.of_the_frame | set(self.ends)
        kept = [token for token in map(int, ids) if token in library.pieces and token not in removed]
        text = library.tokenizer.decode(kept)
        return (
            text.replace(library.pieces[self.unknown], _UNKNOWN_MARK)
            if self.count_unknown(kept) and not self.is_of_documents
            else text
        )

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """A table may have more rows than its tokenizer has pieces."""
        return [self._library.pieces.get(token, f"<unused_{token}>") for token in map(int, ids)]

    def legible_pieces(self, ids: Iterable[int]) -> list[str]:
        """BART's and GPT-2's pieces are bytes in disguise, with Ġ for a space and none before the first word."""
        pieces, library = self.pieces(ids), self._library
        if not library.is_of_bytes:
            return pieces
        texts = [library.tokenizer.convert_tokens_to_string([piece]).replace(" ", "▁") for piece in pieces]
        first = int(pieces[:1] == [library.tokenizer.bos_token])
        return [f"▁{text.removeprefix('▁')}" if index == first else text for index, text in enumerate(texts)]

    def ids(self, pieces: Iterable[str]) -> list[int]:
        known = self._library.ids
        return [known[piece] if piece in known else int(re.sub(r"\D", "", piece)) for piece in pieces]

    def cut(self, framed: list[int], side: Side, most: int) -> list[int]:
        """A chat's source keeps the end of the user's turn, and the start of the assistant's."""
        if not (self.is_chat and side == "source" and len(framed) > most):
            return super().cut(framed, side, most)
        empty = self.framed([""], side)[0]
        kept = min(len(os.path.commonprefix([framed[::-1], empty[::-1]])), most - 1)  # type: ignore[type-var]
        return [*framed[: most - kept], *framed[len(framed) - kept :]]

    @property
    def _chat(self) -> ChatTemplate:
        return ChatTemplate(self._library.tokenizer, self.named_tokens(), self.encode)

    def _messages(self, source: str) -> list[Message]:
        def asked(text: str) -> Message:
            return {"role": "user", "content": text.join(self.framing)}

        own = list(source.messages) if isinstance(source, Conversation) else [asked(source)]
        shown = [one for text, reply in self.shots for one in (asked(text), {"role": "assistant", "content": reply})]
        system = int(own[0]["role"] == "system")
        return [*own[:system], *shown, *own[system:]]

    def _without_start(self, ids: list[int]) -> list[int]:
        """A decoder reads its start token anyway."""
        if self.is_of_documents and ids[0] != self.start:
            raise UserError(
                f"The chat template starts this conversation with {self.pieces(ids[:1])[0]}, but the model is set to "
                f"start with {self.pieces([self.start])[0]}. Put the system's text in the user's first message."
            )
        return ids[self.is_of_documents :]

    def _encode(self, texts: Sequence[str], side: Side, **options: bool) -> list[list[int]]:
        given = {"text" if side == "source" else "text_target": list(texts)}
        return (
            self._library.tokenizer(**given, add_special_tokens=False, verbose=False, **options)["input_ids"]
            if texts
            else []
        )

    def _as_text(self, text: str, side: Side, only_text: set[int]) -> list[int]:
        """Transformers would read a literal </s> as the end. It is spelt out, as far as the vocabulary can."""
        library, spelt = self._library, list[int]()
        is_named = str(library.tokenizer.unk_token) in text
        for token in self._encode([text], side, split_special_tokens=True)[0]:
            is_literal = token in only_text or (token == self.unknown and is_named and not library.wanted(text, side))
            letters = library.pieces[token] if is_literal else ""
            spelt += [library.ids.get(letter, self.unknown) for letter in letters] or [token]
        return spelt

    def _named_to_it(self, data: DataConfig) -> dict[str, str]:
        """The language of each side that the model must be told."""
        asked = {"source": data.source_language, "target": data.target_language}
        places = [self._framing["start"], *(token for side in asked for part in self._framing[side] for token in part)]
        return {side: language for side, language in asked.items() if side in places}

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
        self.eos = self._framing["eos"]
        if self.is_chat:
            first, self.eos = self._framing["chat"]
            self.start = first if self.is_of_documents else self.start
            self.special_tokens = {"source": SpecialTokens(), "target": SpecialTokens(after=(self.eos,))}


class _Library:
    """Transformers' own tokenizer. It takes seconds to import, so it is opened only once text comes."""

    def __init__(self, files: Mapping[str, bytes], size: int, tags: set[int]) -> None:
        self._files, self._size, self.tags = files, size, tags
        self.is_strict = False  # Whether all its special tokens are only text in a corpus.

    @functools.cached_property
    def tokenizer(self) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self._files.items():
                Path(folder, Path(name).name).write_bytes(content)
            with waiting("Loading the tokenizer"):
                tokenizer = open_tokenizer(folder, str(json.loads(self._files[_SETTINGS]).get("tokenizer_class")))
        if hasattr(tokenizer, "src_lang"):  # M2M100's will not cut a target without one, though it makes no difference.
            tokenizer.tgt_lang = tokenizer.src_lang
        if tokenizer.is_fast and "<0x00>" in tokenizer.get_vocab():
            _restore_byte_fallback(tokenizer.backend_tokenizer)
        return tokenizer

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        return {self.tokenizer.convert_ids_to_tokens(tag): tag for tag in self.tags} | self.tokenizer.get_vocab()

    @functools.cached_property
    def pieces(self) -> dict[int, str]:
        return {token: piece for piece, token in self.ids.items()}

    @functools.cached_property
    def of_the_frame(self) -> set[int]:
        return {self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, self.tokenizer.pad_token_id} - {None}

    @functools.cached_property
    def only_text(self) -> set[int]:
        """Tokens that a text must not become: those of the frame, and any that the model has no row for."""
        return self.named | {token for token in self.pieces if token >= self._size}

    @functools.cached_property
    def named(self) -> set[int]:
        """Those that a template may name."""
        return self.of_the_frame | (set(special_tokens(self.tokenizer).values()) if self.is_strict else set())

    @property
    def is_of_bytes(self) -> bool:
        """As GPT-2's and BART's."""
        return "Ġ" in self.ids and "▁" not in self.ids and self.tokenizer.is_fast

    @property
    def spells_everything(self) -> bool:
        has_fallback = self.tokenizer.is_fast and "<0x00>" in self.ids
        return has_fallback or self.is_of_bytes or not self.tokenizer.vocab_files_names

    def takes(self, codes: Iterable[str]) -> bool:
        """Some tokenizers have their list of languages in their code."""
        return all(code in getattr(self.tokenizer, "lang_code_to_id", [code]) for code in codes)

    def wanted(self, text: str, side: Side) -> set[str]:
        """What the vocabulary lacks for a text. Marian's and M2M100's may also lack a piece of their own splitting."""
        tokenizer = self.tokenizer
        if tokenizer.is_fast:
            normaliser = tokenizer.backend_tokenizer.normalizer
            letters = normaliser.normalize_str(text) if normaliser else text
            inside = getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None) or ""  # WordPiece's.
            needed = {*letters, *(inside + letter for letter in letters if letter.isalnum())}
            return {piece for piece in needed if piece not in self.ids and not piece.isspace()}
        model = getattr(tokenizer, f"spm_{side}", None) or tokenizer.sp_model
        pieces = [piece for piece in model.encode(text, out_type=str) if piece not in self.ids]
        return {one for piece in pieces for one in (piece if model.piece_to_id(piece) == model.unk_id() else [piece])}


def special_tokens(tokenizer: Any) -> dict[str, int]:
    """With any other added token that its chat template writes, such as <think>."""
    template = str(tokenizer.chat_template or "")
    added = tokenizer.added_tokens_decoder.items()
    return {
        one.content: token for token, one in added if one.special or (one.content.strip() and one.content in template)
    }


def for_every_version(settings: dict[str, Any]) -> dict[str, Any]:
    """A tokenizer_config.json of Transformers 5, in the names that version 4 reads too."""
    settings = dict(settings)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    return settings


def _like(example: tuple[str, str], language: str) -> tuple[str, str]:
    """A new language's code and token, in the style of one that the model has."""
    code, token = example
    new = language.replace("-", "_")
    if re.fullmatch("[a-z]{3}_[A-Z][a-z]{3}", code):
        new = f"{langcodes.get(language_code(language)).to_alpha3()}_{script_of(language)}"
    elif code == token:  # mBART's tokens are bare codes, so they need a form that no word has.
        new = new if "_" in new else f"{new}_XX"
    return new, token.replace(code, new)


def _restore_byte_fallback(pipeline: Any) -> None:
    """mT5's SentencePiece model has it, and Transformers' conversion drops it."""
    from tokenizers import decoders, models

    model = json.loads(pipeline.to_str())["model"]
    if model["type"] == "Unigram" and not model.get("byte_fallback"):
        pipeline.model = models.Unigram(list(map(tuple, model["vocab"])), model["unk_id"], byte_fallback=True)
        pipeline.decoder = decoders.Sequence([pipeline.decoder, decoders.ByteFallback()])


def import_transformers() -> Any:
    if not all(map(importlib.util.find_spec, ("transformers", "safetensors", "huggingface_hub"))):
        raise UserError("A published model needs Transformers. In the checkout, run: pip install '.[pretrained]'")
    logging.getLogger("transformers").addFilter(_is_not_about_pytorch)
    return importlib.import_module("transformers")


def open_tokenizer(folder: str, kind: str = "") -> Any:
    """`kind` is the class that saved it. AutoTokenizer finds one, but imports PyTorch too, if that is installed."""
    transformers = import_transformers()
    known = kind.endswith(("Tokenizer", "TokenizersBackend")) and getattr(transformers, kind, None)
    return (known or transformers.AutoTokenizer).from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def _is_not_about_pytorch(record: logging.LogRecord) -> bool:
    """It warns that its models need PyTorch, and we use none of them."""
    return "PyTorch was not found" not in record.getMessage()
