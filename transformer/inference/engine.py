"""Continuous batching on the device: the decode state, one sentence to a row, and the functions that advance it."""

import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from transformer.data.batch import Sequences
from transformer.decoding.beam import Beam
from transformer.decoding.sampling import Sample
from transformer.decoding.search import Constraints, Hypotheses, Search, SearchOptions
from transformer.decoding.speculative import where_rows
from transformer.inference import stepping
from transformer.inference.ensemble import Ensemble
from transformer.inference.programs import program
from transformer.inference.scoring import of_labels
from transformer.model.decoding import Cached, Context, prefill
from transformer.model.kv_cache import LayerCache
from transformer.sharding.rules import partition

_MOST_STEPS = 16  # Then the host has its turn: to see whether a smaller shape would do, and to hear Ctrl-C.


class Inputs(NamedTuple):
    """Sentences whose searches have not begun."""

    numbers: Int[Any, " batch"]  # -1 in a row that has none.
    source: Sequences | None
    prompt: Sequences  # The decoder's inputs that lead to the prefix.
    is_scored: Bool[Any, "batch prompt"] | None  # Which tokens of the prefix count in the log-probability, if any do.
    constraints: Constraints
    identities: UInt32[Any, "batch 2"]  # A sample depends on these and the seed alone.


class Outcome(NamedTuple):
    numbers: Int[Any, " batch"]
    is_alive: Bool[Any, " batch"]
    slots_needed: Int[Any, " batch"]
    found: Hypotheses


class DecodeState(NamedTuple):
    numbers: Int[Array, " batch"]
    search: Search
    caches: list[Context]

    @property
    def outcome(self) -> Outcome:
        is_alive, needed = self.search.is_alive, self.caches[0].slots_needed + self.search.options.draft_tokens
        return Outcome(self.numbers, is_alive, needed * is_alive, self.search.found)

    @property
    def has_room(self) -> Bool[Array, ""]:
        return (self.outcome.slots_needed <= self.caches[0].slots).all()


@program("the pass over the prompts' common start")
def read_shared(ensemble: Ensemble, prompt: Sequences) -> list[list[LayerCache]]:
    """Each member's cache of the tokens that all prompts begin with."""
    return [cast(Cached, prefill(model, None, prompt, 1)[1]).of_target for model in ensemble.models()]


@program("the pass over the inputs")
def start(
    ensemble: Ensemble,
    inputs: Inputs,
    shared: list[list[LayerCache]] | None,
    seed: UInt32[Array, ""],
    *,
    options: SearchOptions,
    use_cache: bool,
) -> DecodeState:
    """Reads the sources and the prefixes. The state must be `resized` before it can advance."""
    models, constraints = ensemble.models(), inputs.constraints
    read = (
        prefill(model, inputs.source, inputs.prompt, options.beam_size, use_cache, shared[member] if shared else ())
        for member, model in enumerate(models)
    )
    outputs, caches = zip(*read, strict=True)
    caches = tuple(map(_in_float32, caches)) if ensemble.is_on_one_cpu else caches
    of_prefixes: Float[Array, " batch"] = jnp.zeros(len(inputs.numbers))
    if inputs.is_scored is not None:
        members = len(models) - ensemble.has_draft
        labels = jnp.take_along_axis(constraints.prefixes, inputs.prompt.positions, axis=1)
        of_prefixes = of_labels(ensemble, models[:members], outputs[:members], labels, inputs.is_scored).sum(axis=1)

    def key_of(identity: Array) -> Array:
        return functools.reduce(jax.random.fold_in, identity, jax.random.key(seed))

    search: Search
    if options.strategy == "beam":
        search = Beam.start(options, constraints, of_prefixes)
    else:
        search = Sample.start(options, constraints, of_prefixes, jax.vmap(key_of)(inputs.identities))
    return ensemble.split_rows(DecodeState(inputs.numbers, search, list(caches)))


def _in_float32(cache: Context) -> Context:
    """To write a token into a cache of bfloat16 on a CPU, XLA would convert all of it to float32 and back."""
    if not isinstance(cache, Cached):
        return cache
    of_source, of_target = jax.tree.map(lambda array: array.astype(jnp.float32), (cache.of_source, cache.of_target))
    return cache._replace(of_source=of_source, of_target=of_target)


def resized(ensemble: Ensemble, state: DecodeState, rows: Int[Any, " count"], width: int, slots: int) -> DecodeState:
    """These rows, of which -1 is an empty one, with room for sources of `width` tokens and with so many slots."""
    if ensemble.is_on_one_cpu:  # NumPy copies as quickly, and needs no second to compile each pair of shapes.
        return _resized(ensemble, jax.tree.map(np.asarray, state), rows, width=width, slots=slots)
    return resized_on_devices(ensemble, state, rows, width=width, slots=slots)


