"""How a trainer shows that it is alive, and how it ended, to someone who can only read its workdir."""

import contextlib
import fcntl
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

from transformer import storage
from transformer.errors import UserError, one_line
from transformer.runs.workdir import Workdir

_BEAT_SECONDS = 30
_SILENCE_SECONDS = 4 * _BEAT_SECONDS


@contextlib.contextmanager
def occupied(workdir: Workdir, task: str = "training") -> Iterator[None]:
    """Holds the lock, and rewrites the status file until the block ends."""

    def record(state: str, detail: str = "") -> None:
        with contextlib.suppress(Exception):  # A full disk or a lost connection is for training itself to report.
            status = {"state": state, "detail": detail, "time": time.time(), "host": socket.gethostname()}
            storage.write_json(workdir.status_file, status | {"task": task})

    def beat() -> None:
        while not has_ended.wait(_BEAT_SECONDS):
            record("running")

    with workdir.locked():
        has_ended, ending = threading.Event(), ("finished", "")
        record("running")
        (thread := threading.Thread(target=beat, daemon=True)).start()
        try:
            yield
        except BaseException as failure:
            state = "failed" if isinstance(failure, Exception) else "stopped"
            ending = state, one_line(failure) or type(failure).__name__
            raise
        finally:
            has_ended.set()
            thread.join()
            record(*ending)


def last_status(workdir: Workdir) -> dict[str, Any]:
    """With the state "killed" for a trainer that fell silent. Empty if there is no trainer and no word from one."""
    is_locked = _is_locked(workdir)
    try:
        status = storage.read_json(workdir.status_file)
    except (FileNotFoundError, UserError):
        status = {}
    if is_locked:
        return status | {"state": "running", "detail": ""}
    if status.get("state") != "running":
        return status
    # A lock may not reach from one host to another, and a bucket has none.
    lock_is_proof = status["host"] == socket.gethostname() and not storage.is_remote(workdir.path)
    is_silent = lock_is_proof or time.time() - status["time"] > _SILENCE_SECONDS
    return status | {"state": "killed"} if is_silent else status


def _is_locked(workdir: Workdir) -> bool:
    if storage.is_remote(workdir.path):
        return False
    try:
        with open(workdir.lock_file, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
