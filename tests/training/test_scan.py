import shutil

import jax
import numpy as np
import pytest

import transformer
from tests.support.commands import losses, metrics
from tests.support.configs import tiny, tiny_config
from tests.support.models import weights_of
from transformer.sharding.mesh import make_mesh
from transformer.training import flops
from transformer.training.step import TrainStep

DEEP = {"model__num_encoder_layers": 0, "model__num_decoder_layers": 3, "optimizer__weight_decay": 0.5}
slow = pytest.mark.slow


def step_of(**overrides):
    config = tiny(**overrides)
    return TrainStep(config, 600, make_mesh(config))


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer__name": "muon", "train__trainable": r"attention|layers\.1", "model__experts": 2},
        pytest.param({"model__lora_rank": 2, "model__num_encoder_layers": 2, "optimizer__ema_decay": 0.9}, marks=slow),
        pytest.param({"optimizer__name": "adafactor", "train__remat": True, "train__microbatches": 2}, marks=slow),
        pytest.param(
            {
                "optimizer__name": "examples.optax_optimizer:lion",
                "optimizer__options__b2": 0.99,
                "train__remat": "dots",
            },
            marks=slow,
        ),
    ],
)
@pytest.mark.slow
def test_scan_gives_the_same_run_and_the_same_checkpoints(settings, tmp_path):
    for scan in (False, True):
        transformer.train(tiny_config(**DEEP | settings, model__scan=scan), tmp_path / str(scan))
    plain, scanned = tmp_path / "False", tmp_path / "True"
    for ours, theirs in zip(metrics(scanned), metrics(plain), strict=True):
        del ours["tokens_per_second"], theirs["tokens_per_second"]
        assert ours.pop("flops") == pytest.approx(theirs.pop("flops"), rel=0.1)  # A loop cannot spare the first layer.
        assert ours == pytest.approx(theirs, abs=1e-4)
    weights = [weights_of(transformer.load(one, checkpoint="last")) for one in (plain, scanned)]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-3), *weights)

    whole = losses(scanned)
    for workdir in (scanned, plain):
        shutil.rmtree(workdir / "checkpoints/6")
        transformer.train(tiny_config(**DEEP | settings, model__scan=True), workdir)
    assert losses(scanned) == whole
    assert losses(plain) == pytest.approx(whole, abs=1e-4)


def test_the_scanned_program_does_not_grow_with_depth_and_counts_every_layer():
    shallow, deep = (step_of(model__num_decoder_layers=count, model__scan=True) for count in (2, 6))
    assert len({len(one.lower().as_text().splitlines()) for one in (shallow, deep)}) == 1
    assert flops.step_flops(deep) == flops.step_flops(step_of(model__num_decoder_layers=6, model__scan=False))


def test_a_deep_model_is_scanned_unless_a_researchers_code_may_tell_its_layers_apart():
    own = {"model__attention": "tests.support.own_modules:RelativeAttention"}
    assert not step_of().scans
    assert step_of(model__num_decoder_layers=16).scans
    assert not step_of(model__num_decoder_layers=16, **own).scans
    with pytest.raises(transformer.UserError, match="layer_index"):
        tiny(model__scan="true", **own)


def test_a_profile_can_name_each_module():
    program = step_of(model__experts=2).lower().as_text(debug_info=True)
    for name in ("encoder)/layer_0/attention", "decoder)/layer_0/experts", "loss", "optimizer"):
        assert name in program


def test_more_experts_cost_only_the_routers_arithmetic():
    few, many = (flops.step_flops(step_of(model__experts=count)) for count in (2, 16))
    assert many - few == 3 * 2 * 2 * 224 * 16 * 14  # Three passes, two layers, and 14 more columns.
