"""A logits processor that makes each translation use a glossary's terms.

echo "A dog sleeps." | transformer translate --workdir=workdirs/multi30k --processors=examples.glossary:Glossary
"""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

TERMS = {"dog": "Köter", "man": "Herr", "bike": "Drahtesel"}
BONUS = 9.0  # Nats for starting a term. With less, it tends to come at the very end.


class Glossary:
    """Its state says how many tokens of each term are still to be written. That is 0 if the source lacks the word."""

    def __init__(self, tokenizer: Any) -> None:
        after_a_word = len(tokenizer.encode("a"))  # So that each term has its space, whatever the tokenizer.
        spelt = [tokenizer.encode(f"a {term}")[after_a_word:] for term in TERMS.values()]
        self.lengths, self.ends = np.array([len(ids) for ids in spelt]), np.array(tokenizer.ends)
        self.tokens = np.array([np.pad(ids, (0, self.lengths.max() + 1 - len(ids))) for ids in spelt])

    def start(self, source: str) -> np.ndarray:
        return self.lengths * [word in re.findall(r"\w+", source.lower()) for word in TERMS]

    def __call__(self, left: jax.Array, scores: jax.Array, written: Any) -> jax.Array:
        is_begun = (left > 0) & (left < self.lengths)
        is_wanted = (
            jnp.zeros(len(scores), bool).at[self.next_tokens(left)].max(jnp.where(is_begun.any(), is_begun, left > 0))
        )
        must = is_begun.any() | (left.sum() >= written.limit - written.length)
        forced = jnp.where(is_wanted, 0.0, -jnp.inf)
        encouraged = jnp.minimum(scores + BONUS * is_wanted, 0).at[self.ends].set(-jnp.inf)
        return jnp.where(left.any(), jnp.where(must, forced, encouraged), scores)

    def update(self, left: jax.Array, token: jax.Array) -> jax.Array:
        is_begun = (left > 0) & (left < self.lengths)
        goes_on = (self.next_tokens(left) == token) & jnp.where(is_begun.any(), is_begun, left > 0)
        return left - (goes_on & (jnp.cumsum(goes_on) == 1))  # Two terms may start alike.

    def next_tokens(self, left: jax.Array) -> jax.Array:
        return jnp.asarray(self.tokens)[jnp.arange(len(left)), self.lengths - left]
