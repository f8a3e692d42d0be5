"""Whole-file writes that behave alike on a local disk and on an object store."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath

from transformer.errors import UserError

Location = str | os.PathLike[str]

# With TensorFlow installed, epath would import it to reach gs://, which takes seconds and ignores fsspec's settings.
os.environ.setdefault("EPATH_USE_TF", "false")


def is_remote(path: Location) -> bool:
    return "://" in os.fspath(path)


def locate(path: Location) -> epath.Path:
    """An absolute local path, or an address such as gs://bucket/run."""
    if not is_remote(path):
        return epath.Path(os.path.abspath(os.path.expanduser(path)))
    import fsspec.config

    # Cached listings would hide what other processes write.
    for protocol in ("gs", "gcs"):
        fsspec.config.conf.setdefault(protocol, {}).setdefault("cache_timeout", 0)
    return epath.Path(path)


@contextlib.contextmanager
def replacing(path: Location) -> Iterator[Path]:
    """Yields a local path to write, which becomes `path` only if the block ends well."""
    partial = Path(path).with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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
