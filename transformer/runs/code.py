"""A run keeps the source of its plugins in code/STEP/, where STEP is the step from which that version was in use."""

import atexit
import hashlib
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


def source_of(references: Iterable[str]) -> Code:
    return {name: text for reference in references for name, text in plugins.source_code(reference).items()}


def kept_code(workdir: Workdir) -> Code:
    """The newest version."""
    steps = [int(folder.name) for folder in storage.listing(workdir.code) if folder.name.isdecimal()]
    return dict(_files_in(workdir.code / str(max(steps)))) if steps else {}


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


def changed_files(references: Iterable[str], workdir: Workdir) -> list[str]:
    kept = kept_code(workdir)
    return [
        name for name, text in source_of(references).items() if _plugin_part(kept.get(name, text)) != _plugin_part(text)
    ]


def require_same_code(config: Config, workdir: Workdir) -> None:
    if not config.train.accept_changed_code and (changed := changed_files(config.training_plugins, workdir)):
        raise UserError(
            f"{', '.join(changed)} is not the code that {workdir} was trained with. Restore it from {workdir.code}, "
            "name a new workdir, or go on with the new code by --config.train.accept_changed_code=true."
        )


def require_trust(workdir: Workdir, references: Collection[str], trust_code: bool) -> None:
    """For plugins that the run names and the user has not. One that is found nowhere else comes from the run's copy."""
    if references and not trust_code:
        raise UserError(
            f"Opening {workdir} would import and run {', '.join(references)}. "
            "If you trust it, pass --trust_code (in Python, trust_code=True)."
        )
    for reference in references:
        try:
            if changed := changed_files([reference], workdir):
                log.warning(f"{', '.join(changed)} has changed since {workdir} was trained. It kept the old in code/.")
        except UserError:
            copy = Path(tempfile.mkdtemp(prefix="transformer-code-"))
            atexit.register(shutil.rmtree, copy, ignore_errors=True)
            for name, text in kept_code(workdir).items():
                storage.write_whole(epath.Path(copy, name), text)
            imports.allow(plugins.source_files(reference, [copy]))


def _plugin_part(text: bytes) -> bytes:
    """A plugin's file may also be the config, whose changes are judged key by key."""
    return re.sub(rb"(?m)^def get_config\(.*\n(?:(?:[ \t)].*)?\r?\n)*", b"", text + b"\n")


def _files_in(folder: epath.Path, prefix: str = "") -> Iterator[tuple[str, bytes]]:
    for entry in storage.listing(folder):
        if entry.suffix in (".py", ".txt"):
            yield prefix + entry.name, entry.read_bytes()
        else:
            yield from _files_in(entry, f"{prefix}{entry.name}/")
