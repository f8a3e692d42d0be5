"""`transformer.train`: from a config to a scored workdir."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
from ml_collections import ConfigDict

from transformer import storage
from transformer.config.schema import Config
from transformer.console import log, waiting
from transformer.data.loader import prefetch
from transformer.data.prepare import PreparedData
from transformer.data.records import Prompts
from transformer.errors import RunError, UserError
from transformer.evaluation.metrics import scorer_of
from transformer.evaluation.references import References
from transformer.evaluation.scorers import require_references
from transformer.evaluation.scores import require_scorable, scorers_of
from transformer.model.behaviour import require_no_leak
from transformer.model.state import Arrays
from transformer.plugins import explaining_mistakes
from transformer.runs import code
from transformer.runs.checkpoint_writer import CheckpointWriter
from transformer.runs.checkpoints import Progress
from transformer.runs.heartbeat import occupied
from transformer.runs.metrics import read_metrics
from transformer.runs.new_rows import with_new_rows
from transformer.runs.provenance import describe_start
from transformer.runs.run_config import settle
from transformer.runs.teacher_copies import keep_teachers
from transformer.runs.teachers import teachers_of
from transformer.runs.weights import in_float32, parent_weights
from transformer.runs.workdir import Workdir
from transformer.sharding import processes
from transformer.sharding.mesh import make_mesh
from transformer.storage import Location
from transformer.training import flops, memory
from transformer.training.batches import AnyLoader
from transformer.training.callbacks import Callbacks
from transformer.training.fitting import fitted
from transformer.training.inputs import Prepared, input_hashes, training_data
from transformer.training.loop import Loop, Update, is_finished
from transformer.training.profiling import Profiled
from transformer.training.programs import Program, program_of
from transformer.training.reporting import Reporter, introduce
from transformer.training.sampling import WithSampling
from transformer.training.state import TrainState
from transformer.training.step import TrainStep
from transformer.training.validation import Validator, score_finished_run


def train(config: ConfigDict, workdir: Location, *, trust_code: bool = False) -> dict[str, Any]:
    """Trains, or resumes, and returns the final `step`, the scores on `valid` and `test`, and a few `examples`.

    SIGTERM or Ctrl-C saves the current step and raises `Interrupted`. `trust_code` is for a parent or a teacher that
    names a researcher's module.
    """
    return train_until(0, config, workdir, trust_code)


@storage.explaining_denial()
@explaining_mistakes()
def train_until(pause_at: int, config: ConfigDict, workdir: Location, trust_code: bool) -> dict[str, Any]:
    """A run that pauses at that step has no results yet."""
    if not isinstance(config, ConfigDict):
        raise UserError("train needs a ConfigDict, such as transformer.load_config('quickstart') returns.")
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise UserError("This job has several hosts. Pass --distributed, or call jax.distributed.initialize() first.")
    folder = Workdir(workdir)
    settled = settle(config, folder, trust_code)
    mesh = make_mesh(settled)
    # These two refuse a wrong one before any work.
    Callbacks(settled, folder)
    _require_metrics(settled)
    held = occupied(folder) if processes.is_leader() else contextlib.nullcontext()
    with held, _explaining_exhaustion(settled, folder):
        settled = fitted(config, folder, trust_code)
        data = training_data(settled, folder)
        for one in data.held_out["valid"] if settled.train.best_by != "loss" else ():
            require_scorable(References.of(one.records, one.languages.target), [settled.train.best_by])
        settled = keep_teachers(settled, folder)
        step = TrainStep(settled, data.tokenizer.size, mesh, fields=data.fields)
        hashes = input_hashes(settled, folder, data)
        with contextlib.closing(
            CheckpointWriter(folder, settled, data.tokenizer, hashes, step.state.frozen_names)
        ) as checkpoints:
            progress = _Run(step, data, checkpoints, pause_at).fit()
        if not is_finished(progress, settled.train):
            return {}
        return score_finished_run(folder, data, progress.step, settled)


class _Run:
    """The part of training that holds the state on the devices."""

    def __init__(self, step: TrainStep, data: Prepared, checkpoints: CheckpointWriter, pause_at: int) -> None:
        self._pause_at = pause_at
        self._step, self._data, self._checkpoints = step, data, checkpoints
        self._config, self._workdir = step.config, checkpoints.workdir
        self._code = code.source_of(step.config.plugins)

    def fit(self) -> Progress:
        config, data, layout = self._config, self._data, self._step.state
        with waiting("Preparing the model and reading any checkpoint"):
            progress, saved = self._checkpoints.resume(layout.items(layout.abstract)) or (Progress(), {})
        if saved and is_finished(progress, config.train):
            log.info(f"{self._workdir} has already finished, at step {progress.step}.")
            self._record_start(progress)
            return progress

        is_new_child = config.train.init_from and not saved
        with waiting(f"Loading {config.train.init_from}"):
            inherited = parent_weights(config, data.tokenizer, self._step.mesh) if is_new_child else {}
        if not config.train.steps:
            self._record_start(progress)
            state = layout.initial(inherited)
            state = state._replace(ema=state.ema and state.trained)
            self._checkpoints.save(progress._replace(is_scheduled=True), layout.items(state))
            return progress

        loader: AnyLoader | Prompts
        if config.train.reward and isinstance(data, PreparedData):
            loader = data.prompts(config)
        else:
            loader = data.loader(config, self._step.companion_rows)
        validate = Validator(self._step, data) if "valid" in data.held_out else None
        introduce(self._step, loader, progress.step)
        program = program_of(self._step)
        with waiting("Preparing the weights and the optimizer"):
            state = self._first_state(saved, inherited)
        inherited.clear()
        if config.model.plugins:
            require_no_leak(self._step.model_def.graph, state.parameters | state.buffers, config.row_lengths)
        self._record_start(progress)
        try:
            return self._loop(program, state, progress, loader, validate)
        finally:  # It matters most when the run has diverged.
            self._draw_diagnostics()

    def _draw_diagnostics(self) -> None:
        logged = read_metrics(self._workdir) if self._config.train.diagnostics and processes.is_leader() else []
        if logged and any(key.startswith("activation/") for key in logged[-1]):
            from transformer.plots.diagnostics import draw_diagnostics

            storage.write_whole(self._workdir.diagnostics_file, draw_diagnostics(logged).rendered("png"))

    def _first_state(self, saved: dict[str, Arrays], inherited: Arrays) -> TrainState:
        layout = self._step.state
        state = layout.filled_from(saved) if saved else layout.initial(inherited)
        saved.clear()  # It may hold a second copy of the frozen weights.
        teachers = zip(teachers_of(self._config), self._step.teachers, layout.shardings.teachers, strict=True)
        weights = []
        for teacher, model_def, shardings in teachers:
            loaded = with_new_rows(teacher.weights(self._step.mesh), teacher.tokenizer, self._data.tokenizer, seed=0)
            unsaved = model_def.initial(shardings.keys() - loaded.keys())
            weights.append(jax.device_put(unsaved | in_float32(loaded), shardings))
        return state._replace(teachers=tuple(weights))

    def _loop(
        self,
        program: Program,
        state: TrainState,
        progress: Progress,
        loader: AnyLoader | Prompts,
        validate: Validator | None,
    ) -> Progress:
        train, step, closing = self._config.train, self._step, contextlib.closing
        update: Update = program.update
        with contextlib.ExitStack() as stack:
            if train.profile_steps and processes.is_leader():
                update = stack.enter_context(closing(Profiled(update, train.profile_steps, self._workdir)))
            read: Callable[[int], Any]
            if isinstance(loader, Prompts):
                update, read, peak = WithSampling(update, step, self._data.tokenizer), loader, None
            else:
                read, peak = functools.partial(step.batches.load, loader), flops.peak_speed(step, program.flops)
                peak = (
                    peak and peak * loader.target_share
                )  # The reporter counts target tokens, but a prompt's are work.
            batches = stack.enter_context(closing(prefetch(read, range(progress.step + 1, train.steps + 1))))
            reporter = stack.enter_context(
                closing(Reporter(self._config, self._workdir, progress, program.flops, peak))
            )
            loop = Loop(train, step.state, validate, self._checkpoints, reporter, self._pause_at)
            return loop.run(update, state, progress, batches)

    def _record_start(self, progress: Progress) -> None:
        workdir, step = self._workdir, self._step
        if processes.is_leader():
            workdir.write_config(self._config)
            workdir.write_tokenizer(self._data.tokenizer)
            details: dict[str, Any] = {
                "mesh": dict(step.mesh.shape),
                "dtype": step.model_def.config.dtype,
                "data": self._data.hashes,
            }
            details["directory"] = os.getcwd()
            details["code"] = code.keep(self._code, workdir, progress.step)
            details |= {"revisions": self._data.revisions} if self._data.revisions else {}
            earlier = workdir.read_provenance() if progress.step else []
            storage.write_json(workdir.provenance_file, [*earlier, describe_start(progress.step, **details)])
            workdir.results_file.unlink(missing_ok=True)
        processes.wait_for_all()


def _require_metrics(config: Config) -> None:
    language, reward = config.data.target_language, config.train.reward
    scorers_of(config.train.all_metrics, language)
    if config.decode.strategy == "mbr":
        scorer_of(config.decode.utility, language)
    if config.data.task == "prompts":
        remedy = f"Give data.train ({config.data.train}) targets, or choose a train.reward that needs none."
        require_references(reward, scorer_of(reward, language), remedy)


@contextlib.contextmanager
def _explaining_exhaustion(config: Config, workdir: Workdir) -> Iterator[None]:
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:
        if storage.is_full_disk(error):
            raise RunError(
                f"The disk that holds {workdir} is full. Earlier checkpoints are intact. "
                "Free some space, then run the same command to resume."
            ) from error
        if memory.is_out_of_memory(error):
            raise memory.out_of_memory(config) from error
        raise
