"""A run keeps the source of its plugins in code/STEP/, where STEP is the step from which that version was in use."""

import atexit
import hashlib
import math
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from etils import epath

from transformer import imports, plugins, storage
from transformer.config.schema import Config
from transformer.console import log
from transformer.errors import UserError
from transformer.runs.workdir import Workdir

Code = dict[str, bytes]  # By file name, such as examples/focal_loss.py.
_COPY = "transformer-code-"


def source_of(references: Iterable[str]) -> Code:
    return {name: text for reference in references for name, text in plugins.source_code(reference).items()}


def kept_code(workdir: Workdir, step: float = math.inf) -> Code:
    """The version that trained the checkpoint of this step. By default, the newest."""
    folder = _version_at(workdir, step)
    return dict(_files_in(folder)) if folder else {}


def keep(code: Code, workdir: Workdir, step: int) -> dict[str, str]:
    """Returns each file's hash. A version from a later step has trained nothing that was saved, so it goes."""
    is_changed = code != kept_code(workdir)
    for folder in storage.listing(workdir.code):
        if folder.name.isdecimal() and int(folder.name) > step - is_changed:
            folder.rmtree()
    if code != kept_code(workdir):
        for name, text in code.items():
            storage.write_whole(workdir.code / str(step) / name, text)
    return {name: hashlib.sha256(text).hexdigest() for name, text in code.items()}


def changed_files(references: Iterable[str], workdir: Workdir, step: float = math.inf) -> list[str]:
    kept = kept_code(workdir, step)
    return [
        name for name, text in source_of(references).items() if _plugin_part(kept.get(name, text)) != _plugin_part(text)
    ]


def require_same_code(config: Config, workdir: Workdir) -> None:
    if not config.train.accept_changed_code and (changed := changed_files(config.training_plugins, workdir)):
        raise UserError(
            f"{', '.join(changed)} is not the code that {workdir} was trained with. Restore it from {workdir.code}, "
            "name a new workdir, or go on with the new code by --config.train.accept_changed_code=true."
        )


def require_trust(workdir: Workdir, references: Collection[str], trust_code: bool, step: float = math.inf) -> None:
    """For plugins that the run names and the user has not. One that is found nowhere else comes from the run's copy."""
    if references and not trust_code:
        raise UserError(
            f"Opening {workdir} would import and run {', '.join(references)}. "
            "If you trust it, pass --trust_code (in Python, trust_code=True)."
        )
    for reference in references:
        try:
            changed = changed_files([reference], workdir, step)
        except UserError:
            copy = Path(tempfile.mkdtemp(prefix=_COPY))
            atexit.register(shutil.rmtree, copy, ignore_errors=True)
            for name, text in kept_code(workdir, step).items():
                storage.write_whole(epath.Path(copy, name), text)
            imports.allow(plugins.source_files(reference, [copy]))
            continue
        if changed and any(_COPY in str(file) for file in plugins.source_files(reference).values()):
            raise UserError(
                f"This process has imported another run's {changed[0]}, which differs from the one that trained "
                f"{workdir}. Python has one module of a name, so open each run in a process of its own."
            )
        if changed:
            log.warning(
                f"{', '.join(changed)} has changed since these weights were trained. "
                f"The code that trained them is in {_version_at(workdir, step)}."
            )


def _version_at(workdir: Workdir, step: float) -> epath.Path | None:
    starts = sorted(int(folder.name) for folder in storage.listing(workdir.code) if folder.name.isdecimal())
    return workdir.code / str(max([starts[0], *(start for start in starts if start < step)])) if starts else None


def _plugin_part(text: bytes) -> bytes:
    """A plugin's file may also be the config, whose changes are judged key by key."""
    return re.sub(rb"(?m)^def get_config\(.*\n(?:(?:[ \t)].*)?\r?\n)*", b"", text + b"\n")


def _files_in(folder: epath.Path, prefix: str = "") -> Iterator[tuple[str, bytes]]:
    for entry in storage.listing(folder):
        if entry.suffix in (".py", ".txt"):
            yield prefix + entry.name, entry.read_bytes()
        else:
            yield from _files_in(entry, f"{prefix}{entry.name}/")
