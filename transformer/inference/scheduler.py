"""Continuous batching on the host: feeds the engine sentences, longest first, and fits its shape to them."""

import collections
import dataclasses
import functools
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
from transformer.errors import UserError
from transformer.inference import engine
from transformer.inference.engine import DecodeState, Outcome
from transformer.inference.ensemble import Ensemble, round_up, round_up_finely
from transformer.inference.requests import Request, Shape, lay_out, prompt_width, with_shared_start
from transformer.model.behaviour import CACHE_ADVICE, cache_serves
from transformer.tokenizers.protocol import Tokenizer

T = TypeVar("T")

# Each shape must be compiled, so a job gets another only where that saves much.
_LONG_JOB = 4  # So many times the rows. A shorter one keeps its first shape.
_TAIL = 4  # A decode state that is this many times too large shrinks by as much,
_IDLE_BEAMS = 256  # once so many beams have been idle for a turn on the device.
_SHORT_INPUT = 64  # Tokens. In a short job, all inputs up to this length are padded alike.
_FULL_SPEED_ON_A_CPU = 32  # Beams. With more, a step's time grows in proportion.
_TOKENS_READ_ON_A_CPU = 1024  # At once. More would be no quicker, and would all be padded to the longest sentence.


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
    ensemble = ensemble.rounded()
    if not ensemble.has_encoder:
        requests = [request.as_a_prompt() for request in requests]
    banned = tokenizer.never_written + (() if config.strategy == "beam" else tokenizer.never_sampled)
    order = sorted(range(len(requests)), key=lambda n: -len(requests[n].source) - len(requests[n].prefix))
    length = round_up(max(request.limit for request in requests), least=128)
    use_cache, shared = _cache_serves(ensemble, length), None
    if config.draft and not use_cache:
        raise UserError(f"decode.draft needs the KV cache, which cannot serve this model's layers. {CACHE_ADVICE}")
    options = SearchOptions.of(config, tokenizer.ends, banned, count, processors)
    if use_cache and not ensemble.has_encoder and not any(graph.config.prefix_attention for graph in ensemble.graphs):
        requests = with_shared_start(requests)
    if (first := requests[0]).shared:
        shared = engine.read_shared(ensemble, padded([[first.start, *first.prefix][: first.shared]], first.shared))
    job = _Job(ensemble, [requests[n] for n in order], options, config, length, use_cache, shared)
    schedulers = [
        _Scheduler(job, {n: requests[n] for n in order[share :: job.shares]}).run() for share in range(job.shares)
    ]
    results: dict[int, list[Found]] = {}
    for finished in _side_by_side(schedulers):
        results |= finished
        on_done(len(finished))
    return [results[number] for number in range(len(requests))]


