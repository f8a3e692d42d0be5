"""The one guard, for every command, against an output that would replace an input or a part of a run."""

import contextlib
import os
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from etils import epath

from transformer import storage
from transformer.cli.streams import STANDARD_INPUT
from transformer.errors import UserError
from transformer.runs.sweep_folder import SweepFolder
from transformer.runs.workdir import Workdir

_OUTPUTS = ("output", "page", "notebook")


def require_nothing_lost(arguments: SimpleNamespace) -> None:
    """Any other argument that names a file is taken for an input, so that a new flag needs no mention here."""
    given = list(_texts(arguments))
    outputs = [(flag, text) for flag, text in given if flag in _OUTPUTS and text != "-"]
    inputs = [text for flag, text in given if flag not in _OUTPUTS]
    written: dict[epath.Path, str] = {}
    for flag, text in outputs:
        output, subject = storage.followed(text), f"--{flag} ({text})"
        if any(_is_read(output, one) for one in inputs) or _is_standard_input(output, arguments):
            raise UserError(f"{subject} is also the input, which would be lost. Name another file.")
        if owner := _owner(storage.locate(text)) or _owner(output) or _linking_run(output, inputs):
            raise UserError(f"{subject} belongs to {owner}, which would be damaged. Give it another name.")
        if written.setdefault(output, flag) != flag:
            raise UserError(f"{subject} is also --{written[output]}, so one would replace the other. Name two files.")


def _texts(arguments: SimpleNamespace) -> Iterator[tuple[str, str]]:
    for flag, value in vars(arguments).items():
        for one in value if isinstance(value, list) else [value]:
            if one and isinstance(one, str):
                yield flag, one


def _is_read(output: epath.Path, text: str) -> bool:
    """An input may lie inside the output, if that is an archive."""
    if storage.is_remote(output) or storage.is_remote(text):
        return f"{text}/".startswith(f"{output}/")
    path = storage.locate(text)
    return any(_is_same_file(output, one) for one in (path, *path.parents))


def _is_standard_input(output: epath.Path, arguments: SimpleNamespace) -> bool:
    with contextlib.suppress(OSError):
        return getattr(arguments, "input", "") in STANDARD_INPUT and _is_same_file(output, sys.stdin.fileno())
    return False


def _is_same_file(output: epath.Path, other: Any) -> bool:
    return os.path.isfile(output) and os.path.exists(other) and os.path.samefile(output, other)


def _owner(path: epath.Path) -> str | None:
    """A file of the user's own may lie in a workdir or a sweep's folder, under any name that those do not use."""
    for part in (path, *path.parents):
        run, sweep, name = Workdir(part.parent), SweepFolder(part.parent), part.name.casefold()
        if any(name == entry.name for entry in run.entries) and run.is_in_use():
            return f"the workdir {run}"
        if name == sweep.index_file.name and sweep.index_file.exists():
            return f"the sweep in {sweep.path}"
    return None


def _linking_run(output: epath.Path, inputs: list[str]) -> str | None:
    """A run may keep a part of itself elsewhere, such as its checkpoints, behind a link."""
    for run in (Workdir(text) for text in inputs if os.path.isdir(os.path.expanduser(text))):
        if any(output.is_relative_to(storage.followed(entry)) for entry in run.entries) and run.is_in_use():
            return f"the workdir {run}"
    return None
