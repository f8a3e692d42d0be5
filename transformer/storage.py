"""Whole-file writes that behave alike on a local disk and on an object store."""

import contextlib
import fcntl
import json
import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from etils import epath
from etils.epath import gpath

from transformer.errors import UserError, one_line

Location = str | os.PathLike[str]

_STAGING = ".partial-"
_DAY_IN_SECONDS = 24 * 3600
_OPEN_STREAMS = ("/dev/stdout", "/dev/stderr", "/dev/fd/")
_LOG_IN = "gcloud auth application-default login"
_DENIAL = re.compile(r"does not have storage\.|Anonymous caller|Invalid Credentials|invalid_grant|Forbidden: b/")


def is_remote(path: Location) -> bool:
    return "://" in os.fspath(path)


def locate(path: Location) -> epath.Path:
    """An absolute local path, or an address such as gs://bucket/run."""
    if not is_remote(path):
        return epath.Path(os.path.abspath(os.path.expanduser(path)))
    import fsspec.config

    # Both settings can be made only for the whole process, and a bucket needs them.
    # With TensorFlow installed, epath would import it to reach gs://, which takes seconds and ignores fsspec.
    os.environ.setdefault("EPATH_USE_TF", "false")
    gpath._is_tf_installed.cache_clear()  # It decides once, when any path is first used, even a local one.
    # Cached listings would hide what other processes write.
    for protocol in ("gs", "gcs"):
        fsspec.config.conf.setdefault(protocol, {}).setdefault("cache_timeout", 0)
    return epath.Path(path)


def followed(path: Location) -> epath.Path:
    """Where a name leads, through any links."""
    return locate(path if is_remote(path) else os.path.realpath(os.path.expanduser(path)))


def is_in_the_way(path: epath.Path) -> bool:
    """Of a folder with this name. In a bucket nothing is, and a folder's marker can look like a file."""
    return not is_remote(path) and path.exists() and not path.is_dir()


def listing(folder: Any) -> list[Any]:
    """Of a disk, a bucket or a zip, and empty if there is none. A bucket's marker for the folder is left out."""
    if not folder.is_dir():
        return []
    return sorted((entry for entry in folder.iterdir() if str(entry) != str(folder)), key=str)


@contextlib.contextmanager
def plainly_named(folder: epath.Path) -> Iterator[epath.Path]:
    """A link to the folder, if Orbax would misread its name: brackets as a pattern, or a backslash as a slash."""
    if is_remote(folder) or re.fullmatch(r"[\w /.,=+-]*", str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        os.symlink(folder, f"{scratch}/link")
        yield epath.Path(scratch, "link")


@contextlib.contextmanager
def appending(path: Location) -> Iterator[IO[bytes]]:
    """What the block writes is added to a local file whole or, as when the disk is full, not at all."""
    size = os.path.getsize(path) if os.path.exists(path) else 0
    try:
        with open(path, "ab") as file:
            yield file
    except OSError:
        os.truncate(path, size)
        raise


@contextlib.contextmanager
def staging(folder: Location) -> Iterator[Path]:
    """Yields a hidden path in a local folder, for a file or a folder. What the block does not move away is removed.

    It is locked meanwhile, so that the next writer in this folder can tell what a kill has left, and remove that.
    """
    of_this_host = f"{_STAGING}{socket.gethostname()}-"
    for other in Path(folder).glob(f"{_STAGING}*"):
        with contextlib.suppress(OSError):
            age = time.time() - (other / "content").stat().st_mtime  # Its writer has the lock before it makes this.
            # A lock may not reach from one host to another.
            if other.name.startswith(of_this_host) or age > _DAY_IN_SECONDS:
                with open(other / "lock", "ab") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(other)
    with (
        tempfile.TemporaryDirectory(prefix=of_this_host, dir=folder, ignore_cleanup_errors=True) as own,
        open(Path(own, "lock"), "wb") as held,
    ):
        with contextlib.suppress(OSError):  # On a disk without locks, nothing is ever taken for abandoned.
            fcntl.flock(held, fcntl.LOCK_EX)
        yield Path(own, "content")


@contextlib.contextmanager
def replacing(path: Location) -> Iterator[Path]:
    """Yields a local path for a file or a folder, which becomes `path` only if the block ends well."""
    with staging(Path(path).parent) as partial:
        yield partial
        with contextlib.suppress(OSError):  # It is new, or the disk has no modes, or the group is not ours to give.
            shutil.copymode(path, partial)
            os.chown(partial, -1, os.stat(path).st_gid)
        partial.replace(path)


@contextlib.contextmanager
def new_folder(output: Location) -> Iterator[Path]:
    """Yields a local folder to fill, which becomes --output only if the block ends well."""
    folder = Path(followed(output))
    if is_remote(output) or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
        raise UserError(f"--output ({output}) must be a new or empty folder on a local disk.")
    with _explaining_failure(output):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder) as partial:
            partial.mkdir()
            yield partial
            for file in filter(Path.is_file, partial.rglob("*")):
                with contextlib.suppress(OSError):  # safetensors ignores the umask, which the new folder shows.
                    file.chmod(partial.stat().st_mode & 0o666)


