"""A pipe can be read only once, and a corpus is read several times. So what it gives is kept in a temporary file."""

import atexit
import dataclasses
import functools
import os
import re
import shutil
import tempfile
from pathlib import Path

from etils import epath

from transformer.corpora.text import File, HeldFile, open_bytes

# A pipe has no extension, so its format is told by how it starts. Anything else is lines or a table.
_STARTS = {
    ".json": rb'\W{0,9}?\{\s*"',
    ".parquet": rb"PAR1",
    ".tmx": rb"(?s)\W*<.*?\btmx\b",
    ".xml": rb"(?s)\W*<.*?\bdataset\b",
}


def rereadable(path: epath.Path) -> File:
    is_pipe = re.fullmatch(r"/dev/stdin|/dev/fd/\d+", str(path)) or Path(path).is_fifo()
    if not is_pipe or not path.exists():
        return path
    status = os.stat(path)
    return _kept(str(path), (status.st_dev, status.st_ino))


@functools.cache
def _kept(path: str, identity: tuple[int, int]) -> HeldFile:
    descriptor, copy = tempfile.mkstemp(prefix="transformer-pipe-")
    atexit.register(os.unlink, copy)
    with open(path, "rb") as pipe, open(descriptor, "wb") as kept:
        shutil.copyfileobj(pipe, kept)
    file = HeldFile(Path(path).name, path, functools.partial(open, copy, "rb"))  # type: ignore[arg-type]
    if Path(path).suffix:
        return file
    with open_bytes(file) as content:
        start = content.read(1000)
    suffix = next((suffix for suffix, pattern in _STARTS.items() if re.match(pattern, start)), "")
    return dataclasses.replace(file, name=file.name + suffix)
