"""Failures that end in a message instead of a traceback."""

import difflib
import importlib.util
import signal
from collections.abc import Iterable
from typing import Any


class UserError(ValueError):
    """A mistake in a flag, a config or a file. The message names the cause and the remedy."""


class RunError(RuntimeError):
    """Training cannot go on, as when the loss is not finite or the disk is full. Earlier checkpoints are intact."""


class Diverged(RunError):
    """The loss is no longer finite. In a sweep, that is a trial's result."""

    def __init__(self, message: str, step: int) -> None:
        super().__init__(message)
        self.step = step


class Stopped(KeyboardInterrupt):
    """A signal ended the work in good order."""

    def __init__(self, signal_number: int, advice: str) -> None:
        super().__init__(f"Stopped by {signal.Signals(signal_number).name}. {advice}")
        self.signal_number = signal_number


class Interrupted(Stopped):
    """Training was told to stop, and has saved its last step."""

    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(signal_number, f"Step {step} is saved; the same command resumes from it.")
        self.step = step


def exit_status(failure: BaseException) -> int:
    if isinstance(failure, KeyboardInterrupt):
        return 128 + getattr(failure, "signal_number", signal.SIGINT)
    return 2 if isinstance(failure, UserError) else 1


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or lists them all."""
    known = list(known)
    nearest = difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.75)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."


def one_line(error: BaseException, most: int = 400) -> str:
    """A library's message, to quote within one of ours."""
    return " ".join(str(error).split())[:most]


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    if not importlib.util.find_spec(top := module.partition(".")[0]):
        raise UserError(f"{needed_by} needs {top}. In the checkout, run: pip install -c constraints.txt '.[{extra}]'")
    return importlib.import_module(module)
