"""Learns from a published tokenizer which tokens it puts around a source and a target."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from transformer.corpora.languages import language_code, means
from transformer.errors import UserError, one_line
from transformer.pretrained.families.family import Values
from transformer.pretrained.families.registry import ENCODERS
from transformer.pretrained.generation import banned_tokens
from transformer.pretrained.hub import Repository
from transformer.tokenizers.chat import ChatTemplate
from transformer.tokenizers.huggingface import (
    FOLDER,
    FRAMING,
    ORIGINAL_CONFIG,
    HuggingFaceTokenizer,
    open_tokenizer,
    special_tokens,
)

_NLLB_CODE, _MARIAN_TAG = re.compile("([a-z]{3}_[A-Z][a-z]{3})"), re.compile(">>(.+)<<")


def read_tokenizer(
    repository: Repository, theirs: Values, settings: Values, adapter: Repository | None = None
) -> tuple[HuggingFaceTokenizer, Values]:
    """With the source and target language, as far as the model names them. An adapter's own files come first."""
    small, own = repository.small_files(), adapter.small_files() if adapter else {}
    if "tokenizer_config.json" in own and adapter and adapter.json("tokenizer_config.json").get("chat_template"):
        small.pop("chat_template.jinja", None)
    with tempfile.TemporaryDirectory() as original, tempfile.TemporaryDirectory() as saved:
        for name, file in (small | own).items():
            shutil.copyfile(file, Path(original, name))
        tokenizer = _opened(original, repository.name)
        tokenizer.save_pretrained(saved)
        files = {f"{FOLDER}/{file.name}": file.read_bytes() for file in Path(saved).iterdir() if file.is_file()}
    languages = _languages(tokenizer, theirs["vocab_size"])
    _require_rows(tokenizer, theirs["vocab_size"], repository.name)
    if hasattr(tokenizer, "src_lang") and not languages:
        raise UserError(
            f"The tokenizer of {repository.name} lacks its languages' tokens. Fetch its tokenizer.json too."
        )
    first_tokens = [
        settings["forced_bos_token_id"],
        settings.get("decoder_start_token_id", theirs.get("decoder_start_token_id")),
    ]
    first = next((code for code, token in languages.items() if token in first_tokens), None)
    named = {
        "source": getattr(tokenizer, "source_lang", None) or getattr(tokenizer, "src_lang", None),
        "target": first or getattr(tokenizer, "target_lang", None) or getattr(tokenizer, "tgt_lang", None),
    }
    files[ORIGINAL_CONFIG] = repository.file("config.json").read_bytes()
    files[FRAMING] = json.dumps(_framing(tokenizer, languages, theirs, settings), indent=2).encode()
    return HuggingFaceTokenizer(files), {side: code and _plainest(code, languages) for side, code in named.items()}


def _require_rows(tokenizer: Any, rows: int, model: str) -> None:
    """A special token without one does no harm, because no text becomes it."""
    special = set(tokenizer.all_special_tokens)
    if past := [piece for piece, token in tokenizer.get_vocab().items() if token >= rows and piece not in special]:
        raise UserError(
            f"The tokenizer of {model} has {len(past):,} tokens past the model's {rows:,} rows, such as {min(past)!r}. "
            "Save the model after `resize_token_embeddings`, or with the tokenizer that it was trained with."
        )


def _plainest(code: str, languages: dict[str, int]) -> str:
    """en for en_XX or eng_Latn, since that finds more corpora's labels, unless it would name two of the model's."""
    return language_code(code) if [one for one in languages if means(one, language_code(code))] == [code] else code


def _opened(folder: str, model: str) -> Any:
    try:
        tokenizer = open_tokenizer(folder)
    except Exception as error:  # Each kind of tokenizer fails in its own way.
        raise UserError(f"The tokenizer of {model} is missing or damaged: {one_line(error)}") from None
    # With no files, Transformers makes one of nothing but special tokens.
    if tokenizer.vocab_files_names and not any(
        Path(folder, name).exists()
        for name in ("tokenizer.json", "vocab.json", *tokenizer.vocab_files_names.values())
        if name != "tokenizer_config.json"
    ):
        raise UserError(f"{model} has no tokenizer. Save one there, with its save_pretrained.")
    return tokenizer


