"""What a config costs, and how best to lay it on a named chip. It needs no data and no hardware."""

import dataclasses
import math
from typing import Any

from transformer.config.schema import Config
from transformer.experiments import proposals
from transformer.experiments.chips import Target, find_target
from transformer.experiments.collectives import read_traffic
from transformer.model.state import count_parameters
from transformer.runs.run_config import given_tokenizer
from transformer.sharding.devices import peak_flops
from transformer.sharding.mesh import abstract_mesh, make_mesh, mesh_shape
from transformer.tokenizers.protocol import SENTINELS
from transformer.training import estimates, flops, memory
from transformer.training.inputs import new_tokenizer, open_splits
from transformer.training.step import TrainStep

Report = dict[str, Any]

_TRIES = 5
_SPARE = 0.9  # The share of the memory that a proposal may take.
_BYTES_AND_ASCII = 355  # Tokens.


def plan(config: Config, topology: str | None = None) -> Report:
    """Of the config as it is. For a named chip, or where it does not fit, `proposal` has the best layout found."""
    target = find_target(topology)
    step = _step(config, _vocab_size(config), target)
    state, step_flops = step.state.abstract, flops.step_flops(step)
    report = _checked(step, target, step_flops)
    is_imagined = step.mesh.size != len(target.devices)
    if is_imagined:
        report |= {"fits": None, "memory_per_device": None}
    proposal = _propose(step, target, step_flops, report) if target.link or report["fits"] is False else None
    return {
        **count_parameters({name: array.shape for name, array in (state.trained | state.frozen).items()}),
        "trained_parameters": sum(array.size for array in state.trained.values()),
        "flops_per_step": step_flops,
        **report,
        "device": None if is_imagined else target.device.device_kind,
        "compiler": target.compiler,
        "proposal": proposal,
        "advice": _advice(config, target, report, proposal),
    }


def _vocab_size(config: Config) -> int:
    """Only a vocabulary of characters or bytes needs the text, since the config does not say its size."""
    if tokenizer := given_tokenizer(config):
        return tokenizer.size
    if config.data.vocabulary_type == "bpe":
        return config.data.vocab_size
    if config.data.train:
        return new_tokenizer(config, open_splits(config.data)).size
    return _BYTES_AND_ASCII + len(SENTINELS) * config.data.needs_sentinels


def _step(config: Config, vocab_size: int, target: Target) -> TrainStep:
    if target.compiler:
        mesh: Any = make_mesh(config, target.devices)
    else:  # This machine's devices if the config's mesh goes into them, and otherwise as many as that mesh asks for.
        sizes = dataclasses.astuple(config.mesh)
        asked, local = abs(math.prod(sizes)), len(target.devices)
        mesh = abstract_mesh(mesh_shape(config, local if -1 in sizes and local % asked == 0 else asked))
    return TrainStep(config, vocab_size, mesh, target.device, is_simulated=target.compiler == "simulated")


def _checked(step: TrainStep, target: Target, step_flops: int) -> Report:
    config, estimate = step.config, memory.Fit(None, estimates.step_bytes(step), True)
    compiled, of_step, fits = memory.try_to_fit(step, target.memory) if target.compiler else estimate
    needed = of_step + estimates.process_bytes(step)
    traffic = compiled and read_traffic(compiled.as_text() or "", step.mesh.size)
    report = {
        "bytes_per_device": needed,
        "step_bytes_per_device": of_step,
        "state_bytes_per_device": estimates.state_bytes(step),
        "optimizer_bytes_per_device": estimates.bytes_on_a_device(step.state.abstract.optimizer),
        "memory_per_device": target.memory,
        "fits": fits and needed <= target.memory,
        "compiled": compiled is not None,
        "mesh": dict(step.mesh.shape),
        "microbatches": config.train.microbatches,
        "remat": config.train.remat,
        "scan": step.scans,
        "attention_kernel": step.fused_kernel and step.fused_kernel.__name__,
        "rows": config.rows,
        "empty_rows": step.batches.empty_rows,
        "collectives": traffic and traffic.instructions,
        "collective_bytes": traffic and traffic.sent_bytes,
    }
    if not (traffic and target.link and (peak := peak_flops(target.device))):
        return report
    times = proposals.arithmetic(config, config.rows + step.batches.empty_rows)
    computing, sending = step_flops * times / (peak * step.mesh.size), sum(traffic.sent_bytes.values()) / target.link
    return report | {
        "compute_seconds": computing,
        "communication_seconds": sending,
        "step_seconds": max(computing, sending),
    }


def _propose(step: TrainStep, target: Target, step_flops: int, as_given: Report) -> Report | None:
    """The quickest layout that the compiler finds to fit. Each that does not shows how far the estimates are out."""
    peak, room = peak_flops(target.device) or 1e11, target.memory - estimates.process_bytes(step)
    ranked = proposals.candidates(step, len(target.devices), step_flops, peak, target.link or 1e10)
    error = 1.0
    for _ in range(_TRIES):
        if not (best := next((one for one in ranked if one.needed_bytes * error <= _SPARE * room), None)):
            return None
        ranked.remove(best)
        tried, train = _step(best.config, step.model_def.vocab_size, target), best.config.train
        layout = {"mesh": dict(tried.mesh.shape), "microbatches": train.microbatches, "remat": train.remat}
        report = as_given if layout.items() <= as_given.items() else _checked(tried, target, step_flops)
        if report["fits"] and report["step_bytes_per_device"] <= _SPARE * room:
            keys = {f"mesh.{axis}": size for axis, size in dataclasses.asdict(best.config.mesh).items()}
            keys |= {"train.microbatches": train.microbatches, "train.remat": train.remat}
            changed = (key for key, value in keys.items() if step.config.flat()[key] not in (value, -1))
            return report | {"flags": [f"--config.{key}={str(keys[key]).lower()}" for key in changed]}
        error = max(report["step_bytes_per_device"] / best.needed_bytes, error * 1.05)
    return None


def _advice(config: Config, target: Target, report: Report, proposal: Report | None) -> list[str]:
    advice, empty_rows = [], (proposal or report)["empty_rows"]
    if empty_rows > (rows := config.rows + empty_rows) / 10:
        advice.append(
            f"{empty_rows / rows:.0%} of the rows are empty. train.batch_tokens={rows * config.data.row_length} "
            "would fill them in the same time; a shorter data.row_length and data.max_length keep the batch's size."
        )
    if report["fits"] is None:
        advice.append("This mesh is not here. To learn whether it fits, name a chip and a count: --topology=v5e:256.")
    if target.compiler and not report["compiled"]:
        advice.append("The config as it stands needs far more memory than a device has, so it was not compiled.")
    if report["fits"] is False and proposal:
        advice.append(f"The same run fits with {' '.join(proposal['flags'])}")
    elif report["fits"] is False:
        advice.append(
            "No mesh, train.microbatches or train.remat was found that fits. "
            "Use more devices, or lower data.row_length and data.max_length, or the model's size."
        )
    return advice
