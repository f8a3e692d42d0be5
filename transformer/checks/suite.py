"""Which checks apply to these devices, and the way around each path that fails."""

import contextlib
import functools
import logging
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from etils import epath

from transformer import storage
from transformer.checks import kernels
from transformer.checks.kernels import Verdict
from transformer.checks.small_model import SmallModel
from transformer.checks.speed import measure_speed
from transformer.config.schema import Config
from transformer.console import log
from transformer.errors import UserError, one_line
from transformer.kernels.fused_attention import choose_kernel
from transformer.model import behaviour
from transformer.runs.provenance import describe_machine
from transformer.sharding import processes
from transformer.sharding.devices import compute_dtype
from transformer.sharding.mesh import make_mesh
from transformer.storage import Location
from transformer.training.step import TrainStep

_VOCAB_SIZE = 256  # Behaviour does not depend on it.


class Check(NamedTuple):
    name: str
    measure: Callable[[], Verdict]
    remedy: str


def check_devices(dtype: str = "auto", workdir: Location | None = None) -> dict[str, Any]:
    """Every process checks its own devices, and a check fails if it fails in any of them."""
    dtype = compute_dtype(dtype, jax.local_devices()[0])
    with tempfile.TemporaryDirectory() as scratch, _shared_folder(workdir or scratch) as shared:
        with _quietly():
            small_model = SmallModel(dtype, Path(scratch, "cache"))
        if shared is None:
            log.warning("A resume is not checked, since the processes share no folder. Name one with --workdir.")
        results = [_run(check) for check in _checks(small_model, shared)]
    is_ok = all(result["ok"] for result in results)
    log.info("Measuring the speed." if is_ok else "The speed is not measured, since a check failed.")
    speed = measure_speed(dtype) if is_ok else None
    return {"ok": is_ok, "dtype": dtype, **describe_machine(), "checks": results, "speed": speed}


def check_model(config: Config) -> dict[str, Any]:
    """The behaviour of the config's model, with its plugins and in float32. It needs no data."""
    step = TrainStep(config, _VOCAB_SIZE, make_mesh(config))
    step.lower()  # Tracing finds the mistakes of every plugin that a step calls.
    state, graph = step.state.initial(), step.model_def.graph
    weights = state.parameters | state.buffers
    leaks, has_decoder = behaviour.measure_leaks(graph, weights, config.row_lengths), config.model.has_decoder
    use_cache = not has_decoder or behaviour.cache_serves(graph, weights, config.row_lengths[1])

    def decoding() -> Verdict:
        return Verdict(
            float(behaviour.decoding_error(graph, weights, config.row_lengths[1], use_cache)),
            behaviour.DECODING_TOLERANCE,
        )

    checks = [
        Check("causal", lambda: Verdict(leaks.from_the_future, behaviour.LEAK_TOLERANCE), behaviour.FUTURE_ADVICE),
        Check(
            "packed examples",
            lambda: Verdict(leaks.from_other_examples, behaviour.LEAK_TOLERANCE),
            behaviour.PACKING_ADVICE,
        ),
        Check(
            "cached decoding" if use_cache else "uncached decoding", decoding, "Decoding differs from the full pass."
        ),
    ]
    if not use_cache:
        log.warning(f"This model decodes without the KV cache, which is slow. {behaviour.CACHE_ADVICE}")
    results = list(map(_run, checks if has_decoder else checks[1:2]))
    return {
        "ok": all(one["ok"] for one in results),
        "dtype": "float32",
        **describe_machine(),
        "checks": results,
        "speed": None,
    }


def _checks(small_model: SmallModel, shared: epath.Path | None) -> Iterator[Check]:
    dtype, config, partial = small_model.dtype, small_model.config, functools.partial
    yield Check("float32 products", kernels.float32_products, "Unset JAX_DEFAULT_MATMUL_PRECISION, if it is set.")
    yield Check("loss kernel", partial(kernels.cross_entropy, dtype), _off("train.fused_loss=false"))
    yield Check("R-Drop kernel", partial(kernels.r_drop_loss, dtype), _off("train.fused_loss=false"))
    yield Check("attention kernel", partial(kernels.tuned_attention, dtype), _off("model.attention=plain"))
    if kernel := choose_kernel(config.model, config.data.row_length, jax.local_devices()[0]):
        measure = partial(kernels.fused_attention, dtype, kernel)
        yield Check(f"{kernel.__name__} kernel", measure, _off("train.fused_attention=false"))
    yield Check("dropout kernel", partial(kernels.hashed_dropout, dtype), _off("model.dropout=0"))
    yield Check("bfloat16 step", small_model.bfloat16_step, _off("model.dtype=float32"))
    if jax.device_count() > 1:
        yield Check("data-parallel step", partial(small_model.sharded_step, {}), _off("mesh.data=1, on one device,"))
    if jax.device_count() % 2 == 0:
        measure = partial(small_model.sharded_step, small_model.finest_mesh)
        yield Check("sharded step", measure, _off("mesh.fsdp=1 with mesh.tensor=1"))
    if shared is not None:
        remedy = "Do not rely on a resume here. In a new workdir, train.init_from takes only the weights."
        yield Check("resume", partial(small_model.resume, shared / "run"), remedy)
    remedy = _off("decode.dtype=float32") if dtype == "bfloat16" else "Decode on the CPU, with JAX_PLATFORMS=cpu."
    yield Check("cached decoding", small_model.cached_decoding, remedy)


def _off(setting: str) -> str:
    return f"{setting} turns this path off."


def _run(check: Check) -> dict[str, Any]:
    log.info(f"Checking: {check.name}.")
    try:
        with _quietly(), processes.failing_together():
            verdicts = [Verdict(*numbers) for numbers in processes.gather(check.measure())]
    except Exception as error:  # A kernel that a device cannot compile fails in many ways.
        detail = f"{type(error).__name__}: {one_line(error)}"
        return {"name": check.name, "ok": False, "detail": f"{detail}. {check.remedy}"}
    worst = max(verdicts, key=lambda verdict: verdict.error / verdict.tolerance)
    detail = f"error {worst.error:.1e}, tolerance {worst.tolerance:.1e}"
    return {"name": check.name, "ok": worst.is_ok, "detail": detail if worst.is_ok else f"{detail}. {check.remedy}"}


@contextlib.contextmanager
def _shared_folder(parent: Location) -> Iterator[epath.Path | None]:
    """A new folder in the leader's `parent`, if every process sees it. It is removed afterwards."""
    folder = storage.locate(processes.gather(str(storage.locate(parent) / f"check-{uuid.uuid4().hex}"))[0])
    if processes.is_leader():
        try:
            storage.write_whole(folder / "probe", "")
        except OSError as error:
            raise UserError(f"Cannot write to {parent}: {error.strerror}. Name another --workdir.") from None
    try:
        processes.wait_for_all()
        yield folder if all(processes.gather((folder / "probe").exists())) else None
    finally:
        if processes.is_leader():
            folder.rmtree()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