@dataclasses.dataclass(frozen=True)
class _Job:
    """What a search's decode states share. They begin with one shape, and so with one program."""

    ensemble: Ensemble
    requests: Sequence[Request]  # Longest first.
    options: SearchOptions
    config: DecodeConfig
    length: int
    use_cache: bool
    shared: Any

    @functools.cached_property
    def shares(self) -> int:
        """The operations of a step are too small to keep two CPU cores busy, so there two states run side by side."""
        rows = min(Shape.of(self.requests[:1], self.options.beam_size, self.config.batch_size).rows, self._rows_wanted)
        return 2 if self.ensemble.is_on_one_cpu and len(self.requests) > rows > 1 else 1

    @property
    def is_long(self) -> bool:
        return len(self.requests) > _LONG_JOB * self.config.batch_size

    @functools.cached_property
    def prompt_width(self) -> int:
        return prompt_width(self.requests)

    def shape_for(self, requests: Sequence[Request]) -> Shape:
        batch_size, margin = self.config.batch_size // self.shares, 1 if self.is_long else 2
        rows, width, slots = Shape.of(requests, self.options.beam_size, batch_size, margin)
        rows = min(rows, self._rows_wanted, round_up(-(-len(self.requests) // self.shares), least=1))
        return Shape(self.whole_rows(rows), width, slots + self.options.draft_tokens)

    def whole_rows(self, rows: int) -> int:
        """XLA multiplies a single row of bfloat16 ten times more slowly on a CPU than it does two."""
        is_alone = self.options.beam_size + self.options.draft_tokens == 1
        needs_two = is_alone and self.ensemble.is_on_one_cpu and self.ensemble.dtype == "bfloat16"
        return self.ensemble.whole_rows(max(rows, 1 + needs_two))

    @property
    def _rows_wanted(self) -> int:
        """On a CPU, an idle row costs as much as a busy one. Few rows that each serve several requests waste least."""
        if not self.ensemble.is_on_one_cpu:
            return self.config.batch_size
        least = round_up(-(-_FULL_SPEED_ON_A_CPU // (self.options.beam_size + self.options.draft_tokens)), least=1)
        return round_up(max(len(self.requests) // (2 * _LONG_JOB), 1), min(least, _FULL_SPEED_ON_A_CPU // 2))


class _Scheduler:
    """Brings more sentences to one decode state, takes the finished ones, and changes its shape."""

    def __init__(self, job: _Job, queue: dict[int, Request]) -> None:
        self._job, self._ensemble, self._queue = job, job.ensemble, collections.deque(queue.items())
        self._begun: dict[int, Request] = {}
        self._usual = job.shape_for(job.requests[:1] if job.is_long else job.requests)
        self._idle_beams = 0

    def run(self) -> Iterator[dict[int, list[Found]]]:
        """The hypotheses of the requests that have just ended, again and again."""
        state, shape = self._newcomers(self._usual), self._usual
        waiting = (
            self._newcomers(self._to_wait(shape)) if self._queue else self._resized(state, [], self._to_wait(shape))
        )
        while self._begun:
            state, waiting, outcomes = engine.advance(self._ensemble, state, waiting, np.bool_(len(self._queue)))
            running, held = jax.device_get(outcomes)
            yield self._finished(running) | self._finished(held)
            old, shape = shape, self._next_shape(shape, running, held)
            if shape != old:
                state = self._resized(state, np.flatnonzero(running.is_alive), shape)
            if self._queue and not held.is_alive.any():
                waiting = self._newcomers(self._to_wait(shape))
            elif self._to_wait(shape) != self._to_wait(old):
                waiting = self._resized(waiting, np.flatnonzero(held.is_alive), self._to_wait(shape))

    def _next_shape(self, shape: Shape, running: Outcome, held: Outcome) -> Shape:
        job, rows = self._job, self._usual.rows
        if job.is_long and len(self._begun) + len(self._queue) > 2 * rows:
            narrower = job.shape_for([*self._begun.values(), *(one for _, one in itertools.islice(self._queue, 1))])
            self._usual = narrower._replace(rows=max(narrower.rows, rows))
        elif not self._queue and not held.is_alive.any() and 0 < len(self._begun) * _TAIL <= rows:
            self._idle_beams += (rows - len(self._begun)) * job.options.beam_size
            if self._idle_beams >= _IDLE_BEAMS:
                self._usual, self._idle_beams = self._usual._replace(rows=job.whole_rows(rows // _TAIL)), 0
        usual, needed = self._usual, int(running.slots_needed.max())
        slots = usual.slots if needed <= usual.slots else round_up_finely(5 * needed // 4, least=16)
        if not job.is_long:
            self._usual = usual._replace(slots=max(slots, 2 * usual.slots)) if slots > usual.slots else usual
            return self._usual
        # A change copies the whole cache, which costs as much as fifty steps over slots that are not needed.
        will_do = shape._replace(slots=usual.slots) == usual and needed <= shape.slots <= 2 * slots
        return shape if will_do else usual._replace(slots=slots)

    def _to_wait(self, shape: Shape) -> Shape:
        """A sentence that waits has written only its prefix. On a CPU few wait, since they are read a few at a time."""
        slots = min(shape.slots, self._job.prompt_width)
        fitting = max(_TOKENS_READ_ON_A_CPU // max(shape.width, self._job.prompt_width, 1), 8)
        return Shape(min(shape.rows, fitting) if self._ensemble.is_on_one_cpu else shape.rows, shape.width, slots)

    def _newcomers(self, shape: Shape) -> DecodeState:
        job, rows = self._job, shape.rows
        least = 0 if job.is_long else min(shape.width or job.prompt_width - job.requests[0].shared, _SHORT_INPUT)
        if self._ensemble.is_on_one_cpu:
            fitting = _TOKENS_READ_ON_A_CPU // max(self._queue[0][1].padded_tokens, least)
            rows = min(self._to_wait(shape).rows, max(fitting, 1))
        requests = dict(self._queue.popleft() for _ in range(min(rows, len(self._queue))))
        self._begun |= requests
        inputs = lay_out(requests, rows, job.length, job.config, job.options.processors, least)
        inputs, seed = self._ensemble.split_rows(inputs), np.uint32(job.config.seed)
        started = engine.start(self._ensemble, inputs, job.shared, seed, options=job.options, use_cache=job.use_cache)
        read = Shape(rows, inputs.source.tokens.shape[1] if inputs.source else 0, started.caches[0].slots)
        fits = read == shape and self._ensemble.row_shards == 1
        return started if fits else self._resized(started, range(len(requests)), shape)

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
