"""Speculative decoding: the model reads several guessed tokens in one pass, and keeps those that it would have written.

The search chooses each token from the model's own logits, with the random number of that position. A guess only
decides whether the next logits are at hand already. So a draft changes neither greedy text nor a sample.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer.decoding.search import Search

Rows = TypeVar("Rows")

_LONGEST_NGRAM = 8


def verify(search: Search, drafts: Int[Array, "batch count"], logits: Float[Array, "batch count+1 vocab"]) -> Search:
    """`logits` follow the last token and then each draft. A row advances to its first wrong draft, and corrects it."""
    drafts = jnp.pad(drafts, ((0, 0), (0, 1)), constant_values=-1)

    def advance(carry: tuple[Array, Search, Array]) -> tuple[Array, Search, Array]:
        index, search, is_right = carry
        search = where_rows(is_right, search.advance(logits[:, index, None]), search)
        return index + 1, search, is_right & search.is_alive & (search.last[:, 0] == drafts[:, index])

    return jax.lax.while_loop(lambda carry: carry[2].any(), advance, (jnp.int32(0), search, search.is_alive))[1]


def from_ngrams(text: Int[Array, "batch length"], ends: Int[Array, " batch"], count: int) -> Int[Array, "batch count"]:
    """What followed the longest n-gram that ends the text and also stands earlier in it. The latest wins a tie."""
    places, ends = jnp.arange(text.shape[1]), ends[:, None]
    matches, lengths = places < ends, jnp.zeros_like(text)
    for back in range(1, _LONGEST_NGRAM + 1):
        wanted = jnp.take_along_axis(text, ends - back, axis=1, mode="clip")
        matches &= (places >= back) & (jnp.roll(text, back, axis=1) == wanted)
        lengths += matches
    first = jnp.where(places < ends, lengths * len(places) + places, 0).argmax(axis=1, keepdims=True)
    # A continuation that reaches the end of the text starts again, as a repeating output would.
    return jnp.take_along_axis(text, first + jnp.arange(count) % jnp.maximum(ends - first, 1), axis=1, mode="clip")


def where_rows(is_chosen: Bool[Array, " batch"], chosen: Rows, others: Rows) -> Rows:
    return jax.tree.map(lambda a, b: jnp.where(is_chosen.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, others)
