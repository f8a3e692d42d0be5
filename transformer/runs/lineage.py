"""Which weights of other trials a trial began from, and whether those trials have moved on. It imports no JAX."""

import contextlib
from collections.abc import Iterable
from typing import Any

from transformer import storage
from transformer.config import fields
from transformer.runs.workdir import Workdir


def record_parents(child: Workdir, parents: Iterable[str]) -> None:
    """Each is FOLDER or FOLDER@CHECKPOINT beside the child, so that the sweep's folder can move."""
    storage.write_json(child.parents_file, {name: _weights_of(child, name) for name in parents})


def why_stale(child: Workdir) -> str:
    """Empty if the child would still begin from the same weights. What has been pruned or removed proves nothing."""
    for name, then in recorded_parents(child).items() if child.config_file.exists() else ():
        folder, now = fields.run_and_checkpoint(name)[0], _weights_of(child, name)
        changed = {key for key in then.keys() & now.keys() if then[key] != now[key]}
        if "step" in changed:
            return f"{folder} has gone from step {then['step']:,} to {now['step']:,} since this trial began from it"
        if changed:
            return f"{folder} has other weights than this trial began from"
        if why_stale(Workdir(child.path.parent / folder)):
            return f"{folder}, which this trial began from, is stale"
    return ""


def recorded_parents(run: Workdir) -> dict[str, Any]:
    return storage.read_json(run.parents_file) if run.parents_file.exists() else {}


def _weights_of(child: Workdir, name: str) -> dict[str, Any]:
    """As much as is known of them."""
    folder, checkpoint = fields.run_and_checkpoint(name)
    parent = Workdir(child.path.parent / folder)
    if not parent.config_file.exists():
        return {}
    decode = parent.read_config().decode
    which = checkpoint or decode.checkpoint
    known: dict[str, Any] = {"checkpoint": which, "parents": recorded_parents(parent)}
    if which == "average":
        known["average_last"] = decode.average_last
    if (step := int(which) if which.isdecimal() else _last_step(parent)) is not None:
        known["step"] = step
        with contextlib.suppress(FileNotFoundError, ValueError):
            record = storage.read_json(parent.checkpoints / str(step) / "record" / "metadata")
            known["checksum"] = record["checksums"]["parameters"]
    return known


def _last_step(run: Workdir) -> int | None:
    if run.results_file.exists():
        return storage.read_json(run.results_file)["step"]
    return max((int(one.name) for one in storage.listing(run.checkpoints) if one.name.isdecimal()), default=None)
