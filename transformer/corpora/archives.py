"""Zip and tar archives, read in place."""

import contextlib
import functools
import posixpath
import shutil
import tarfile
import tempfile
import weakref
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from etils import epath

from transformer.corpora.text import File, HeldFile, explaining_damage, plain_name
from transformer.storage import listing

_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz2", ".txz")
_FEW = 100  # Members. Opening an archive anew for each of more would take quadratic time.


def is_archive(file: File) -> bool:
    return plain_name(file).suffix in _SUFFIXES


def members(archive: File) -> list[File]:
    with explaining_damage(archive), _opened(archive) as opened:
        if isinstance(opened, zipfile.ZipFile):
            entries = {entry.filename: entry for entry in opened.infolist() if not entry.is_dir()}
        else:
            entries = {entry.name: entry for entry in opened if entry.isfile()}
    opener = _KeptOpen(archive).member if len(entries) > _FEW else functools.partial(_member, archive)
    return [
        HeldFile(
            posixpath.basename(name),
            f"{archive}/{posixpath.normpath(name).lstrip('/')}",
            functools.partial(opener, entry),
            (entry.file_size, entry.CRC) if isinstance(entry, zipfile.ZipInfo) else (entry.size, int(entry.mtime)),
        )
        for name, entry in sorted(entries.items())
    ]


def files_in(folder: epath.Path) -> list[File]:
    """Of a folder, which may lie in an archive. There, the folders above it may be left out of its name."""
    archive = next((one for one in (folder, *folder.parents) if is_archive(one) and not one.is_dir()), None)
    if archive is None or not archive.exists():
        return listing(folder)
    inside = str(folder).removeprefix(str(archive))
    return [file for file in members(archive) if folder_of(file).endswith(inside)]


def folder_of(file: File) -> str:
    return posixpath.dirname(str(file))


@contextlib.contextmanager
def _opened(archive: File) -> Iterator[Any]:
    stored: Any
    with archive.open("rb") as stored:
        is_zip = plain_name(archive).suffix == ".zip"
        with zipfile.ZipFile(stored) if is_zip else tarfile.open(fileobj=stored) as opened:
            yield opened


@contextlib.contextmanager
def _member(archive: File, entry: zipfile.ZipInfo | tarfile.TarInfo) -> Iterator[IO[bytes]]:
    """Each has a stream of its own: two that shared a compressed one would rewind it at every turn."""
    with _opened(archive) as opened:
        yield _stream(opened, entry)


def _stream(opened: Any, entry: zipfile.ZipInfo | tarfile.TarInfo) -> IO[bytes]:
    if isinstance(entry, zipfile.ZipInfo):
        return opened.open(entry)
    member = opened.extractfile(entry)
    member.raw.name = entry.name  # Or it would be decompressed as the archive's name says.
    return member


class _KeptOpen:
    """An archive of many files. A compressed tar cannot seek, so it is decompressed once, into a temporary file."""

    def __init__(self, archive: File) -> None:
        self._archive = archive

    def member(self, entry: zipfile.ZipInfo | tarfile.TarInfo) -> IO[bytes]:
        return _stream(self._opened, entry)

    @functools.cached_property
    def _opened(self) -> Any:
        weakref.finalize(self, (stack := contextlib.ExitStack()).close)
        opened = stack.enter_context(_opened(self._archive))
        if self._archive.name.lower().endswith((".zip", ".tar")):
            return opened
        opened.fileobj.seek(0)
        shutil.copyfileobj(opened.fileobj, copy := stack.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
        opened.fileobj = copy
        return opened
