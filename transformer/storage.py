"""Whole-file writes that behave alike on a local disk and on an object store."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from etils import epath

from transformer.errors import UserError, one_line

Location = str | os.PathLike[str]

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
    # Cached listings would hide what other processes write.
    for protocol in ("gs", "gcs"):
        fsspec.config.conf.setdefault(protocol, {}).setdefault("cache_timeout", 0)
    return epath.Path(path)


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
def replacing(path: Location) -> Iterator[Path]:
    """Yields a local path for a file or a folder, which becomes `path` only if the block ends well."""
    partial = Path(path).with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(output: Location) -> Iterator[Path]:
    """Yields a local folder to fill, which becomes --output only if the block ends well."""
    folder = Path(locate(output))
    if is_remote(output) or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
        raise UserError(f"--output ({output}) must be a new or empty folder on a local disk.")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder) as partial:
            partial.mkdir()
            yield partial
    except Exception as error:
        if not isinstance(error, OSError) and not is_full_disk(error):
            raise
        raise UserError(f"Cannot write --output ({output}): {getattr(error, 'strerror', error)}.") from None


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
    try:
        write_whole(locate(path), content)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None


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
