"""muP's coordinate check (Yang et al. 2022), and the FLOPs budget and diagnostics that go with a study of scale."""

import jax
import numpy as np
import pytest

import transformer
from tests.support.commands import losses, metrics
from tests.support.configs import tiny, tiny_config
from tests.support.models import one_a_row, random_pairs
from transformer.sharding.mesh import make_mesh
from transformer.training import flops
from transformer.training.step import TrainStep

MUP = {"model__parametrization": "mup", "model__base_width": 64}
slow = pytest.mark.slow


def movement(width, **overrides):
    """How far three steps move the logits, and the size of each layer's output after them."""
    shape = {"model__d_model": width, "model__d_ff": 2 * width, "model__dropout": 0, "train__diagnostics": True}
    rate = {"optimizer__learning_rate": 0.01, "optimizer__warmup_steps": 0, "optimizer__schedule": "constant"}
    config = tiny(**shape | rate | overrides, train__batch_tokens=128)
    step = TrainStep(config, 50, make_mesh(config))
    state, update = step.state.initial(), step.lower().compile()
    batch = one_a_row(
        random_pairs(step.model_def, [(12, 12)] * config.rows), config.data.row_length, config.model.has_encoder
    )
    batches = jax.tree.map(lambda x, like: np.asarray(x, like.dtype)[None], (batch,), step.batches.abstract)

    @jax.jit
    def logits(parameters, batch):
        model = step.model_def.merge(parameters)
        return model.head(model(batch.source, batch.target))

    before = logits(state.parameters, batch)
    for number in range(1, 4):
        state, logged = update(state, batches, np.int32(number))
    sizes = [value for name, value in logged.items() if name.startswith("activation/")]
    return np.array([np.std(logits(state.parameters, batch) - before), *sizes])


@slow
@pytest.mark.parametrize("optimizer", ["adam", "muon"])
@pytest.mark.parametrize("encoder_layers", [1, 0])
def test_activations_keep_their_size_from_width_64_to_1024_only_under_mup(optimizer, encoder_layers):
    settings = {"optimizer__name": optimizer, "model__num_encoder_layers": encoder_layers}
    narrow, wide, standard = movement(64, **settings), movement(1024, **settings | MUP), movement(1024, **settings)
    print(wide / narrow, standard / narrow)
    assert np.all(abs(np.log(wide / narrow)) < np.log(1.6))
    assert max(standard / narrow) > 3


@pytest.mark.parametrize(
    ("heads", "d_k", "expected"),
    [(2, None, 32**0.5 / 128), (2, 32, 32**-0.5), (8, None, 32**-0.5)],
    ids=["deeper heads", "the same heads", "more heads"],
)
def test_scores_fall_as_one_over_d_k_from_the_bases_value(heads, d_k, expected):
    shape = {"model__num_heads": heads, "model__d_k": d_k, "model__base_d_k": 32 * (heads == 8)}
    assert tiny(model__d_model=256, **MUP | shape).model.score_scale == pytest.approx(expected)


def test_at_the_base_width_mup_is_the_standard_program():
    def program(**overrides):
        config = tiny(model__d_model=64, optimizer__name="muon", **overrides)
        step = TrainStep(config, 50, make_mesh(config))
        return step.lower().as_text()

    assert program(**MUP) == program()
    with pytest.raises(transformer.UserError, match=r"needs model\.base_width"):
        tiny(model__parametrization="mup")


@pytest.mark.parametrize("scan", [False, True])
@slow
def test_a_budget_sets_the_steps_and_diagnostics_measure_each_layer(scan, tmp_path):
    shape = {"model__num_decoder_layers": 2, "model__scan": scan, "optimizer__schedule": "linear"}
    of_a_step = flops.step_flops(TrainStep(config := tiny(**shape), config.data.vocab_size, make_mesh(config)))
    budgeted = tiny_config(**shape, train__flops=4.2 * of_a_step, train__diagnostics=True)
    assert transformer.train(budgeted, tmp_path / "run") == {"step": 4, "flops": 4 * of_a_step}
    assert transformer.train(budgeted, tmp_path / "run")["step"] == 4
    assert (tmp_path / "run/diagnostics.png").exists()
    last, layers = metrics(tmp_path / "run")[-1], ["encoder.0", "decoder.0", "decoder.1"]
    assert 0.5 < np.linalg.norm([last[f"gradient/{layer}"] for layer in layers]) / last["gradient_norm"] < 1
    assert all(0 < last[f"entropy/{layer}"] < np.log(32) and last[f"update/{layer}"] > 0 for layer in layers)
    if scan:
        transformer.train(tiny_config(**shape, train__steps=4), tmp_path / "plain")
        assert losses(tmp_path / "plain") == pytest.approx(losses(tmp_path / "run"), abs=1e-5)
        assert metrics(tmp_path / "plain")[-1]["flops"] == 4 * of_a_step
