"""Input of any size in bounded memory, and output that is never left half written."""

import contextlib
import io
import os
import queue
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TypeVar

from transformer import storage
from transformer.corpora.files import find_file
from transformer.corpora.text import decode, read_lines, split_lines
from transformer.errors import UserError

T = TypeVar("T")

WINDOW = 2048  # Lines that are sorted by length together.
_WINDOW_CHARACTERS = 4_000_000
_PAUSE_SECONDS = 0.05
STANDARD_INPUT = (None, "-", "/dev/stdin")


def input_windows(path: str | None) -> Iterator[list[str]]:
    """A file in full windows. From a terminal or a pipe, whatever has arrived when the writer pauses."""
    if path not in STANDARD_INPUT:
        if not (file := find_file(storage.locate(str(path)))):
            raise UserError(f"--input: there is no file {path}.")
        return windows(read_lines(file), len)
    if stat.S_ISREG(os.fstat(sys.stdin.fileno()).st_mode):
        return windows(_standard_input(), len)
    return _as_they_come(_standard_input())


def windows(items: Iterable[T], characters: Callable[[T], int]) -> Iterator[list[T]]:
    window: list[T] = []
    size = 0
    for item in items:
        window.append(item)
        size += characters(item)
        if len(window) == WINDOW or size > _WINDOW_CHARACTERS:
            yield window
            window, size = [], 0
    if window:
        yield window


@contextlib.contextmanager
def output_stream(path: str | None) -> Iterator[IO[str]]:
    if path in (None, "-"):
        yield sys.stdout
        return
    if storage.is_remote(str(path)):
        raise UserError(f"--output must be on a local disk. Write standard output to {path} with your cloud's tool.")
    with storage.output_file(str(path)) as file, io.TextIOWrapper(file, "utf-8", newline="\n") as stream:
        yield stream


def _standard_input() -> Iterator[str]:
    # Unbuffered, so that a line is seen as soon as it is typed.
    raw = io.FileIO(sys.stdin.fileno(), closefd=False)
    yield from split_lines(decode(raw, "standard input"), "standard input")


def _as_they_come(lines: Iterator[str]) -> Iterator[list[str]]:
    arrived: queue.Queue[str | Exception | None] = queue.Queue(64)
    last: str | Exception | None = ""

    def read() -> None:
        try:
            for line in lines:
                arrived.put(line)
            arrived.put(None)
        except Exception as error:  # Raised again by the thread that can report it.
            arrived.put(error)

    def until_a_pause() -> Iterator[str]:
        nonlocal last
        with contextlib.suppress(queue.Empty):
            last = arrived.get()
            while isinstance(last, str):
                yield last
                last = arrived.get(timeout=_PAUSE_SECONDS)

    threading.Thread(target=read, daemon=True).start()
    while isinstance(last, str):
        yield from windows(until_a_pause(), len)
    if last is not None:
        raise last
