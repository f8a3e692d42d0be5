"""The training loop."""

import math
from collections.abc import Callable, Iterator

import jax
import numpy as np

from transformer.config.schema import TrainConfig
from transformer.console import log
from transformer.data.batch import Batch
from transformer.errors import Interrupted, RunError
from transformer.model.blueprint import Parameters
from transformer.runs.checkpoints import Progress
from transformer.runs.saving import CheckpointWriter
from transformer.training.reporting import Reporter
from transformer.training.signals import StopSignals
from transformer.training.state import TrainState
from transformer.training.step import Metrics


def is_finished(progress: Progress, config: TrainConfig) -> bool:
    return progress.step >= config.steps or 0 < config.patience <= progress.validations_since_best


def run_steps(
    config: TrainConfig,
    update: Callable[..., tuple[TrainState, Metrics]],
    state: TrainState,
    progress: Progress,
    batches: Iterator[Batch],
    validate: Callable[[Parameters, bool], dict[str, float]] | None,
    checkpoints: CheckpointWriter,
    reporter: Reporter,
    signals: StopSignals,
) -> Progress:
    def finish(step: int, on_device: Metrics) -> dict[str, float]:
        metrics = {name: value.item() for name, value in jax.device_get(on_device).items()}
        _require_finite(step, metrics)
        reporter.step_done(step, metrics)
        return metrics

    def is_logged(step: int) -> bool:
        return step == 1 or step % config.log_every == 0 or step == config.steps

    late = None
    for step, batch in enumerate(batches, progress.step + 1):
        state, on_device = update(state, batch, np.int32(step))
        # Metrics are fetched one step late, so that the device always has work.
        if late:
            metrics = finish(*late)
            if is_logged(late[0]):
                reporter.log(late[0], metrics, {})
        stop_signal = signals.poll(step)
        is_validated = validate is not None and (step % config.eval_every == 0 or step == config.steps)
        is_scheduled = step % config.checkpoint_every == 0 or step == config.steps
        late = None if is_validated or is_scheduled or stop_signal else (step, on_device)
        if late:
            continue

        metrics = finish(step, on_device)
        with_bleu = step % (config.eval_every * config.evals_per_bleu) == 0 or step == config.steps
        validation = validate(state.parameters, with_bleu) if validate and is_validated else {}
        if validation or is_logged(step):
            reporter.log(step, metrics, validation)
        progress = progress.advanced_to(step, validation.get("valid_loss"))
        is_last = is_finished(progress, config)
        if is_scheduled or is_last or stop_signal or progress.is_best:
            reporter.flush()
            checkpoints.save(progress._replace(is_scheduled=is_scheduled or is_last), state.items())
        if stop_signal or is_last:
            checkpoints.finish()
            # The last step has no next one, at which a signal during its validation would be heard.
            if stop_signal := stop_signal or signals.poll(step + 1):
                raise Interrupted(stop_signal, step)
            break
    if progress.step < config.steps:
        log.info(
            f"Stopped early: the validation loss has not improved for train.patience={config.patience} validations."
        )
    return progress


def _require_finite(step: int, metrics: dict[str, float]) -> None:
    for name in ("loss", "gradient_norm", "parameter_norm"):
        if not math.isfinite(metrics[name]):
            raise RunError(
                f"The {name.replace('_', ' ')} is not finite ({metrics[name]}) at step {step}, so the run stops. "
                "Checkpoints from before that step are intact. Try a lower optimizer.learning_rate, "
                "more optimizer.warmup_steps, optimizer.clip_norm=1 or model.norm=pre."
            )
