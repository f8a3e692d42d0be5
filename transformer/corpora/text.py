"""From a file, compressed or not, to lines of text."""

import contextlib
import dataclasses
import io
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import IO, Any, TypeAlias

import chardet
from etils import epath
from xopen import xopen

from transformer.console import warn_once
from transformer.errors import UserError, one_line

MAX_LINE = 1_000_000  # Characters.
_COMPRESSIONS = (".gz", ".bz2", ".xz")
_DETECTION_BYTES = 200_000
# Plain ASCII can look like these, and no corpus is saved in them.
_NEVER = ("utf-7", "hz", "iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "iso2022_kr")


@dataclasses.dataclass(frozen=True)
class HeldFile:
    """What is read like a file but has no path of its own: an archive's member, or what came from a pipe."""

    name: str
    place: str
    opener: Callable[[], contextlib.AbstractContextManager[IO[bytes]]]

    def open(self, mode: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        return self.opener()

    def __str__(self) -> str:
        return self.place


File: TypeAlias = epath.Path | HeldFile


def plain_name(file: File) -> PurePath:
    """The file's name in lower case, without its compression."""
    name = PurePath(file.name.lower())
    return name.with_suffix("") if name.suffix in _COMPRESSIONS else name


@contextlib.contextmanager
def open_bytes(file: File) -> Iterator[Any]:
    with explaining_damage(file), file.open("rb") as stored, xopen(stored, "rb", threads=0) as content:
        yield content


@contextlib.contextmanager
def explaining_damage(file: File) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UserError(f"Cannot read {file}: {error.strerror or 'no such file'}.") from None
    except Exception as error:  # Each decompressor has its own kind.
        raise UserError(
            f"Cannot read {file}: {one_line(error, 200)}. If it is damaged or cut short, fetch it again."
        ) from None


def decode(stream: IO[bytes], name: object) -> IO[str]:
    """Strictly decoded text. Lines end at LF alone, unless the file has only CRs, as old Mac files do."""
    buffered = io.BufferedReader(stream, _DETECTION_BYTES)  # type: ignore[type-var]
    head = buffered.peek()
    encoding = chardet.detect(
        head, encoding_era=chardet.EncodingEra.MODERN_WEB, exclude_encodings=_NEVER, no_match_encoding="utf-8"
    )["encoding"]
    # Only the head was seen, so "ascii" means UTF-8.
    encoding = "utf-8" if encoding in (None, "ascii") else encoding
    if not encoding.lower().startswith("utf"):
        valid_start = head.decode(errors="replace").partition("\ufffd")[0]
        line = 1 + (valid_start.count("\n") or valid_start.count("\r"))
        warn_once(
            f"{name}, line {line}: not valid UTF-8, so the whole file is read as {encoding}. "
            "If letters look wrong, mend that line or save the file as UTF-8."
        )
    return io.TextIOWrapper(buffered, encoding, newline="\r" if b"\r" in head and b"\n" not in head else "\n")


def read_lines(file: File) -> Iterator[str]:
    with open_bytes(file) as stream:
        yield from split_lines(decode(stream, file), file)


def first_text(file: File) -> str:
    """Enough of the start to tell one kind of markup from another."""
    with open_bytes(file) as stream, contextlib.suppress(UnicodeDecodeError):
        return decode(stream, file).read(1000).lstrip("\ufeff \t\r\n")
    return ""


def split_lines(text: IO[str], name: object) -> Iterator[str]:
    """Each line without its ending."""
    number = 0
    try:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 3), ""), 1):
            line = line.rstrip("\r\n") if len(line) <= MAX_LINE + 2 else line
            if len(line) > MAX_LINE:
                raise UserError(f"{name}, line {number}: longer than {MAX_LINE:,} characters. Put one sentence a line.")
            if "\0" in line:
                raise UserError(f"{name}, line {number}: holds a NUL byte, so it is damaged or is not text.")
            yield line.removeprefix("\ufeff") if number == 1 else line
    except UnicodeDecodeError as error:
        raise _undecodable(error, name, number) from None


def read_chunks(file: File) -> Iterator[str]:
    """The text in pieces, for markup, where a whole document may be one line."""
    lines = 0
    with open_bytes(file) as stream:
        text = decode(stream, file)
        try:
            while chunk := text.readline(1 << 16):
                lines += chunk.endswith("\n")
                yield chunk
        except UnicodeDecodeError as error:
            raise _undecodable(error, file, lines) from None


def _undecodable(error: UnicodeDecodeError, name: object, lines_read: int) -> UserError:
    line = lines_read + 1 + error.object[: error.start].decode(error.encoding, "ignore").count("\n")
    return UserError(f"{name}, line {line}: not valid {error.encoding} ({error.reason}). Save the file as UTF-8.")