def _resized(ensemble: Ensemble, state: DecodeState, rows: Any, *, width: int, slots: int) -> DecodeState:
    numbers, search, caches = jax.tree.map(lambda array: array[rows], state)
    search = search.replace(is_alive=search.is_alive & (rows >= 0))
    caches = [cache.with_source_length(width).with_slots(slots) for cache in caches]
    return ensemble.split_rows(DecodeState((numbers + 1) * (rows >= 0) - 1, search, caches))


resized_on_devices = program("a change of the batch's shape")(_resized)


@program("the search", donated=(1, 2))
def advance(
    ensemble: Ensemble, state: DecodeState, waiting: DecodeState, more_will_come: Bool[Array, ""]
) -> tuple[DecodeState, DecodeState, tuple[Outcome, Outcome]]:
    """Decodes until a row is empty that the host could fill, or the cache is too small. Each device goes its own pace.

    A sentence that ends changes places with one that waits, so no row is idle and the host is not asked.
    """
    if ensemble.is_split:
        state, waiting = ensemble.split_rows(_advance_together(ensemble, state, waiting))
        return state, waiting, ensemble.whole((state.outcome, waiting.outcome))
    rows, whole = partition(["batch"], ensemble.mesh), partition([], ensemble.mesh)
    on_each_device = jax.shard_map(
        _advance, mesh=ensemble.mesh, in_specs=(whole, rows, rows, whole), out_specs=rows, check_vma=False
    )
    state, waiting = (on_each_device if ensemble.mesh.size > 1 else _advance)(ensemble, state, waiting, more_will_come)
    return state, waiting, (state.outcome, waiting.outcome)


def _advance(
    ensemble: Ensemble, state: DecodeState, waiting: DecodeState, more_will_come: Array
) -> tuple[DecodeState, DecodeState]:
    def can_step(steps: Array, state: DecodeState, waiting: DecodeState) -> Array:
        is_alive = state.search.is_alive
        is_full_enough = jnp.where(more_will_come | waiting.search.is_alive.any(), is_alive.all(), is_alive.any())
        return (steps < _MOST_STEPS) & state.has_room & is_full_enough

    def refill_and_step(carry: tuple[Array, DecodeState, DecodeState]) -> tuple[Array, DecodeState, DecodeState]:
        state, waiting = jax.lax.while_loop(_can_swap, _swap, carry[1:])
        steps, state = jax.lax.while_loop(
            lambda one: can_step(*one, waiting), lambda one: (one[0] + 1, _step(ensemble, one[1])), (carry[0], state)
        )
        return steps, state, waiting

    first = jnp.int32(0), state, waiting
    return jax.lax.while_loop(lambda carry: can_step(*carry) | _can_swap(carry[1:]), refill_and_step, first)[1:]


def _advance_together(ensemble: Ensemble, state: DecodeState, waiting: DecodeState) -> tuple[DecodeState, DecodeState]:
    """Devices that split the weights take each step together. A sentence waits for its own row, so no cache moves."""
    swaps = ~state.search.is_alive & waiting.search.is_alive

    def goes_on(carry: tuple[Array, DecodeState]) -> Array:
        steps, state = carry
        return (steps < _MOST_STEPS) & state.has_room & state.search.is_alive.any()

    def step(carry: tuple[Array, DecodeState]) -> tuple[Array, DecodeState]:
        return carry[0] + 1, ensemble.split_rows(_step(ensemble, carry[1]))

    newcomers = waiting._replace(caches=[cache.with_slots(state.caches[0].slots) for cache in waiting.caches])
    numbers, search = where_rows(swaps, state[:2], waiting[:2])
    state = ensemble.split_rows(where_rows(swaps, newcomers, state))
    state = jax.lax.while_loop(goes_on, step, (jnp.int32(0), state))[1]
    return state, DecodeState(numbers, search, waiting.caches)


def _step(ensemble: Ensemble, state: DecodeState) -> DecodeState:
    return DecodeState(state.numbers, *stepping.step(ensemble, state.search, state.caches))


def _can_swap(both: tuple[DecodeState, DecodeState]) -> Array:
    return ~both[0].search.is_alive.all() & both[1].search.is_alive.any()


def _swap(both: tuple[DecodeState, DecodeState]) -> tuple[DecodeState, DecodeState]:
    state, waiting = both
    row, place = state.search.is_alive.argmin(), waiting.search.is_alive.argmax()
    newcomer, slots = _row(waiting, place), state.caches[0].slots
    newcomer = newcomer._replace(caches=[cache.with_slots(slots) for cache in newcomer.caches])
    numbers, search = _with_row(waiting[:2], place, _row(state[:2], row))  # The finished sentence needs no cache.
    return _with_row(state, row, newcomer), DecodeState(numbers, search, waiting.caches)


def _row(arrays: Any, index: Array) -> Any:
    return jax.tree.map(lambda array: jax.lax.dynamic_index_in_dim(array, index), arrays)


def _with_row(arrays: Any, index: Array, row: Any) -> Any:
    return jax.tree.map(lambda array, new: jax.lax.dynamic_update_index_in_dim(array, new, index, 0), arrays, row)
