"""Runs a search over many sentences, in pools of few shapes. A sentence that ends gives its row to the next."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from transformer.config.schema import DecodeConfig
from transformer.data.batch import Sequences
from transformer.data.vocabulary import Vocabulary
from transformer.decoding.search import Constraints, Hypotheses, Rules
from transformer.inference import pool as pools
from transformer.inference.ensemble import Ensemble

T = TypeVar("T")

_GROUPS = 4  # A pool takes in new sentences a quarter of its rows at a time.


class Request(NamedTuple):
    """One row to decode. A sample depends on the seed, `line` and `draw` alone."""

    source: list[int]
    prefix: list[int]
    limit: int
    line: int
    draw: int = 0


Queue = list[tuple[int, Request]]  # Each with its index among all the requests.


class Found(NamedTuple):
    tokens: list[int]
    log_probability: float
    score: float


class Shape(NamedTuple):
    """The most tokens in a source and in a hypothesis, and the slots in a row of the cache."""

    width: int
    length: int
    slots: int

    @classmethod
    def of(cls, requests: Sequence[Request], config: DecodeConfig, is_roomy: bool) -> "Shape":
        """A roomy cache holds beams that share nothing and reach the limit. The other is a fraction of that."""
        width, longest = _width(max(requests, key=_width)), max(request.limit for request in requests)
        usual = width + config.max_extra_length
        length = usual if longest <= usual else round_up(longest, least=16)
        beams = config.beam_size if config.strategy == "beam" else 1
        likely = 2 * width + 8 * beams
        is_guessable = requests[0].source and length == usual and not is_roomy
        return cls(width, length, min(likely, length * beams) if is_guessable else length * beams)


def search(
    ensemble: Ensemble,
    vocabulary: Vocabulary,
    requests: Sequence[Request],
    config: DecodeConfig,
    count: int,
    on_done: Callable[[int], object],
) -> list[list[Found]]:
    """Up to `count` hypotheses for each request, in the order given."""
    # What does not shape the computation is kept out of it, so that changing it compiles nothing.
    shaping = dataclasses.replace(config, seed=0, batch_size=1, checkpoint="last", average_last=1, samples=1)
    rules = Rules(shaping, vocabulary.eos, vocabulary.never_written, count)
    is_one_cpu = ensemble.mesh.size == 1 and ensemble.mesh.devices.flat[0].platform == "cpu"
    results: dict[int, list[Found]] = {}
    for is_roomy in (False, True):
        waiting = {index: request for index, request in enumerate(requests) if index not in results}
        # The operations of a step are too small to keep two CPU cores busy, so there two pools run side by side.
        lanes = 2 if is_one_cpu and len(waiting) > config.batch_size > 1 else 1
        rows = min(config.batch_size // lanes, round_up(len(waiting), least=1))
        for queue in _queues(waiting, least=rows * lanes):
            shape = Shape.of([request for _, request in queue], config, is_roomy)
            drains = [_drain(ensemble, queue[lane::lanes], rows, shape, rules, config.seed) for lane in range(lanes)]
            for finished in _side_by_side(drains):
                results |= finished
                on_done(len(finished))
    return [results[index] for index in range(len(requests))]


def lay_out(requests: Sequence[Request], rows: int, shape: Shape) -> tuple[Sequences | None, Constraints, Any]:
    """Rows without a request have a limit of 0, so they never start."""
    tokens, segments = np.zeros((2, rows, shape.width), np.int32)
    prefixes = np.full((rows, shape.length), -1, np.int32)
    limits, identities = np.zeros(rows, np.int32), np.zeros((rows, 2), np.uint32)
    for row, request in enumerate(requests):
        tokens[row, : len(request.source)], segments[row, : len(request.source)] = request.source, 1
        prefixes[row, : len(request.prefix)] = request.prefix
        limits[row], identities[row] = request.limit, (request.line, request.draw)
    source = Sequences(tokens, np.arange(shape.width, dtype=np.int32) * segments, segments)
    return source if requests[0].source else None, Constraints(limits, prefixes), identities  # type: ignore[arg-type]


def _queues(requests: dict[int, Request], least: int) -> Iterator[Queue]:
    """Longest first, and one for each width. Too few of a width are joined by shorter ones, to spare a shape."""
    waiting = sorted(requests.items(), key=lambda item: -len(item[1].source))
    while waiting:
        alike = max(sum(_width(request) == _width(waiting[0][1]) for _, request in waiting), least)
        taken, waiting = (waiting[:alike], waiting[alike:]) if len(waiting) >= alike + least else (waiting, [])
        yield taken


def _drain(
    ensemble: Ensemble, queue: Queue, rows: int, shape: Shape, rules: Rules, seed: int
) -> Iterator[dict[int, list[Found]]]:
    """The hypotheses of the requests that have just ended, again and again. One that runs out of cache is left out."""
    group = ensemble.whole_rows(rows if len(queue) <= rows else -(-rows // _GROUPS))

    def newcomers(first: int) -> pools.Pool:
        arrays = lay_out([request for _, request in queue[first : first + group]], group, shape)
        return pools.start(ensemble, *ensemble.split_rows(arrays), seed, rules, shape.slots)

    pool = pools.join(ensemble, [newcomers(first) for first in range(0, rows, group)])
    admitted = len(pool.is_cramped)
    places = np.arange(admitted)  # Of each row's request in the queue, or past the queue's end if it has none.
    while True:
        pool, outcome = pools.advance(ensemble, pool, len(places) - group if admitted < len(queue) else 0)
        is_busy, is_cramped, found = jax.device_get(outcome)
        ended = np.flatnonzero(~is_busy & ~is_cramped & (places < len(queue))).tolist()
        yield {queue[places[row]][0]: _found_in(found, row) for row in ended}
        if admitted >= len(queue):
            return
        places[~is_busy] = len(queue)
        free = np.flatnonzero(~is_busy)[:group]
        pool = pools.replace_rows(ensemble, pool, free, newcomers(admitted))
        places[free], admitted = admitted + np.arange(group), admitted + group


def _found_in(found: Hypotheses, row: int) -> list[Found]:
    hypotheses = zip(*(field[row].tolist() for field in found), strict=True)
    return [Found(tokens[:length], log_p, score) for tokens, length, log_p, score in hypotheses if score > -np.inf]


def _side_by_side(iterators: list[Iterator[T]]) -> Iterator[T]:
    """The items of all, as they come. Each iterator runs on a thread, one item at a time, so Ctrl-C is heard soon."""
    with futures.ThreadPoolExecutor(len(iterators)) as threads:
        running = {threads.submit(next, iterator, None): iterator for iterator in iterators}
        while running:
            done = next(futures.as_completed(running))
            iterator = running.pop(done)
            if (item := done.result()) is not None:
                running[threads.submit(next, iterator, None)] = iterator
                yield item


def _width(request: Request) -> int:
    return round_up(len(request.source), least=16)


def round_up(size: int, least: int) -> int:
    """To a power of two, so that few shapes are compiled."""
    return max(least, 1 << (size - 1).bit_length())
