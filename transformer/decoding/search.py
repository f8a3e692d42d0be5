"""What the searches take and give."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

# step(state, tokens [batch, beams], parents [batch, beams]) -> (log-probabilities [batch, beams, vocab], state).
# Each token extends the hypothesis that its parent held after the last step. A search starts from the end token.
Step = Callable[[Any, Array, Array], tuple[Array, Any]]


class Constraints(NamedTuple):
    """For each sentence: the most tokens it may have, and the tokens it must start with, then -1 to the row's end."""

    limits: Int[Array, " batch"]
    prefixes: Int[Array, "batch length"]


class Hypotheses(NamedTuple):
    """Best first. A length counts the end token, unless the limit came first. An empty place has a score of -inf."""

    tokens: Int[Array, "batch count length"]
    lengths: Int[Array, "batch count"]
    log_probabilities: Float[Array, "batch count"]
    scores: Float[Array, "batch count"]


def allowed_only(
    log_probabilities: Float[Array, "batch beams vocab"], forced: Int[Array, " batch"], banned: Sequence[int]
) -> Float[Array, "batch beams vocab"]:
    """Rules out banned tokens, and all but the forced one. The others keep the probability that the model gave them."""
    vocabulary, forced = jnp.arange(log_probabilities.shape[-1]), forced[:, None, None]
    is_free = ~jnp.isin(vocabulary, jnp.array(banned, int))
    return jnp.where(jnp.where(forced >= 0, vocabulary == forced, is_free), log_probabilities, -jnp.inf)
