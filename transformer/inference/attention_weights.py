"""The attention weights of one sentence pair, from the model's ordinary forward pass."""

import re
import unicodedata
from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array

from transformer.data.batch import Batch, Example, Examples
from transformer.errors import UserError
from transformer.inference.ensemble import Ensemble, round_up
from transformer.model.attention import MultiHeadAttention
from transformer.model.sown import capture
from transformer.plots.attention import KINDS, Heads
from transformer.tokenizers.protocol import Tokenizer

_BYTE = re.compile("<0x([0-9A-F]{2})>")


def heads_of(ensemble: Ensemble, tokenizer: Tokenizer, example: Example) -> dict[str, Heads]:
    if len(ensemble.graphs) > 1:
        raise UserError("An ensemble's members attend differently. Look at one --workdir at a time.")
    examples, first = Examples.of([example], tokenizer.start), np.zeros(1, int)
    length = round_up(int(examples.lengths_in(ensemble.has_encoder).max()), least=32)
    batch = examples.batch(first, first, 1, (length * ensemble.has_encoder, length))
    weights = jax.device_get(_weights(ensemble, batch))
    given, written = (readable(tokenizer.legible_pieces(tokens)) for tokens in example[:2])
    read = ["<s>", *([] if ensemble.has_encoder else given), *written[:-1]]
    labels = {"encoder": (given, given), "decoder": (read, read), "cross": (written, given)}
    return {
        kind: Heads(np.concatenate(weights[kind], dtype=np.float32)[..., : len(queries), : len(keys)], queries, keys)
        for kind, (queries, keys) in labels.items()
        if weights[kind]
    }


def readable(pieces: Sequence[str]) -> list[str]:
    """A piece that goes on with a word starts with ·, and the bytes of one character are shown as it, numbered."""
    labels: list[str] = []
    spelt = b""
    for index, piece in enumerate(pieces):
        if byte := _BYTE.fullmatch(piece):
            spelt += bytes.fromhex(byte[1])
            following = _BYTE.fullmatch(pieces[index + 1]) if index + 1 < len(pieces) else None
            if not (following and following[1][0] in "89AB"):  # Those bytes continue a character in UTF-8.
                character = _visible(spelt.decode(errors="replace"))
                labels += [character + f" {i + 1}/{len(spelt)}" * (len(spelt) > 1) for i in range(len(spelt))]
                spelt = b""
        elif piece.startswith("▁"):
            labels.append(_visible(piece[1:].replace("▁", "␣")) or "␣")
        else:
            labels.append("·" * (unicodedata.category(piece[0])[0] in "LMN") + _visible(piece))
    return labels


def _visible(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


@jax.jit
def _weights(ensemble: Ensemble, batch: Batch) -> dict[str, list[Array]]:
    (model,) = ensemble.models()
    model.set_attributes(MultiHeadAttention, sow_weights=True, raise_if_not_found=False)
    _, sown = capture(lambda model: model(batch.source, batch.target), model, nnx.Intermediate)
    modules, found = dict(nnx.iter_modules(model)), {kind: list[Array]() for kind in KINDS}
    for (*path, name), calls in sorted(nnx.to_flat_state(sown), key=lambda item: [f"{key:>8}" for key in item[0]]):
        if name == "attention_weights" and isinstance(module := modules[*path,], MultiHeadAttention):
            found[module.role] += calls.get_value()
    every = [weights for of_kind in found.values() for weights in of_kind]
    if not every or any(getattr(weights, "ndim", 0) != 4 for weights in every):
        raise UserError("Nothing to draw: each attention must return its weights as [batch, heads, queries, keys].")
    return found
