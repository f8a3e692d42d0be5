"""Zip and tar archives, read in place. Nothing is unpacked onto the disk."""

import contextlib
import functools
import posixpath
import tarfile
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from etils import epath

from transformer.corpora.text import File, HeldFile, explaining_damage, plain_name
from transformer.storage import listing

_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz2", ".txz")


def is_archive(file: File) -> bool:
    return plain_name(file).suffix in _SUFFIXES


def members(archive: File) -> list[File]:
    with explaining_damage(archive), _opened(archive) as opened:
        if isinstance(opened, zipfile.ZipFile):
            entries = {entry.filename: entry for entry in opened.infolist() if not entry.is_dir()}
        else:
            entries = {entry.name: entry for entry in opened if entry.isfile()}
    return [
        HeldFile(
            posixpath.basename(name),
            f"{archive}/{posixpath.normpath(name).lstrip('/')}",
            functools.partial(_member, archive, entry),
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
        if isinstance(entry, zipfile.ZipInfo):
            yield opened.open(entry)
        else:
            member = opened.extractfile(entry)
            member.raw.name = entry.name  # Or it would be decompressed as the archive's name says.
            yield member
