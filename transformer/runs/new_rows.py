"""The rows that a grown vocabulary adds to a model's tables."""

import unicodedata
from collections.abc import Mapping

import numpy as np

from transformer.model.state import Arrays
from transformer.tokenizers.protocol import Tokenizer


def is_by_token(name: str) -> bool:
    """Whether this parameter has a row for each token."""
    return name in ("embedding.table", "embedding.output_bias") or name.startswith("embedding.untied.")


def is_grown_from(new: Tokenizer, old: Tokenizer) -> bool:
    if new.size < old.size or new.sha256 == old.sha256 or type(new) is not type(old):
        return False
    kept = sorted(set(range(old.size)) - set(old.languages.values()))
    return new.pieces(kept) == old.pieces(kept)


def is_or_extends(new: Tokenizer, old: Tokenizer) -> bool:
    return new.sha256 == old.sha256 or is_grown_from(new, old)


def with_new_rows(weights: Arrays, old: Tokenizer, new: Tokenizer, seed: int) -> Arrays:
    """Each is the mean of the old rows that spell its token, and of one draw from the table's own distribution.

    The draw tells apart tokens that are spelt alike, such as ẹ and ę (Hewitt 2021). A token that only moves is copied.
    """
    if new.size == old.size:
        return weights
    ids = {piece: token for token, piece in enumerate(old.pieces(range(old.size)))}
    pieces, languages = new.pieces(range(old.size, new.size)), set(new.pieces(new.languages.values()))
    related = [list(old.languages.values()) if piece in languages else _spelling(piece, ids) for piece in pieces]

    def grown(table: np.ndarray) -> np.ndarray:
        draws = np.random.default_rng(seed).normal(table.mean(0), table.std(0), (len(pieces), *table.shape[1:]))
        rows = [
            table[ids[piece]] if piece in ids else (table[tokens].sum(0) + draw) / (len(tokens) + 1)
            for piece, tokens, draw in zip(pieces, related, draws, strict=True)
        ]
        return np.concatenate([table, np.array(rows, table.dtype)])

    return {name: grown(_whole(array)) if is_by_token(name) else array for name, array in weights.items()}


def _spelling(piece: str, ids: Mapping[str, int]) -> list[int]:
    """By the longest old piece at each place. A letter that is lacking stands for its base letter, if it has one."""
    text = "".join(letter if letter in ids else unicodedata.normalize("NFD", letter)[0] for letter in piece)
    tokens = []
    while text:
        size = next((size for size in range(len(text), 0, -1) if text[:size] in ids), 0)
        tokens += [ids[text[:size]]] if size else []
        text = text[size or 1 :]
    return tokens


def _whole(array: object) -> np.ndarray:
    from jax.experimental import multihost_utils

    is_here = getattr(array, "is_fully_addressable", True)
    return np.asarray(array if is_here else multihost_utils.process_allgather(array, tiled=True), np.float32)
