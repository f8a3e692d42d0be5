"""What `status` shows. It reads a few small files of each run, and imports no JAX."""

import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from transformer import storage
from transformer.config.metrics import is_better_low, key_of
from transformer.config.schema import Config
from transformer.errors import UserError
from transformer.runs.heartbeat import last_status
from transformer.runs.lineage import why_stale
from transformer.runs.metrics import read_metrics
from transformer.runs.sweep_folder import SweepFolder
from transformer.runs.workdir import Workdir
from transformer.storage import Location

_READERS = 32  # A bucket is slow to answer, but answers many at once.
_RECENT_LINES = 5


def statuses(paths: Sequence[Location]) -> list[dict[str, Any]]:
    """Each path is a workdir, or a folder of them such as a sweep's."""
    if not paths:
        raise UserError("Name at least one workdir, or a sweep's folder.")
    with ThreadPoolExecutor(_READERS) as readers:
        runs = {str(run): run for path in paths for run in _runs_in(path, readers)}
        return list(readers.map(_status, runs.values()))


def _runs_in(path: Location, readers: ThreadPoolExecutor) -> list[Workdir]:
    if _has_begun(run := Workdir(path)):
        return [run]
    trials = list(SweepFolder(path).read_index()["trials"])
    others = [Workdir(folder) for folder in storage.listing(run.path) if folder.name not in trials]
    runs = [Workdir(run.path / name) for name in trials]
    runs += [other for other, has_begun in zip(others, readers.map(_has_begun, others), strict=True) if has_begun]
    if not runs:
        raise UserError(f"{run} is not a workdir, and holds none. Name a folder that `train` or `sweep` has written.")
    return runs


def _has_begun(run: Workdir) -> bool:
    return run.config_file.exists() or run.status_file.exists()


def _status(run: Workdir) -> dict[str, Any]:
    row: dict[str, Any] = {"name": run.path.name, "workdir": str(run), "state": "waiting", "detail": ""}
    row |= dict.fromkeys(("step", "steps", "best_by", "best_score", "best_step", "best_bleu", "seconds_left"))
    try:
        config = run.read_config() if run.config_file.exists() else None
        row |= _state(run, config)
        if config:
            row |= _progress(config, read_metrics(run), row["state"] in ("finished", "diverged"))
    except (UserError, OSError) as error:  # One damaged run must not hide the others.
        row |= {"state": "failed", "detail": str(error)}
    return row


def _state(run: Workdir, config: Config | None) -> dict[str, str]:
    status = last_status(run)
    state, detail = status.get("state"), status.get("detail", "")
    if state == "running":
        return {"state": "running"}
    if reason := why_stale(run):
        return {"state": "stale", "detail": f"{reason}."}
    if run.has_diverged:
        return {"state": "diverged"}
    if run.results_file.exists() or (config and config.has_only_weights):
        return {"state": "finished"}
    if state == "finished":
        return {"state": "stopped", "detail": "Paused by sweep.halving."}
    if state == "killed":
        return {"state": "stopped", "detail": "Killed. The same command resumes it."}
    if state == "failed":
        return {"state": "failed", "detail": detail}
    return {"state": "stopped", "detail": detail} if state or config else {}


def _progress(config: Config, logged: list[dict[str, float]], is_finished: bool) -> dict[str, Any]:
    step, best_by = logged[-1]["step"] if logged else 0, config.train.best_by
    progress: dict[str, Any] = {
        "step": step,
        "steps": 0 if config.has_only_weights else config.train.steps,
        "best_by": best_by,
    }
    key = f"valid_{key_of(best_by)}"
    if scores := {line["step"]: line[key] for line in logged if key in line}:
        best_step = (min if is_better_low(best_by) else max)(scores, key=scores.__getitem__)
        progress |= {"best_score": scores[best_step], "best_step": best_step}
    progress["best_bleu"] = max((line["valid_bleu"] for line in logged if "valid_bleu" in line), default=None)
    seconds = [one["tokens"] / one["tokens_per_second"] for one in logged[-_RECENT_LINES:] if one["tokens_per_second"]]
    if is_finished or seconds:
        progress["seconds_left"] = 0 if is_finished else statistics.median(seconds) * (config.train.steps - step)
    return progress
