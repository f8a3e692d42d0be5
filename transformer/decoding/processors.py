"""Logits processors: they ban the tokens that may not come next, and penalise repeats."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer.decoding.search import Constraints, SearchOptions

_NONE = 2**30  # Past the end of any vocabulary.


def ban_tokens(
    logits: Float[Array, "batch beams vocab"],
    options: SearchOptions,
    constraints: Constraints,
    tokens: Int[Array, "batch beams length"],
    positions: Int[Array, " batch"],
    never: Float[Array, "batch beams 1"] | float = -jnp.inf,
) -> Float[Array, "batch beams vocab"]:
    """Each hypothesis has written `positions` of its `tokens`."""
    batch, beams, _ = logits.shape
    early_end = jnp.where(positions < constraints.shortest, options.eos, _NONE)
    kinds = [jnp.array(options.banned, int), early_end[:, None, None]]
    if options.no_repeat_ngram:
        starts = jnp.broadcast_to(constraints.starts[:, None, None], (batch, beams, 1))
        history = jnp.concatenate([starts, tokens], axis=-1)
        repeats = _repeats(history, constraints.source_lengths, positions + 1, options.no_repeat_ngram)
        kinds.append(jnp.where(repeats == options.eos, _NONE, repeats))  # The end must stay possible.
    banned = jnp.concatenate([jnp.broadcast_to(kind, (batch, beams, kind.shape[-1])) for kind in kinds], axis=-1)
    return logits.at[jnp.arange(batch)[:, None, None], jnp.arange(beams)[:, None], banned].set(never, mode="drop")


def penalise_repeats(
    scores: Float[Array, "batch beams vocab"],
    penalty: float,
    constraints: Constraints,
    tokens: Int[Array, "batch beams length"],
    positions: Int[Array, " batch"],
) -> Float[Array, "batch beams vocab"]:
    """Keskar et al. 2019, as Transformers has it: a token that has been read or written has its score made worse."""
    if penalty == 1:
        return scores
    batch, beams, _ = scores.shape
    history = jnp.concatenate([jnp.broadcast_to(constraints.starts[:, None, None], (batch, beams, 1)), tokens], axis=-1)
    seen = _repeats(history, constraints.source_lengths, positions + 1, 1)
    places = jnp.arange(batch)[:, None, None], jnp.arange(beams)[:, None], seen
    old = scores.at[places].get(mode="clip")
    return scores.at[places].set(jnp.where(old < 0, old * penalty, old / penalty), mode="drop")


def _repeats(
    history: Int[Array, "batch beams room"], starts: Int[Array, " batch"], lengths: Int[Array, " batch"], n: int
) -> Int[Array, "batch beams room"]:
    """Each token that once followed the n - 1 that are now the last, from `starts` on."""
    places, ends = jnp.arange(history.shape[-1]), lengths[:, None, None]
    is_repeat = (places >= starts[:, None, None] + n - 1) & (places < ends)
    for back in range(1, n):
        is_repeat &= jnp.roll(history, back, axis=-1) == jnp.take_along_axis(history, ends - back, -1, mode="clip")
    return jnp.where(is_repeat, history, _NONE)
