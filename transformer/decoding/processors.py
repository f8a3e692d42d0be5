"""Logits processors. Those here read only the tokens. A researcher's, and `Stops`, keep a state in each beam."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer.decoding.search import Constraints, SearchOptions
from transformer.errors import UserError

_NONE = 2**30  # Past the end of any vocabulary.

States = tuple[Any, ...]  # Of each processor, with the axes batch and beams first.


class Written(NamedTuple):
    """A hypothesis has written `length` of its `tokens`, which may come to `limit`. All three count any prompt."""

    tokens: Array
    length: Array
    limit: Array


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
    ends = jnp.array(options.ends)
    kinds = [jnp.array(options.banned, int), jnp.where((positions < constraints.shortest)[:, None, None], ends, _NONE)]
    if options.no_repeat_ngram:
        repeats = _repeats(constraints, tokens, positions, options.no_repeat_ngram)
        kinds.append(jnp.where(jnp.isin(repeats, ends), _NONE, repeats))  # The end must stay possible.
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
    seen = _repeats(constraints, tokens, positions, 1)
    places = jnp.arange(batch)[:, None, None], jnp.arange(beams)[:, None], seen
    old = scores.at[places].get(mode="clip")
    return scores.at[places].set(jnp.where(old < 0, old * penalty, old / penalty), mode="drop")


def first_states(constraints: Constraints, beams: int) -> States:
    return jax.tree.map(lambda state: jnp.repeat(state[:, None], beams, axis=1), constraints.states)


def apply_processors(
    scores: Float[Array, "batch beams vocab"],
    options: SearchOptions,
    states: States,
    constraints: Constraints,
    tokens: Int[Array, "batch beams length"],
    positions: Int[Array, " batch"],
) -> Float[Array, "batch beams vocab"]:
    written = Written(
        tokens, *(jnp.broadcast_to(one[:, None], tokens.shape[:2]) for one in (positions, constraints.limits))
    )
    for processor, state in zip(options.processors, states, strict=True):
        processed = _for_each(processor)(state, scores, written)
        if getattr(processed, "shape", None) != scores.shape:
            raise UserError(f"{type(processor).__name__} must return an array in the shape of its scores.")
        scores = processed.astype(scores.dtype)
    return scores


def after_tokens(
    options: SearchOptions, states: States, last: Int[Array, "batch count"]
) -> tuple[States, Bool[Array, "batch count"]]:
    """The states once these tokens are written, and whether each hypothesis has ended."""
    updated, has_ended = [], jnp.isin(last, jnp.array(options.ends))
    for processor, state in zip(options.processors, states, strict=True):
        updated.append(
            jax.tree.map(lambda new, old: new.astype(old.dtype), _for_each(processor.update)(state, last), state)
        )
        has_ended |= _for_each(processor.has_ended)(updated[-1]) if hasattr(processor, "has_ended") else False
    return tuple(updated), has_ended


def _for_each(of_a_hypothesis: Callable[..., Any]) -> Callable[..., Any]:
    return jax.vmap(jax.vmap(lambda *arguments: of_a_hypothesis(*arguments)))


def _repeats(
    constraints: Constraints, tokens: Int[Array, "batch beams length"], positions: Int[Array, " batch"], n: int
) -> Int[Array, "batch beams room"]:
    """Each token that once followed the n - 1 that are now the last. A source does not count."""
    history = jnp.concatenate(
        [jnp.broadcast_to(constraints.starts[:, None, None], (*tokens.shape[:2], 1)), tokens], axis=-1
    )
    places, ends = jnp.arange(history.shape[-1]), positions[:, None, None] + 1
    is_repeat = (places >= constraints.source_lengths[:, None, None] + n - 1) & (places < ends)
    for back in range(1, n):
        is_repeat &= jnp.roll(history, back, axis=-1) == jnp.take_along_axis(history, ends - back, -1, mode="clip")
    return jnp.where(is_repeat, history, _NONE)
