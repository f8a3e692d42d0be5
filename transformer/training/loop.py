"""The training loop, which SIGTERM and Ctrl-C ask to stop after the current step."""

import contextlib
import dataclasses
import math
import os
import signal
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from transformer import signals
from transformer.config.metrics import is_better_low, key_of
from transformer.config.schema import TrainConfig
from transformer.console import log, waiting
from transformer.errors import Diverged, Interrupted
from transformer.runs.checkpoint_writer import CheckpointWriter
from transformer.runs.checkpoints import Progress
from transformer.sharding import processes
from transformer.training.gradients import Metrics
from transformer.training.reporting import Reporter
from transformer.training.state import StateLayout, TrainState
from transformer.training.validation import Validation

Update = Callable[..., tuple[TrainState, Metrics]]  # Of the state, the batches and the step's number.
Validate = Callable[[TrainState, bool], Validation]  # The second says whether to translate too.


def is_finished(progress: Progress, config: TrainConfig) -> bool:
    return progress.step >= config.steps or 0 < config.patience <= progress.validations_since_best


@dataclasses.dataclass(frozen=True)
class Loop:
    config: TrainConfig
    layout: StateLayout
    validate: Validate | None
    checkpoints: CheckpointWriter
    reporter: Reporter
    pause_at: int = 0  # A step that is validated.

    def run(self, update: Update, state: TrainState, progress: Progress, batches: Iterator[Any]) -> Progress:
        stop_requests, unreported = StopRequests(), None
        with stop_requests.listening():
            for step, batch in enumerate(batches, progress.step + 1):
                state, metrics = update(state, batch, np.int32(step))
                if unreported:  # Metrics are fetched one step late, so that the device always has work.
                    self._report(step - 1, self._fetch(step - 1, unreported), {})
                stop_signal = stop_requests.poll(step)
                if not (stop_signal or self._is_validated(step) or self._is_due(step, self.config.checkpoint_every)):
                    unreported = metrics
                    continue

                unreported, is_stopping = None, bool(stop_signal) or step == self.pause_at
                progress = self._take_stock(step, state, metrics, progress, must_save=is_stopping)
                if is_stopping or is_finished(progress, self.config):
                    self.checkpoints.finish()
                    # The last step has no next one, at which a signal during its validation would be heard.
                    if stop_signal := stop_signal or stop_requests.poll(step + 1):
                        raise Interrupted(stop_signal, step)
                    break
        if progress.step < self.config.steps and is_finished(progress, self.config):
            patience = f"train.patience={self.config.patience}"
            log.info(
                f"Stopped early: the validation {self.config.best_by} has not improved for {patience} validations."
            )
        return progress

    def _take_stock(
        self, step: int, state: TrainState, on_device: Metrics, progress: Progress, must_save: bool
    ) -> Progress:
        """Validates, logs and saves, as far as each is due."""
        config, metrics, validation = self.config, self._fetch(step, on_device), dict[str, float]()
        if self.validate and self._is_validated(step):
            translates = self._is_due(step, config.eval_every * config.evals_per_bleu)
            with waiting("Validating"):
                validation, examples = self.validate(state, translates)
            self.reporter.show(step, examples)
        self._report(step, metrics, validation)
        score = validation.get(f"valid_{key_of(config.best_by)}")
        progress = progress.advanced_to(step, score if score is None or is_better_low(config.best_by) else -score)
        progress = progress._replace(microbatches_of_samples=self.reporter.microbatches_of_samples)
        is_scheduled = self._is_due(step, config.checkpoint_every) or is_finished(progress, config)
        if is_scheduled or must_save or progress.is_best:
            self.reporter.flush()
            self.checkpoints.save(progress._replace(is_scheduled=is_scheduled), self.layout.items(state))
        return progress

    def _fetch(self, step: int, on_device: Metrics) -> dict[str, float]:
        metrics = {name: value.item() for name, value in jax.device_get(on_device).items()}
        _require_finite(step, metrics)
        self.reporter.step_done(step, metrics)
        return metrics

    def _report(self, step: int, metrics: dict[str, float], validation: dict[str, float]) -> None:
        if validation or step == 1 or self._is_due(step, self.config.log_every):
            self.reporter.log(step, metrics, validation)

    def _is_validated(self, step: int) -> bool:
        return self.validate is not None and self._is_due(step, self.config.eval_every)

    def _is_due(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self.config.steps


def _require_finite(step: int, metrics: dict[str, float]) -> None:
    for name in ("loss", "gradient_norm", "parameter_norm"):
        if not math.isfinite(metrics[name]):
            raise Diverged(
                f"The {name.replace('_', ' ')} is not finite ({metrics[name]}) at step {step}, so the run stops. "
                "Checkpoints from before that step are intact. Try a lower optimizer.learning_rate, "
                "more optimizer.warmup_steps, optimizer.clip_norm=1 or model.norm=pre.",
                step,
            )


class StopRequests:
    """Alone, our handler hears both. In a job, JAX hears SIGTERM and has all processes stop at the same step."""

    def __init__(self) -> None:
        self._received = 0
        self._is_job = jax.distributed.is_initialized()

    def listening(self) -> contextlib.AbstractContextManager[None]:
        # A Python handler for SIGTERM would replace JAX's.
        return signals.handling(self._hear, *([signal.SIGINT] if self._is_job else signals.STOPPING))

    def poll(self, step: int) -> int:
        """The signal that asks to stop at this step, or 0. Every process must ask at every step."""
        if not self._is_job:
            return self._received
        if not multihost_utils.reached_preemption_sync_point(step):
            return 0
        return int(max(processes.gather(self._received)) or signal.SIGTERM)

    def _hear(self, number: int) -> None:
        if self._received == number == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait for the save.
        if self._received != signal.SIGINT:  # A sweep passes Ctrl-C on as SIGTERM, so both may come.
            self._received = number
        if self._is_job:
            os.kill(os.getpid(), signal.SIGTERM)