def _languages(tokenizer: Any, size: int) -> dict[str, int]:
    if hasattr(tokenizer, "lang_code_to_id"):
        codes = tokenizer.lang_code_to_id
    else:
        pattern = _NLLB_CODE if hasattr(tokenizer, "src_lang") else _MARIAN_TAG
        pieces = sorted(tokenizer.get_vocab().items())
        codes = {code[1]: token for piece, token in pieces if (code := pattern.fullmatch(piece))}
    return {code: token for code, token in codes.items() if token != tokenizer.unk_token_id and token < size}


def _framing(tokenizer: Any, languages: dict[str, int], theirs: Values, settings: Values) -> Values:
    if theirs["model_type"] in ENCODERS:
        return _framing_of_an_encoder(tokenizer, theirs)
    stated = settings.get("eos_token_id", theirs["eos_token_id"])
    ends = stated if isinstance(stated, list) else [tokenizer.eos_token_id if stated is None else stated]
    eos, is_gemma = ends[0], theirs["model_type"] == "t5gemma"
    is_of_documents = not theirs["is_encoder_decoder"]
    starts = (
        each.get("bos_token_id" if is_of_documents or is_gemma else "decoder_start_token_id")
        for each in (settings, theirs)
    )
    start = next(
        (token for token in starts if token is not None),
        tokenizer.pad_token_id if "t5" in theirs["model_type"] else eos,
    )

    if languages and hasattr(tokenizer, "src_lang"):
        tokenizer.src_lang = tokenizer.tgt_lang = next(iter(languages))
    source, (before, after) = (_around(tokenizer, side, set(languages.values())) for side in ("source", "target"))
    if languages and not hasattr(tokenizer, "src_lang"):  # Marian's source names the language to write.
        source[0].insert(0, "target")
    elif "target" in after and theirs["model_type"] == "mbart":  # Its labels end in the language, which wraps around.
        start = "target"
    elif languages:
        before = ["target"]
    elif settings["forced_bos_token_id"] is not None:
        before = [settings["forced_bos_token_id"]]
    chat = None
    if tokenizer.chat_template:
        first, last = ChatTemplate(tokenizer, special_tokens(tokenizer), lambda _: []).first_and_last()
        chat = [first, eos if last is None else last]
    needs_start = not is_of_documents or source[0][:1] == [start]
    return {
        "ends": list(dict.fromkeys([*ends, *(chat or ())[1:]])),
        "chat": chat,
        "needs_start": needs_start,
        "size": theirs["vocab_size"],
        "start": start,
        "eos": eos,
        "unknown": eos if tokenizer.unk_token_id is None else tokenizer.unk_token_id,
        "never_written": sorted(set(banned_tokens(settings)) - {eos}),
        "source": [[], []] if is_of_documents else source,
        "target": [[] if is_of_documents or is_gemma else before, [eos]],
        "languages": languages,
        "is_of_documents": is_of_documents,
    }


def _framing_of_an_encoder(tokenizer: Any, theirs: Values) -> Values:
    if None in (tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.mask_token_id, tokenizer.unk_token_id):
        raise UserError("This encoder's tokenizer lacks one of cls_token, sep_token, mask_token and unk_token.")
    around = [[tokenizer.cls_token_id], [tokenizer.sep_token_id]]
    return {
        "size": theirs["vocab_size"],
        "start": tokenizer.cls_token_id,
        "eos": tokenizer.sep_token_id,
        "unknown": tokenizer.unk_token_id,
        "mask": tokenizer.mask_token_id,
        "never_written": [],
        "source": around,
        "target": around,
        "languages": {},
        "is_of_documents": False,
    }


def _around(tokenizer: Any, side: str, tags: set[int]) -> list[list[Any]]:
    """What comes before and after a text. A language's token becomes the name of the side."""
    text = {"text" if side == "source" else "text_target": "a"}
    bare, framed = (tokenizer(**text, add_special_tokens=switch)["input_ids"] for switch in (False, True))
    first = next(index for index in range(len(framed) + 1) if framed[index : index + len(bare)] == bare)
    marked = [side if token in tags else token for token in framed]
    return [marked[:first], marked[first + len(bare) :]]
