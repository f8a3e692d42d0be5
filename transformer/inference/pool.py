"""Sentences in the middle of their searches, one to a row, and the compiled functions that move them on."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt32

from transformer.data.batch import Sequences
from transformer.decoding.beam import Beam
from transformer.decoding.sampling import Sample
from transformer.decoding.search import Constraints, Hypotheses, Rules, Search
from transformer.inference.ensemble import Ensemble, mean_probability
from transformer.model.incremental import DecoderState, decode_step, start_decoding


class Pool(NamedTuple):
    search: Search
    decoders: list[DecoderState]
    is_cramped: Bool[Array, " batch"]  # The row ran out of cache, so its search must start again with more.

    @property
    def is_busy(self) -> Bool[Array, " batch"]:
        return self.search.is_alive & ~self.is_cramped


class Outcome(NamedTuple):
    is_busy: Bool[Any, " batch"]
    is_cramped: Bool[Any, " batch"]
    found: Hypotheses


@functools.partial(jax.jit, static_argnames=("rules", "slots"))
def start(
    ensemble: Ensemble,
    source: Sequences | None,
    constraints: Constraints,
    identities: UInt32[Array, "batch 2"],
    seed: Int[Array, ""],
    rules: Rules,
    slots: int,
) -> Pool:
    """Encodes the sources. A sample depends only on the seed and its row's identity."""
    search: Search
    if rules.config.strategy == "beam":
        search = Beam.start(rules, constraints)
    else:
        keys = jax.vmap(lambda numbers: functools.reduce(jax.random.fold_in, numbers, jax.random.key(seed)))(identities)
        search = Sample.start(rules, constraints, keys)
    batch, beams = search.last.shape
    decoders = [start_decoding(model, source, batch, beams, slots) for model in ensemble.models()]
    return ensemble.split_rows(Pool(search, decoders, jnp.zeros(batch, bool)))


@functools.partial(jax.jit, donate_argnames="pool")
def advance(ensemble: Ensemble, pool: Pool, most_busy: Int[Array, ""]) -> tuple[Pool, Outcome]:
    """Decodes until no more than `most_busy` rows are busy."""

    def step(pool: Pool) -> Pool:
        search = pool.search
        outputs = [
            decode_step(model, decoder, search.last, search.parents, search.positions)
            for model, decoder in zip(ensemble.models(), pool.decoders, strict=True)
        ]
        return Pool(
            search.advance(mean_probability([next_token for next_token, _ in outputs])),
            [decoder for _, decoder in outputs],
            pool.is_cramped | (search.is_alive & ~pool.decoders[0].has_room),
        )

    pool = jax.lax.while_loop(lambda pool: pool.is_busy.sum() > most_busy, step, pool)
    return ensemble.split_rows(pool), Outcome(pool.is_busy, pool.is_cramped, pool.search.found)


def join(ensemble: Ensemble, pools: list[Pool]) -> Pool:
    return pools[0] if len(pools) == 1 else _concatenate(ensemble, pools)


@jax.jit
def _concatenate(ensemble: Ensemble, pools: list[Pool]) -> Pool:
    return ensemble.split_rows(jax.tree.map(lambda *parts: jnp.concatenate(parts), *pools))


@functools.partial(jax.jit, donate_argnames="pool")
def replace_rows(ensemble: Ensemble, pool: Pool, rows: Int[Array, " count"], newcomers: Pool) -> Pool:
    return ensemble.split_rows(
        jax.tree.map(lambda old, new: old.at[rows].set(new, unique_indices=True), pool, newcomers)
    )
