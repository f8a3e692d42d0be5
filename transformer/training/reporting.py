"""What the log says of a run as it starts and as it goes: a bar at a terminal, plain lines, and the metrics."""

import datetime
import time

import jax

from transformer.config.metrics import REWARD, key_of, title_of
from transformer.config.schema import Config
from transformer.console import is_interactive, log, progress_bar
from transformer.data.records import Prompts
from transformer.runs.checkpoints import Progress
from transformer.runs.metrics import MetricsWriter
from transformer.runs.workdir import Workdir
from transformer.sharding import processes
from transformer.training.batches import AnyLoader
from transformer.training.callbacks import Callbacks
from transformer.training.step import TrainStep

_MANY_EPOCHS = 200


def introduce(step: TrainStep, loader: AnyLoader | Prompts, resumed_step: int) -> None:
    config = step.config
    if config.data.train.startswith("toy:"):
        log.info("This corpus is a toy, generated from a small grammar. Its scores say nothing about real translation.")
    _describe_model(step)
    if isinstance(loader, Prompts):
        _describe_sampling(config, loader)
    else:
        _describe_batches(step, loader)
    if config.optimizer.decays_to_zero and config.train.steps > config.optimizer.decay_steps:
        log.warning(f"The learning rate is 0 after optimizer.decay_steps={config.optimizer.decay_steps}.")
    if resumed_step:
        log.info(f"Resuming after step {resumed_step}.")


def _describe_model(step: TrainStep) -> None:
    model, state = step.model_def.config, step.state.abstract
    trained, frozen = (sum(array.size for array in group.values()) for group in (state.trained, state.frozen))
    shape, device = "×".join(map(str, step.mesh.devices.shape)), jax.devices()[0].device_kind
    log.info(f"{trained + frozen:,} parameters, computing in {model.dtype} on a {shape} mesh of {device}.")
    if frozen:
        log.info(f"{trained:,} of them are trained, or {trained / (trained + frozen):.1%}.")
    if frozen and not step.config.train.init_from:
        log.warning("The frozen weights stay random. To adapt a trained run, name it in train.init_from.")
    if step.scans:
        log.info("One layer is compiled for all. model.scan=false turns that off.")
    if step.fused_kernel:
        log.info(f"Attention uses the {step.fused_kernel.__name__} kernel. train.fused_attention=false turns it off.")


def _describe_sampling(config: Config, prompts: Prompts) -> None:
    sampling, steps = config.train.sampling, config.train.steps
    log.info(
        f"A step draws {sampling.samples} samples for each of {sampling.prompts:,} prompts, and rewards them by "
        f"{config.train.reward}. {steps:,} steps make {steps * sampling.prompts / prompts.per_epoch:,.1f} epochs."
    )
    if config.data.task == "prompts":
        log.info("The reward gets no references. If the corpus has some, name their column in data.target_language.")


def _describe_batches(step: TrainStep, loader: AnyLoader) -> None:
    config, empty_rows = step.config, step.batches.empty_rows
    epochs = config.train.steps * config.rows / loader.rows_per_epoch
    where = " in the decoder" * config.model.has_decoder
    lengths = " and ".join(map(str, dict.fromkeys(filter(None, config.row_lengths))))
    log.info(
        f"A step has {config.rows:,} rows of {lengths}, {loader.fill[1]:.0%} full{where}. "
        f"{config.train.steps:,} steps make {epochs:,.1f} epochs."
    )
    if epochs > _MANY_EPOCHS:
        log.warning("In so many epochs the model will learn this corpus by heart. Lower train.steps, or add text.")
    if empty_rows:
        share = empty_rows / (config.rows + empty_rows)
        log.info(f"To divide among devices and microbatches, it gets empty rows: {empty_rows}, or {share:.0%}.")


