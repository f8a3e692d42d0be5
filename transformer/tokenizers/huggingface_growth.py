"""Grows a published tokenizer in its own model's files. `add_tokens` would put spaces around each new piece."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from transformer.errors import UserError
from transformer.tokenizers.growth import Growth, grown_model

Files = dict[str, bytes]  # By their bare names.

_SENTENCEPIECE = ("source.spm", "target.spm", "sentencepiece.bpe.model")


def grown_files(
    files: Files, old: Sequence[str], growth: Growth, tags: Sequence[str], moving: Sequence[str]
) -> tuple[Files, dict[str, int]]:
    """With the id of every token. `old` names each row of the table, and `tags` are the new languages' tokens.

    M2M100 numbers its languages after all other tokens, so those are `moving` to the new end.
    """
    kept = [f"<unused_{index}>" if piece in moving else piece for index, piece in enumerate(old)]
    pieces = list(dict.fromkeys([*kept, *growth.pieces, *tags]))
    ids = {piece: index for index, piece in enumerate([*pieces, *moving])}
    grown = {"tokenizer_config.json": _grown_settings(json.loads(files["tokenizer_config.json"]), ids, tags)}
    if growth.keeps_spaces:
        grown["tokenizer_config.json"]["clean_up_tokenization_spaces"] = False
    if "tokenizer.json" in files:
        grown["tokenizer.json"] = _grown_pipeline(json.loads(files["tokenizer.json"]), pieces, growth, tags)
    elif "vocab.json" in files:
        grown["vocab.json"] = {piece: ids[piece] for piece in pieces}
    else:
        raise UserError("This model reads bytes, so its vocabulary cannot grow. Leave out data.add_pieces.")
    if "added_tokens.json" in files:
        grown["added_tokens.json"] = {piece: ids[piece] for piece in json.loads(files["added_tokens.json"])}
    models = {name: grown_model(files[name], growth) for name in _SENTENCEPIECE if name in files}
    return files | models | {name: json.dumps(one, ensure_ascii=False).encode() for name, one in grown.items()}, ids


def _grown_pipeline(pipeline: dict[str, Any], pieces: list[str], growth: Growth, tags: Sequence[str]) -> Any:
    """Added tokens join the model too, because they are numbered after its last token when they are not in it."""
    model = pipeline["model"]
    if model["type"] == "Unigram":
        old = dict(model["vocab"])
        scores, lowest = old | growth.unigram_scores(old), min(old.values())
        model["vocab"] = [[piece, scores.get(piece, lowest)] for piece in pieces]
    else:
        model["vocab"] = {piece: index for index, piece in enumerate(pieces)}
        if growth.merges and model["type"] == "WordPiece":
            raise UserError("A WordPiece vocabulary cannot learn more subwords. Leave out data.add_pieces.")
        if growth.merges:
            model["merges"] += growth.merges
    pipeline["added_tokens"] += [{"id": pieces.index(tag), **_special(tag)} for tag in tags]
    return pipeline


def _grown_settings(settings: dict[str, Any], ids: Mapping[str, int], tags: Sequence[str]) -> Any:
    if "added_tokens_decoder" in settings:
        added = [*settings["added_tokens_decoder"].values(), *map(_special, tags)]
        settings["added_tokens_decoder"] = {str(ids[token["content"]]): token for token in added}
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["extra_special_tokens"] += tags
    return settings


def _special(token: str) -> dict[str, Any]:
    return {"content": token, "special": True} | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
