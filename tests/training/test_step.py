import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from tests.support.configs import tiny
from tests.support.models import log_probabilities, one_a_row, packed, random_model, random_pairs
from transformer.runs.checkpoints import Progress
from transformer.runs.metrics import read_metrics
from transformer.runs.workdir import Workdir
from transformer.sharding.mesh import make_mesh
from transformer.training import flops
from transformer.training.reporting import Reporter
from transformer.training.step import TrainStep


def step_of(**overrides):
    config = tiny(**overrides)
    return TrainStep(config, 11, make_mesh(config, jax.devices()[:1]))


def update(step, compiled, parameters, batch):
    batch = jax.tree.map(lambda array: array[None], (batch,))
    return jax.device_get(compiled(step.state.initial(jax.device_get(parameters)), batch, np.int32(1)))


def test_the_loss_is_the_mean_over_real_tokens_however_they_are_packed():
    model_def, parameters = random_model(dropout=0)
    pairs, step = random_pairs(model_def, [(3, 5), (6, 2), (2, 9)]), step_of(model__dropout=0, train__batch_tokens=96)
    alone, together = one_a_row(pairs, 32), packed(pairs, [0, 0, 0], 3, 32)
    log_p = np.asarray(log_probabilities(model_def, parameters, alone))[alone.target.segments > 0]
    expected = -(0.9 * log_p[np.arange(16), alone.labels[alone.target.segments > 0]] + 0.1 * log_p.mean(-1)).mean()
    compiled = step.lower().compile()
    for batch in (alone, together):
        _, metrics = update(step, compiled, parameters, batch)
        assert (metrics["loss"], metrics["tokens"]) == (pytest.approx(expected, abs=1e-5), 16)


@pytest.mark.slow
def test_r_drop_adds_only_what_dropout_makes_two_passes_disagree_by():
    model_def, parameters = random_model()
    batch = one_a_row(random_pairs(model_def, [(3, 5), (6, 2), (2, 9)]), 32)

    def loss(dropout, alpha):
        step = step_of(model__dropout=dropout, train__r_drop=alpha, train__batch_tokens=96)
        return update(step, step.lower().compile(), parameters, batch)[1]["loss"]

    assert loss(0, 5) == pytest.approx(loss(0, 0), abs=1e-5)
    assert loss(0.3, 5) > loss(0.3, 1) + 0.01


def test_flops_are_the_products_of_both_passes_and_r_drop_doubles_them():
    once, twice = step_of(), step_of(train__r_drop=1, train__remat=True, train__microbatches=2)
    assert (once.config.padded_tokens, twice.config.padded_tokens) == (7 * 32, 2 * 7 * 32)
    # A token meets three attentions, each with four maps and two products over 32 keys, two networks, and the head.
    multiply_adds = 3 * (4 * 16 * 16 + 2 * 32 * 16) + 2 * (2 * 16 * 32) + 16 * 11
    assert flops.step_flops(once) == 6 * 7 * 32 * multiply_adds == flops.step_flops(twice) / 2


def test_flops_count_a_researchers_layer():
    def with_experts(count):
        layer = {"model__encoder_layer": "examples.mixture_of_experts:ExpertLayer", "model__options__balance": 0.1}
        return flops.step_flops(step_of(model__options__experts=count, **layer))

    # Each expert adds a network, a column of the router, and a term in the mixture.
    assert with_experts(5) - with_experts(2) == 3 * 6 * 7 * 32 * (2 * 16 * 32 + 16 + 16)


@pytest.mark.parametrize(
    ("dtype", "r_drop"), [("float32", 0), pytest.param("bfloat16", 0, marks=pytest.mark.slow), ("bfloat16", 1)]
)
def test_rows_and_batches_of_padding_stay_finite(dtype, r_drop):
    model_def, parameters = random_model()
    pairs = random_pairs(model_def, [(3, 5)])
    step = step_of(model__dtype=dtype, model__norm="pre", train__r_drop=r_drop)
    compiled = step.lower().compile()
    for count in (1, 0):
        state, metrics = update(step, compiled, parameters, packed(pairs, range(count), 7, 32))
        assert all(np.isfinite(array).all() for array in jax.tree.leaves((state, metrics)))
        assert (metrics["gradient_norm"] > 0) == bool(count)


def test_the_state_is_donated_and_the_step_lowers_for_accelerators():
    step = step_of(model__dtype="bfloat16")
    donated = jax.tree.leaves(step.lower().args_info[0][0], is_leaf=lambda leaf: hasattr(leaf, "donated"))
    assert all(argument.donated for argument in donated)
    for platform in ("cuda", "tpu"):
        assert "bf16" in step.lower(platform).as_text()


def on_accelerator(platform, kind, **overrides):
    config = tiny(data__row_length=128, train__batch_tokens=256, **overrides)
    device = SimpleNamespace(platform=platform, device_kind=kind, compute_capability="9.0" * (platform == "gpu"))
    return TrainStep(config, 11, make_mesh(config, jax.devices()[:1]), device)


@pytest.mark.parametrize(
    ("platform", "kind", "target", "kernel"),
    [("gpu", "NVIDIA H100", "cuda", "fmhaScaleBiasSoftmaxBackward"), ("tpu", "TPU v5 lite", "tpu", "splash_mha_dkv")],
)
@pytest.mark.parametrize(
    "overrides", [{}, {"train__remat": True, "train__r_drop": 1}, {"train__fused_attention": False}]
)
def test_the_step_lowers_with_the_accelerators_attention(platform, kind, target, kernel, overrides, monkeypatch):
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000)
    monkeypatch.setattr("transformer.kernels.fused_attention._FIRST_JAX_FOR_CUDNN", (0,))
    program = on_accelerator(platform, kind, **overrides).lower(target).as_text()
    assert (kernel in program) == overrides.get("train__fused_attention", True)


def test_a_prefix_and_a_window_stay_on_splash():
    decoder_only = functools.partial(on_accelerator, "tpu", "TPU v5 lite", model__num_encoder_layers=0)
    assert decoder_only(model__prefix_attention=True, model__window=8).fused_kernel.__name__ == "splash"


@pytest.mark.parametrize(
    ("platform", "kind", "teraflops"),
    [
        ("gpu", "NVIDIA H100 80GB HBM3", 989),
        pytest.param("gpu", "NVIDIA H100 PCIe", 756, marks=pytest.mark.slow),
        pytest.param("tpu", "TPU v5 lite", 197, marks=pytest.mark.slow),
        pytest.param("tpu", "TPU v5", 459, marks=pytest.mark.slow),
    ],
)
def test_the_log_shows_model_flops_utilisation_on_known_accelerators(platform, kind, teraflops, tmp_path, capsys):
    step = on_accelerator(platform, kind)
    reporter, metrics = (
        Reporter(
            step.config, Workdir(tmp_path), Progress(), count := flops.step_flops(step), flops.peak_speed(step, count)
        ),
        {"loss": 1, "tokens": 200},
    )
    reporter.step_done(1, metrics)
    reporter.log(1, metrics, {})
    reporter.close()
    (logged,) = read_metrics(Workdir(tmp_path))
    rate = logged["tokens_per_second"] * flops.step_flops(step) / 256
    assert logged["mfu"] == pytest.approx(rate / (teraflops * 1e12))
    assert "MFU" in capsys.readouterr().err
    assert flops.peak_speed(on_accelerator("gpu", "Tesla T4"), count) is None
