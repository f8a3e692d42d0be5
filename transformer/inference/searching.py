"""Runs a search over many sentences: sorted by length, in batches of few shapes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from transformer.config.schema import DecodeConfig
from transformer.data.batch import Sequences
from transformer.data.vocabulary import Vocabulary
from transformer.decoding.beam import beam_search
from transformer.decoding.sampling import sample
from transformer.decoding.search import Constraints, Hypotheses
from transformer.inference.ensemble import Ensemble, mean_probability
from transformer.model.incremental import IncrementalDecoder


class Request(NamedTuple):
    """One row to decode. A sample depends on the seed, `line` and `draw` alone."""

    source: list[int]
    prefix: list[int]
    limit: int
    line: int
    draw: int = 0


class Found(NamedTuple):
    tokens: list[int]
    log_probability: float
    score: float


def search(
    ensemble: Ensemble,
    vocabulary: Vocabulary,
    requests: Sequence[Request],
    config: DecodeConfig,
    count: int,
    on_batch: Callable[[int], object],
) -> list[list[Found]]:
    """Up to `count` hypotheses for each request, in the order given."""
    rows = ensemble.whole_rows(min(config.batch_size, _round_up(len(requests), least=1)))
    order = sorted(range(len(requests)), key=lambda index: -len(requests[index].source))
    # What does not shape the computation is kept out of it, so that changing it compiles nothing.
    shaping = dataclasses.replace(config, seed=0, batch_size=1, checkpoint="last", average_last=1, samples=1)
    results: list[list[Found]] = [[] for _ in requests]
    for start in range(0, len(order), rows):
        indices = order[start : start + rows]
        arrays = ensemble.split_rows(lay_out([requests[index] for index in indices], rows, config))
        found = search_batch(ensemble, *arrays, config.seed, shaping, vocabulary.eos, vocabulary.never_written, count)
        for index, *hypotheses in zip(indices, *jax.device_get(found), strict=False):
            results[index] = [
                Found(tokens[:length].tolist(), float(log_probability), float(score))
                for tokens, length, log_probability, score in zip(*hypotheses, strict=True)
                if score > -np.inf
            ]
        on_batch(len(indices))
    return results


def lay_out(requests: list[Request], rows: int, config: DecodeConfig) -> tuple[Sequences | None, Constraints, Any]:
    """Rows without a request have a limit of 0, so they never start."""
    width = _round_up(max(len(request.source) for request in requests), least=16)
    longest = max(request.limit for request in requests)
    usual = width + config.max_extra_length
    tokens, segments = np.zeros((2, rows, width), np.int32)
    prefixes = np.full((rows, usual if longest <= usual else _round_up(longest, least=16)), -1, np.int32)
    limits, identities = np.zeros(rows, np.int32), np.zeros((rows, 2), np.uint32)
    for row, request in enumerate(requests):
        tokens[row, : len(request.source)], segments[row, : len(request.source)] = request.source, 1
        prefixes[row, : len(request.prefix)] = request.prefix
        limits[row], identities[row] = request.limit, (request.line, request.draw)
    source = Sequences(tokens, np.arange(width, dtype=np.int32) * segments, segments) if requests[0].source else None
    return source, Constraints(limits, prefixes), identities  # type: ignore[arg-type]


def _round_up(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


@functools.partial(jax.jit, static_argnames=("config", "eos", "banned", "count"))
def search_batch(
    ensemble: Ensemble,
    source: Sequences | None,
    constraints: Constraints,
    identities: Int[Array, "batch 2"],
    seed: Int[Array, ""],
    config: DecodeConfig,
    eos: int,
    banned: tuple[int, ...],
    count: int,
) -> Hypotheses:
    batch, length = constraints.prefixes.shape
    beams = config.beam_size if config.strategy == "beam" else 1
    decoders = [IncrementalDecoder(model, source, batch, beams, length) for model in ensemble.models()]

    def step(states: list[Any], tokens: Array, parents: Array) -> tuple[Array, list[Any]]:
        outputs = [decoder.step(state, tokens, parents) for decoder, state in zip(decoders, states, strict=True)]
        return mean_probability([log_probabilities for log_probabilities, _ in outputs]), [
            state for _, state in outputs
        ]

    states = [decoder.initial_state for decoder in decoders]
    if config.strategy == "beam":
        return beam_search(step, states, constraints, config, eos, banned, count)
    keys = jax.vmap(lambda identity: functools.reduce(jax.random.fold_in, identity, jax.random.key(seed)))(identities)
    return sample(step, states, constraints, config, eos, banned, keys)
