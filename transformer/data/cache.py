"""Folders that are built once, named by a hash of all that they depend on, and trusted only when whole."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
from etils import epath

from transformer import storage
from transformer.errors import UserError

# Raise it whenever a change to reading or tokenising could change an entry.
_VERSION = 9
_SIZES = "sizes.json"  # Written last.
_LOCAL_COPIES = "~/.cache/transformer/copies"


def cached(cache: str, kind: str, depends_on: object, build: Callable[[Path], None]) -> Path:
    """A local folder that `build` has filled, now or earlier. From an object store, it is copied to this disk."""
    place = entry(cache, kind, depends_on)
    remote = place if storage.is_remote(cache) else None
    folder = Path(place if remote is None else storage.locate(_LOCAL_COPIES) / place.name)
    with explaining_failure(cache):
        if not _is_whole(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(f"{folder}.lock"):
                if not _is_whole(folder):  # Another process may have built it while we waited.
                    is_stored = remote is not None and _is_whole(remote)
                    _fill(folder, (lambda into: _copy(remote, into)) if remote and is_stored else build)
        if remote is not None and not _is_whole(remote):
            _copy(folder, remote)
    return folder


def entry(cache: str, kind: str, depends_on: object) -> epath.Path:
    return (
        storage.locate(cache) / f"{kind}-{hashlib.sha256(json.dumps([_VERSION, depends_on]).encode()).hexdigest()[:24]}"
    )


@contextlib.contextmanager
def explaining_failure(cache: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write to data.cache ({cache}): {error}. Free some space, or name another folder."
        ) from None


def _fill(folder: Path, build: Callable[[Path], None]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        build(folder)
        sizes = {file.name: file.stat().st_size for file in folder.iterdir() if file.name != _SIZES}
        storage.write_json(epath.Path(folder / _SIZES), sizes)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _is_whole(folder: Path | epath.Path) -> bool:
    try:
        sizes = json.loads((folder / _SIZES).read_text())
        return all(epath.Path(folder / name).stat().length == size for name, size in sizes.items())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False


def _copy(source: Path | epath.Path, destination: Path | epath.Path) -> None:
    for name in [*json.loads((source / _SIZES).read_text()), _SIZES]:
        with (source / name).open("rb") as reader, (destination / name).open("wb") as writer:
            shutil.copyfileobj(reader, writer, 1 << 24)