@contextlib.contextmanager
def output_file(output: Location) -> Iterator[IO[bytes]]:
    """A local file that the user has named. It changes only if the block ends well, and a link to it stays a link."""
    named = Path(locate(output))
    with _explaining_failure(output), contextlib.ExitStack() as stack:
        # A device or a pipe must be written to, not replaced.
        is_special = str(named).startswith(_OPEN_STREAMS) or (named.exists() and not named.is_file())
        file = named if is_special else stack.enter_context(replacing(followed(output)))
        yield stack.enter_context(file.open("ab"))


@contextlib.contextmanager
def _explaining_failure(output: Location) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, BrokenPipeError) or not (isinstance(error, OSError) or is_full_disk(error)):
            raise
        raise UserError(f"Cannot write {output}: {getattr(error, 'strerror', None) or one_line(error)}.") from None


def is_full_disk(error: BaseException) -> bool:
    """It arrives as an OSError from Python, and as other errors from TensorStore and safetensors."""
    return any(words in str(error) for words in ("No space left", "ENOSPC", "quota exceeded"))


def write_whole(path: epath.Path, content: str | bytes) -> None:
    """Readers see the old content or the new, never a part."""
    data = content.encode() if isinstance(content, str) else content
    if is_remote(path):
        path.write_bytes(data)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_bytes(data)


def write_output(path: Location, content: str | bytes) -> None:
    """To a file that the user has named."""
    with _explaining_failure(path):
        if is_remote(path):
            write_whole(locate(path), content)
            return
        locate(path).parent.mkdir(parents=True, exist_ok=True)
        with output_file(path) as file:
            file.write(content.encode() if isinstance(content, str) else content)


def copy(source: epath.Path, destination: epath.Path) -> None:
    """Of a file or a folder that is never changed in place. Within one disk it makes hard links, which take no room."""
    if source.is_dir():
        for entry in listing(source):
            copy(entry, destination / entry.name)
        return
    if not is_remote(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            os.link(followed(source), destination)
            return
    with source.open("rb") as reader, destination.open("wb") as writer:
        shutil.copyfileobj(reader, writer, 1 << 24)


def remove(path: epath.Path) -> None:
    """A file or a folder, if it is there."""
    path.rmtree() if path.is_dir() else path.unlink(missing_ok=True)


def read_json(path: epath.Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None


def write_json(path: epath.Path, value: Any) -> None:
    write_whole(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


@contextlib.contextmanager
def explaining_denial() -> Iterator[None]:
    """Turns Cloud Storage's refusal of an unknown caller, in gcsfs's words or TensorStore's, into advice."""
    try:
        yield
    except Exception as error:
        if not _DENIAL.search(str(error)) or _LOG_IN in str(error):
            raise
        raise UserError(
            f"Cloud Storage refused access: {one_line(error)}\n"
            f"`gcloud auth login` serves only gcloud itself. For programs, run: {_LOG_IN}\n"
            "If you have, or on a VM, check that the account may read and write the bucket."
        ) from None
