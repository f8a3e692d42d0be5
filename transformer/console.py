"""Messages and progress bars, all on standard error."""

import collections
import contextlib
import contextvars
import functools
import logging
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        with contextlib.suppress(OSError):  # Ctrl-C also ends a `tee`, and the step must still be saved.
            tqdm.write(prefix + self.format(record), file=sys.stderr)


log = logging.getLogger("transformer")
log.addHandler(_AboveTheBar())
log.setLevel(logging.INFO)
log.propagate = False


@functools.cache
def warn_once(message: str) -> None:
    """For a file that is read in several passes."""
    log.warning(message)


def is_interactive() -> bool:
    """Whether someone watches a terminal or a notebook, where a bar can redraw itself."""
    return log.isEnabledFor(logging.INFO) and (sys.stderr.isatty() or "ipykernel" in sys.modules)


PATIENCE_SECONDS = 2.0


class _Wait:
    def __init__(self, purpose: str) -> None:
        self.purpose, self.is_said, self.timer = purpose, False, threading.Timer(0, self._say)

    def begin(self) -> None:
        self.timer.cancel()
        self.timer, self.is_said = threading.Timer(PATIENCE_SECONDS, self._say), False
        self.timer.daemon = True
        self.timer.start()

    def _say(self) -> None:
        if self in _waits[-1:]:
            self.is_said = True
            log.info(f"{self.purpose}.")


_waits: list[_Wait] = []


@contextlib.contextmanager
def waiting(purpose: str) -> Iterator[None]:
    """Says what the wait is for, once it has become long. One within another speaks for both while it lasts."""
    _waits.append(wait := _Wait(purpose))
    wait.begin()
    try:
        yield
    finally:
        wait.timer.cancel()
        _waits.remove(wait)
        for outer in _waits[-1:]:
            if wait.is_said or not (outer.is_said or outer.timer.is_alive()):
                outer.begin()


def progress_bar(description: str, items: Iterable[Any] | None = None, is_logged: bool = True, **options: Any) -> tqdm:
    """A bar that leaves no trace. A log file gets only its description, and only if the work takes long."""
    if is_logged and _has_bars.get() and not is_interactive():
        return _Logged(description, items)
    is_shown = is_interactive() and _has_bars.get()
    return tqdm(items, description, disable=not is_shown, leave=False, dynamic_ncols=True, **options)


class _Logged(tqdm):
    def __init__(self, description: str, items: Iterable[Any] | None) -> None:
        super().__init__(items, disable=True)
        self._wait = waiting(description)

    def __enter__(self) -> "_Logged":
        self._wait.__enter__()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._wait.__exit__(None, None, None)

    def __iter__(self) -> Iterator[Any]:
        with self:
            yield from self.iterable


_has_bars = contextvars.ContextVar("has_bars", default=True)


@contextlib.contextmanager
def without_bars() -> Iterator[None]:
    """For work that is one step of a bar."""
    token = _has_bars.set(False)
    try:
        yield
    finally:
        _has_bars.reset(token)


class _Tally:
    def __init__(self, count: int = 0) -> None:
        self.count, self.last_line = count, 0


_NAMED_LINES = 3
_tallies: contextvars.ContextVar[tuple[str, dict[str, _Tally]]] = contextvars.ContextVar("tallies")


@contextlib.contextmanager
def counting_lines(place: str = "") -> Iterator[None]:
    """Around one input, however many calls read it. At the end, it counts what `warn_of_line` has kept back."""
    if _tallies.get(None) is not None:
        yield
        return
    tallies = collections.defaultdict[str, _Tally](_Tally)
    token = _tallies.set((place := place and f"{place}, ", tallies))
    try:
        yield
    finally:
        _tallies.reset(token)
        for fault, tally in tallies.items():
            if tally.count > _NAMED_LINES:
                log.warning(f"{place}{tally.count:,} lines in all: {fault}")


@contextlib.contextmanager
def ignoring_lines() -> Iterator[None]:
    token = _tallies.set(("", collections.defaultdict(lambda: _Tally(_NAMED_LINES))))
    try:
        yield
    finally:
        _tallies.reset(token)


def warn_of_line(line: int, fault: str, detail: str = "") -> None:
    """Names the first few lines with a fault. A second pass over the same lines adds nothing."""
    with counting_lines():
        place, tallies = _tallies.get()
        tally = tallies[fault]
        if line > tally.last_line or not tally.count:
            tally.count, tally.last_line = tally.count + 1, line
            if tally.count <= _NAMED_LINES:
                log.warning(f"{place}line {line}: {detail or fault}")
