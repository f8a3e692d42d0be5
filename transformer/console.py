"""Messages and progress bars, all on standard error."""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterable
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


def progress_bar(description: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A bar that leaves no trace, and stays out of log files."""
    return tqdm(items, description, disable=not is_interactive(), leave=False, dynamic_ncols=True, **options)
