"""Continuous batching on the host: feeds the engine sentences, longest first, and fits its shape to them."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from transformer.config.schema import DecodeConfig
from transformer.console import warn_once
from transformer.data.batch import padded
from transformer.decoding.search import Hypotheses, SearchOptions
from transformer.inference import engine
from transformer.inference.engine import DecodeState, Outcome
from transformer.inference.ensemble import Ensemble, round_up, round_up_finely
from transformer.inference.requests import Request, Shape, lay_out, prompt_width, with_shared_start
from transformer.model.behaviour import CACHE_ADVICE, cache_serves
from transformer.sharding.runtime import return_freed_memory
from transformer.tokenizers.protocol import Tokenizer

T = TypeVar("T")

_TAIL = 4  # A decode state that has long been this many times too large shrinks by as much.
_TOKENS_READ_ON_A_CPU = 512  # At once. More would be no quicker, and would all be padded to the longest sentence.


class Found(NamedTuple):
    tokens: list[int]
    log_probability: float
    score: float


def search(
    ensemble: Ensemble,
    tokenizer: Tokenizer,
    requests: Sequence[Request],
    config: DecodeConfig,
    processors: tuple[Any, ...],
    count: int,
    on_done: Callable[[int], object],
) -> list[list[Found]]:
    """Up to `count` hypotheses for each request, in the order given."""
    if not requests:
        return []
    if not ensemble.has_encoder:
        requests = [request.as_a_prompt() for request in requests]
    banned = tokenizer.never_written + (() if config.strategy == "beam" else tokenizer.never_sampled)
    options = SearchOptions.of(config, tokenizer.ends, banned, count, processors)
    order = sorted(range(len(requests)), key=lambda n: -len(requests[n].source) - len(requests[n].prefix))
    length = round_up(max(request.limit for request in requests), least=128)
    use_cache, shared = _cache_serves(ensemble, length), None
    if use_cache and not ensemble.has_encoder and not any(graph.config.prefix_attention for graph in ensemble.graphs):
        requests = with_shared_start(requests)
    if (first := requests[0]).shared:
        shared = engine.read_shared(ensemble, padded([[first.start, *first.prefix][: first.shared]], first.shared))
    # The operations of a step are too small to keep two CPU cores busy, so there two decode states run side by side.
    rows = Shape.of([requests[order[0]]], options.beam_size, config.batch_size).rows
    shares = 2 if ensemble.is_on_one_cpu and len(requests) > rows > 1 else 1
    schedulers = [
        _Scheduler(
            ensemble, {n: requests[n] for n in order[share::shares]}, options, config, shares, length, use_cache, shared
        ).run()
        for share in range(shares)
    ]
    results: dict[int, list[Found]] = {}
    for finished in _side_by_side(schedulers):
        results |= finished
        on_done(len(finished))
    return [results[number] for number in range(len(requests))]


class _Scheduler:
    """Brings more sentences to one decode state, takes the finished ones, and changes its shape."""

    def __init__(
        self,
        ensemble: Ensemble,
        queue: dict[int, Request],
        options: SearchOptions,
        config: DecodeConfig,
        shares: int,
        length: int,
        use_cache: bool,
        shared: Any,
    ) -> None:
        self._ensemble, self._options, self._config, self._length = ensemble, options, config, length
        self._batch_size, self._use_cache, self._shared = config.batch_size // shares, use_cache, shared
        self._most_rows = round_up(len(queue), least=1)
        self._queue = collections.deque(queue.items())
        self._begun: dict[int, Request] = {}
        self._usual = self._shape_for([self._queue[0][1]])
        self._prompt_width = prompt_width([*queue.values()])
        self._was_sparse = False

    def run(self) -> Iterator[dict[int, list[Found]]]:
        """The hypotheses of the requests that have just ended, again and again."""
        state, shape = self._newcomers(self._usual), self._usual
        waiting = (
            self._newcomers(self._to_wait(shape)) if self._queue else self._resized(state, [], self._to_wait(shape))
        )
        while self._begun:
            state, waiting, outcomes = engine.advance(self._ensemble, state, waiting, bool(self._queue))
            running, held = jax.device_get(outcomes)
            yield self._finished(running) | self._finished(held)
            old, shape = shape, self._next_shape(running)
            if shape != old:
                state = self._resized(state, np.flatnonzero(running.is_alive), shape)
                return_freed_memory()
            if self._queue and not held.is_alive.any():
                waiting = self._newcomers(self._to_wait(shape))
            elif shape != old:
                waiting = self._resized(waiting, np.flatnonzero(held.is_alive), self._to_wait(shape))

    def _next_shape(self, running: Outcome) -> Shape:
        """Each new shape must be compiled, so a small gain does not get one."""
        is_sparse = not self._queue and 0 < len(self._begun) * _TAIL <= self._usual.rows
        if len(self._begun) + len(self._queue) > self._usual.rows:
            narrower = self._shape_for([*self._begun.values(), *(one for _, one in itertools.islice(self._queue, 1))])
            self._usual = narrower._replace(rows=max(narrower.rows, self._usual.rows))
        elif is_sparse and self._was_sparse:
            self._usual = self._usual._replace(rows=self._ensemble.whole_rows(self._usual.rows // _TAIL))
        self._was_sparse = is_sparse
        needed = int(running.slots_needed.max())
        if needed <= self._usual.slots:
            return self._usual
        return self._usual._replace(slots=round_up_finely(needed, least=16))

    def _to_wait(self, shape: Shape) -> Shape:
        """A sentence that waits has written only its prefix."""
        return shape._replace(slots=min(shape.slots, self._prompt_width))

    def _shape_for(self, requests: Sequence[Request]) -> Shape:
        shape = Shape.of(requests, self._options.beam_size, self._batch_size)
        return shape._replace(rows=self._ensemble.whole_rows(min(shape.rows, self._most_rows)))

    def _newcomers(self, shape: Shape) -> DecodeState:
        rows = shape.rows
        if self._ensemble.is_on_one_cpu:
            rows = min(rows, max(_TOKENS_READ_ON_A_CPU // self._queue[0][1].padded_tokens, 1))
        requests = dict(self._queue.popleft() for _ in range(min(rows, len(self._queue))))
        self._begun |= requests
        inputs = self._ensemble.split_rows(
            lay_out(requests, rows, self._length, self._config, self._options.processors)
        )
        started = engine.start(self._ensemble, inputs, self._shared, self._config.seed, self._options, self._use_cache)
        return self._resized(started, range(len(requests)), shape)

    def _resized(self, state: DecodeState, kept: Sequence[int] | np.ndarray, shape: Shape) -> DecodeState:
        """The rows that are kept are dealt out among the devices."""
        rows = np.full(shape.rows, -1, np.int32)
        rows[: len(kept)] = kept
        dealt = rows.reshape(-1, self._ensemble.row_shards).T.ravel()
        return engine.resized(self._ensemble, state, dealt, shape.width, shape.slots)

    def _finished(self, outcome: Outcome) -> dict[int, list[Found]]:
        rows = {int(outcome.numbers[row]): row for row in np.flatnonzero(~outcome.is_alive).tolist()}
        ended = {n: self._begun.pop(n) for n in rows if n in self._begun}
        return {n: _found_in(outcome.found, rows[n], request.source_length) for n, request in ended.items()}


def _cache_serves(ensemble: Ensemble, length: int) -> bool:
    if not any(graph.has_own_decoder for graph in ensemble.graphs) or all(
        cache_serves(graph, arrays, length) for graph, arrays in zip(ensemble.graphs, ensemble.states, strict=True)
    ):
        return True
    warn_once(f"Decoding reads each whole output again at every step, which is slow. {CACHE_ADVICE}")
    return False


def _found_in(found: Hypotheses, row: int, start: int) -> list[Found]:
    hypotheses = zip(*(field[row].tolist() for field in found), strict=True)
    return [Found(tokens[start:end], log_p, score) for tokens, end, log_p, score in hypotheses if score > -np.inf]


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