class Reporter:
    def __init__(
        self, config: Config, workdir: Workdir, resumed: Progress, step_flops: int, peak_speed: float | None
    ) -> None:
        self._step_flops, resumed_step = step_flops, resumed.step
        self.microbatches_of_samples = resumed.microbatches_of_samples
        self._config, self._first_step, self._peak_speed = config.train, resumed_step, peak_speed
        self._callbacks = Callbacks(config, workdir)
        self._writer = MetricsWriter(workdir, resumed_step) if processes.is_leader() else None
        processes.wait_for_all()
        layout = "{desc} {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"
        self._bar = progress_bar(
            "Training",
            is_logged=False,
            total=config.train.steps,
            initial=resumed_step,
            bar_format=layout,
            smoothing=0.05,
        )
        self._started = self._window_start = time.monotonic()
        self._window_tokens, self._speed = 0.0, 0.0

    def step_done(self, step: int, metrics: dict[str, float]) -> None:
        self._window_tokens += metrics["tokens"]
        self.microbatches_of_samples += int(metrics["microbatches"]) if self._config.reward else 0
        self._speed = self._window_tokens / (time.monotonic() - self._window_start)
        self._bar.set_postfix_str(self._status(metrics), refresh=False)
        self._bar.update()

    def log(self, step: int, metrics: dict[str, float], validation: dict[str, float]) -> None:
        """One line for the step. The speed is of real target tokens since the last line, without validation."""
        if self._writer:
            utilisation = {"mfu": self._speed / self._peak_speed} if self._peak_speed else {}
            flops = float((self.microbatches_of_samples or step) * self._step_flops)
            line = metrics | {"flops": flops, "tokens_per_second": self._speed} | utilisation | validation
            self._writer.write(step, line)
            self._callbacks(step, line)
        now = time.monotonic()
        if not is_interactive():
            seconds = (now - self._started) / (step - self._first_step) * (self._config.steps - step)
            left = datetime.timedelta(seconds=round(seconds))
            log.info(f"step {step}/{self._config.steps}: {self._status(metrics)}, {left} left")
        if validation:
            self._describe(step, validation)
        self._window_start, self._window_tokens = now, 0.0
        processes.wait_for_all()  # If the leader could not write, the others hear of it here and not inside a step.

    def show(self, step: int, examples: dict[str, list[dict[str, str]]]) -> None:
        for subset, rows in examples.items() if self._writer else ():
            text = "\n\n".join("\n".join(f"{role:<13}{text}" for role, text in row.items()) for row in rows)
            self._writer.write_text(step, f"translations/{subset or 'valid'}", text)  # type: ignore[union-attr]

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        self._bar.close()
        self._callbacks.close()
        if self._writer:
            self._writer.close()

    def _describe(self, step: int, validation: dict[str, float]) -> None:
        names = dict.fromkeys(["perplexity", "bleu", key_of(self._config.best_by), "accuracy", REWARD])
        for ending in [key.removeprefix("valid_loss") for key in validation if key.startswith("valid_loss")]:
            scores = {name: validation.get(f"valid_{name}{ending}") for name in names if name != "loss"}
            shown = "".join(f", {title_of(name)} {x:.2f}" for name, x in scores.items() if x is not None)
            if (bits := validation.get(f"valid_bits_per_byte{ending}")) is not None:
                shown += f", {bits:.3f} bits per byte"
            label = f"  {ending[1:]}:" if ending else f"step {step}: validation"
            log.info(f"{label} loss {validation[f'valid_loss{ending}']:.3f}{shown}")

    def _status(self, metrics: dict[str, float]) -> str:
        utilisation = f", MFU {self._speed / self._peak_speed:.1%}" if self._peak_speed else ""
        shown = (REWARD, "length", "unfinished", "kl") if self._config.reward else ("accuracy",)
        others = "".join(f", {name} {metrics[name]:.4g}" for name in shown if name in metrics)
        return f"loss {metrics['loss']:.3f}{others}, {self._speed:,.0f} tokens/s{utilisation}"
