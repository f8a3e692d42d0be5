"""Runs a config's trials, each in a subfolder. Run again, it skips those that have finished and resumes the rest."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ml_collections import ConfigDict

from transformer import storage
from transformer.config import fields
from transformer.config.schema import Config
from transformer.config.trials import Trial, choose, expand, sweep_settings
from transformer.console import log
from transformer.errors import Diverged, RunError, UserError
from transformer.experiments import halving
from transformer.runs import resume
from transformer.runs.checkpoints import finished_steps
from transformer.runs.lineage import record_parents, why_stale
from transformer.runs.metrics import flops_so_far
from transformer.runs.run_config import settle
from transformer.runs.sweep_folder import SweepFolder
from transformer.runs.workdir import Workdir
from transformer.sharding import processes
from transformer.sharding.mesh import mesh_shape
from transformer.storage import Location
from transformer.training.inputs import open_splits, prepared


@storage.explaining_denial()
def sweep(
    config: ConfigDict,
    workdir: Location,
    *,
    trials: Sequence[str | int] | None = None,
    trust_code: bool = False,
) -> dict[str, dict[str, Any]]:
    """Trains in this process, and returns each trial's results by its name. `trials` picks some, by number or name.

    If some fail, the others still run, and then `RunError` names them.
    """
    from transformer.training import programs

    def in_this_process(trial: Trial, run: Workdir, pause_at: int) -> None:
        with processes.failing_together():
            train_trial(trial, run, trust_code, pause_at)

    with programs.sharing():
        return run_trials(config, workdir, trials, trust_code, in_this_process)


def train_trial(trial: Trial, run: Workdir, trust_code: bool, pause_at: int) -> None:
    """A stale trial starts again, so that a sweep ends as it would have in a new folder."""
    if processes.is_leader():
        if reason := why_stale(run):
            place = SweepFolder(run.path.parent).set_aside(run)
            log.info(f"The trial {trial.name} starts again, because {reason}. Its earlier run is now {place}.")
        if not finished_steps(run) and (trial.needs or run.parents_file.exists()):
            record_parents(run, _parents(trial))
    processes.wait_for_all()
    train_to_a_result(trial.config, run, trust_code, pause_at)


def train_to_a_result(config: ConfigDict, run: Workdir, trust_code: bool, pause_at: int = 0) -> None:
    """Diverging is a result too."""
    from transformer.training.run import train_until

    try:
        train_until(pause_at, config, run.path, trust_code)
    except Diverged as error:
        log.info(f"{run} has diverged at step {error.step:,}.")
        if processes.is_leader():
            storage.write_json(run.results_file, {"step": error.step, "flops": flops_so_far(run), "diverged": True})
        processes.wait_for_all()


def run_trials(
    config: ConfigDict,
    workdir: Location,
    wanted: Sequence[str | int] | None,
    trust_code: bool,
    run_trial: Callable[[Trial, Workdir, int], None],
) -> dict[str, dict[str, Any]]:
    """Touches no device, so that `run_trial` may start a process that takes them all."""
    if not isinstance(config, ConfigDict):
        raise UserError("sweep needs a ConfigDict, such as transformer.load_config('table3') returns.")
    folder = SweepFolder(workdir)
    every_trial = expand(config, folder.path)
    folder.require_ours()
    halving.require_validated(every_trial, rungs := sweep_settings(config).halving)
    trials = choose(every_trial, wanted)
    pending = _pending(trials, folder, trust_code)  # Before any trial starts, so that all hosts of a job agree.
    folder.write_index(every_trial, sweep_settings(config).metric)
    for trial in every_trial:  # An earlier release kept no record, so one is made before any parent moves on.
        if trial.needs and (run := folder.workdir(trial)).config_file.exists() and not run.parents_file.exists():
            record_parents(run, _parents(trial))
    if len(pending) < len(trials):
        log.info(f"{len(trials) - len(pending)} of {len(trials)} trials have finished already.")

    failed: list[str] = []

    def run_each(chosen: list[Trial], pause_at: int) -> None:
        for trial in chosen:
            if len(trials) > 1:
                log.info(f"Trial {trial.number}, {trial.name}")
            try:
                _require_needs(trial)
                run_trial(trial, folder.workdir(trial), pause_at)
            except Exception as error:  # A researcher's module may raise anything.
                if len(trials) == 1:
                    raise
                is_ours = isinstance(error, UserError | RunError)
                log.warning(f"The trial {trial.name} failed: {error}", exc_info=not is_ours)
                failed.append(trial.name)

    alive = every_trial
    for step in rungs:
        run_each([one for one in pending if halving.score_at(step, one, folder) is None], step)
        alive = halving.better_half(step, alive, folder, failed) or []
        numbers = {one.number for one in alive if not (one.name in failed or folder.workdir(one).has_diverged)}
        if not (pending := [one for one in pending if one.number in numbers]):
            break
    run_each(pending, 0)
    if failed:
        raise RunError(f"{len(failed)} of {len(trials)} trials failed: {'; '.join(failed)}. Run again to retry them.")
    files = {trial.name: folder.workdir(trial).results_file for trial in trials}
    return {name: storage.read_json(file) for name, file in files.items() if file.exists()}


def _pending(trials: Sequence[Trial], folder: SweepFolder, trust_code: bool) -> list[Trial]:
    """Those still to run. Each is checked now, unless it waits for another."""
    pending: list[Trial] = []
    hashes: dict[Any, dict[str, str]] = {}
    require_corpora = functools.cache(open_splits)
    for trial in trials:
        if not trial.waits_for(pending):
            run = None if why_stale(folder.workdir(trial)) else folder.workdir(trial)
            config = checked(trial, run, trust_code)
            if run and _is_finished(config, run, hashes):
                continue
            require_corpora(config.data)
        pending.append(trial)
    return pending


def checked(trial: Trial, workdir: Workdir | None, trust_code: bool) -> Config:
    try:
        _require_needs(trial)
        return checked_config(trial.config, workdir, trust_code)
    except UserError as error:
        raise UserError(f"In the trial {trial.name}: {error}") from None


def checked_config(config: ConfigDict, workdir: Workdir | None, trust_code: bool) -> Config:
    settled = settle(config, workdir, trust_code)
    mesh_shape(settled, devices=abs(math.prod(dataclasses.astuple(settled.mesh))))
    return settled


def _require_needs(trial: Trial) -> None:
    for name, workdir in trial.needs.items():
        if not Workdir(workdir).results_file.exists():
            raise UserError(f"It needs the trial {name}, which has not finished. Run that first.")
        if Workdir(workdir).has_diverged:
            raise UserError(f"It needs the trial {name}, which has diverged.")
        if why_stale(Workdir(workdir)):
            raise UserError(f"It needs the trial {name}, which is stale. Run that first.")


def _parents(trial: Trial) -> list[str]:
    """The other trials that it starts or learns from, as FOLDER or FOLDER@CHECKPOINT."""
    train = trial.config.train
    named = fields.parent_and_teachers(*(str(train.get(key) or "") for key in ("init_from", "teacher")))
    return [name.rpartition("/")[2] for name in named if fields.run_and_checkpoint(name)[0] in trial.needs.values()]


def _is_finished(config: Config, workdir: Workdir, known: dict[Any, dict[str, str]]) -> bool:
    """With the results that this config would give. `known` remembers the hashes of data that trials share."""
    if not workdir.results_file.exists():
        return False
    saved, tokenizer = workdir.read_config(), workdir.read_tokenizer()
    if (key := (config.data, config.longest_example, tokenizer.sha256)) not in known:
        known[key] = prepared(config, tokenizer).hashes
    if finished_steps(workdir):  # One that diverged may have none.
        resume.require_same_data(saved, known[key], workdir)
    lacks_test = config.train.score_test and config.data.test and "test" not in storage.read_json(workdir.results_file)
    has_same_test = all(start["data"] == known[key] for start in workdir.read_provenance()[-1:])
    return (
        resume.meaning(saved) == resume.meaning(config) and has_same_test and (workdir.has_diverged or not lacks_test)
    )
