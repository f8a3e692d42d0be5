"""`transformer.train`: from a config to a scored workdir."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from transformer import storage
from transformer.config.resolving import resolve
from transformer.config.schema import Config
from transformer.console import log
from transformer.data.loader import Loader, prefetch
from transformer.data.prepare import PreparedData
from transformer.errors import RunError, UserError
from transformer.runs.checkpoints import Progress
from transformer.runs.parents import inherit
from transformer.runs.provenance import describe_start
from transformer.runs.saving import CheckpointWriter
from transformer.runs.weights import parent_weights
from transformer.runs.workdir import Workdir
from transformer.sharding import processes
from transformer.sharding.mesh import make_mesh
from transformer.sharding.runtime import keep_compiled_programs, reuse_freed_memory
from transformer.storage import Location
from transformer.training import estimates, memory
from transformer.training.inputs import training_data
from transformer.training.loop import is_finished, run_steps
from transformer.training.profiling import Profiled
from transformer.training.reporting import Reporter
from transformer.training.signals import StopSignals
from transformer.training.step import TrainStep
from transformer.training.validation import score_finished_run, validate

_MANY_EPOCHS = 200


def train(config: ConfigDict, workdir: Location, *, trust_code: bool = False) -> dict[str, Any]:
    """Trains, or resumes, and returns the final `step`, the scores on `valid` and `test`, and a few `examples`.

    SIGTERM or Ctrl-C saves the current step and raises `Interrupted`. `trust_code` is for fine-tuning a run that names
    a researcher's module.
    """
    if not isinstance(config, ConfigDict):
        raise UserError("train needs a ConfigDict, such as transformer.load_config('quickstart') returns.")
    reuse_freed_memory()
    keep_compiled_programs()
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise UserError("This job has several hosts. Pass --distributed, or call jax.distributed.initialize() first.")
    run = Workdir(workdir)
    run.require_ours()
    resolved = resolve(inherit(config, run, trust_code))
    mesh = make_mesh(resolved.mesh, resolved.model)
    with _explaining_exhaustion(resolved, run), run.locked() if processes.is_leader() else contextlib.nullcontext():
        data = training_data(resolved, run)
        progress = _fit(resolved, run, data, mesh)
        return score_finished_run(run, data, progress.step, resolved.train.score_test)


def _fit(config: Config, workdir: Workdir, data: PreparedData, mesh: Mesh) -> Progress:
    step = TrainStep(config, data.vocabulary.size, mesh)
    with contextlib.ExitStack() as stack:
        checkpoints = stack.enter_context(contextlib.closing(CheckpointWriter(workdir, config, data.vocabulary)))
        progress, items = checkpoints.resume(step.abstract_state.items()) or (Progress(), None)
        if items and is_finished(progress, config.train):
            log.info(f"{workdir} has already finished, at step {progress.step}.")
            _record_start(config, workdir, data, step, progress)
            return progress

        is_child = config.train.init_from and not items
        parent = parent_weights(config, data.vocabulary, step.abstract_state.parameters) if is_child else None
        if not config.train.steps:
            _record_start(config, workdir, data, step, progress)
            state = step.initial_state(parent)
            state = state._replace(ema=state.ema and state.parameters)
            checkpoints.save(progress._replace(is_scheduled=True), state.items())
            return progress

        loader = Loader(data.train, data.corpora, config.rows, config.data.row_length, config.seed)
        _introduce(config, step, loader, progress)
        update: Callable[..., Any] = memory.compile_if_it_fits(step)
        if config.train.profile_steps and processes.is_leader():
            update = stack.enter_context(contextlib.closing(Profiled(update, config.train.profile_steps, workdir)))
        _record_start(config, workdir, data, step, progress)

        steps = range(progress.step + 1, config.train.steps + 1)
        return run_steps(
            config.train,
            update,
            step.abstract_state.filled_from(items) if items else step.initial_state(parent),
            progress,
            stack.enter_context(contextlib.closing(prefetch(functools.partial(step.load_batch, loader), steps))),
            functools.partial(validate, config, data) if "valid" in data.held_out else None,
            checkpoints,
            stack.enter_context(
                contextlib.closing(Reporter(config.train, workdir, progress.step, estimates.peak_speed(step)))
            ),
            stack.enter_context(StopSignals()),
        )


def _record_start(config: Config, workdir: Workdir, data: PreparedData, step: TrainStep, progress: Progress) -> None:
    if processes.is_leader():
        workdir.write_config(config)
        storage.write_whole(workdir.vocabulary_file, data.vocabulary.serialised)
        details = {"mesh": dict(step.mesh.shape), "dtype": step.blueprint.config.dtype, "data": data.hashes}
        earlier = workdir.read_provenance() if progress.step else []
        storage.write_json(workdir.provenance_file, [*earlier, describe_start(progress.step, **details)])
        workdir.results_file.unlink(missing_ok=True)
    processes.wait_for_all()


def _introduce(config: Config, step: TrainStep, loader: Loader, progress: Progress) -> None:
    if config.data.train.startswith("toy:"):
        log.info("This corpus is a toy, generated from a small grammar. Its scores say nothing about real translation.")
    count = sum(array.size for array in step.abstract_state.parameters.values())
    shape, device = "×".join(map(str, step.mesh.devices.shape)), jax.devices()[0].device_kind
    log.info(f"{count:,} parameters, computing in {step.blueprint.config.dtype} on a {shape} mesh of {device}.")
    if step.kernel:
        log.info(f"Attention uses the {step.kernel.__name__} kernel. train.fused_attention=false turns it off.")
    epochs = config.train.steps * config.rows / loader.rows_per_epoch
    log.info(
        f"A step has {config.rows:,} rows of {config.data.row_length}, {loader.fill[1]:.0%} full on the target side. "
        f"{config.train.steps:,} steps make {epochs:,.1f} epochs."
    )
    if epochs > _MANY_EPOCHS:
        log.warning("In so many epochs the model will learn this corpus by heart. Lower train.steps, or add text.")
    if step.empty_rows:
        share = step.empty_rows / (config.rows + step.empty_rows)
        log.info(f"To divide among devices and microbatches, it gets empty rows: {step.empty_rows}, or {share:.0%}.")
    if config.optimizer.schedule == "linear" and config.train.steps > config.optimizer.decay_steps:
        log.warning(f"The learning rate is 0 after optimizer.decay_steps={config.optimizer.decay_steps}.")
    log.info(f"Resuming after step {progress.step}. Compiling." if progress.step else "Compiling.")


@contextlib.contextmanager
def _explaining_exhaustion(config: Config, workdir: Workdir) -> Iterator[None]:
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:  # A full disk arrives as an OSError from Python, and a ValueError from TensorStore.
        if any(words in str(error) for words in ("No space left", "ENOSPC", "quota exceeded")):
            raise RunError(
                f"The disk that holds {workdir} is full. Earlier checkpoints are intact. "
                "Free some space, then run the same command to resume."
            ) from error
        if memory.is_out_of_memory(error):
            raise memory.out_of_memory(config) from error
        raise
