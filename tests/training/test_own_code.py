"""A researcher's objective, sown values, state, optimizer, schedule and callbacks."""

import jax
import numpy as np
import pytest

import transformer
from tests.support import own_training
from tests.support.commands import call, losses, metrics, refusal
from tests.support.configs import tiny, tiny_config, tiny_flags
from tests.support.models import VARIANTS, one_a_row, random_model, random_pairs
from transformer.model.sown import ignoring_sown, with_sown
from transformer.sharding.mesh import make_mesh
from transformer.training.step import TrainStep

OWN = "tests.support.own_training"


def trained(workdir, **overrides):
    transformer.train(tiny_config(**overrides), workdir)
    return metrics(workdir)


def column(lines, name):
    return [line[name] for line in lines]


@pytest.mark.slow
def test_an_objective_and_an_optimizer_of_ones_own_give_the_built_in_run_and_callbacks_hear_it(tmp_path, capsys):
    common = {"train__label_smoothing": 0, "optimizer__weight_decay": 0.1, "optimizer__clip_norm": 1}
    built_in = trained(tmp_path / "built-in", **common)
    own_training.LINES.clear()
    own = trained(
        tmp_path / "own",
        train__objective=f"{OWN}:objective",
        train__microbatches=2,
        train__callbacks=f"{OWN}:failing_callback, {OWN}:remember",
        optimizer__name=f"{OWN}:adam",
        optimizer__options__b1=0.9,
        **common,
    )
    for name in ("loss", "gradient_norm", "learning_rate"):
        assert column(own, name) == pytest.approx(column(built_in, name), abs=1e-5)
    assert [(line["step"], line) for line in own] == own_training.LINES
    assert capsys.readouterr().err.count("failing_callback failed at step") == 1


@pytest.mark.slow
def test_sums_are_divided_by_the_weight_of_all_microbatches(tmp_path):
    common = {"train__label_smoothing": 0, "train__steps": 1}
    (by_token,) = trained(tmp_path / "tokens", **common)
    own = {"train__objective": f"{OWN}:per_sentence", "train__options__factor": 2}
    (by_sentence,) = trained(tmp_path / "sentences", train__microbatches=3, **own, **common)
    assert 3 < by_sentence["length"] < 32
    for name in ("loss", "gradient_norm"):
        assert by_sentence[name] == pytest.approx(2 * by_sentence["length"] * by_token[name], rel=1e-5)


@pytest.mark.slow
def test_sown_values_and_state_last_through_remat_microbatches_a_resume_and_loading(tmp_path):
    settings = {
        "model__encoder_layer": f"{OWN}:SowingLayer",
        "model__num_encoder_layers": 2,
        "train__microbatches": 2,
        "train__remat": True,
        "optimizer__name": f"{OWN}:noisy_sgd",
        "optimizer__schedule": f"{OWN}:halving",
        "optimizer__decay_steps": 6,
        "optimizer__learning_rate": 0.1,
        "optimizer__options__factor": 0.5,
    }
    whole = trained(tmp_path / "whole", **settings)
    assert (whole[0]["pull"], whole[0]["depth"]) == (1**2 + 2**2, 1.5)
    assert whole[0]["loss"] > 5 + 5
    assert whole[-1]["pull"] < 0.5 * whole[0]["pull"]
    assert column(whole, "calls") == [1.5, 3.5, 5.5, 7.5, 9.5, 11.5]
    assert column(whole, "learning_rate") == pytest.approx([0.1 * 0.5**count for count in range(6)])

    trained(tmp_path / "broken", train__steps=2, **settings)
    trained(tmp_path / "broken", **settings)
    assert losses(tmp_path / "broken") == losses(tmp_path / "whole")

    run = transformer.load(tmp_path / "broken", checkpoint="last", trust_code=True)
    layer = run.module.encoder.layers[1]
    assert (int(layer.calls[...]), layer.norm.use_running_average) == (12, True)
    assert np.abs(layer.norm.mean[...]).max() > 0
    alone, among_others = (run.score([("The dog.", "Der Hund."), *others]) for others in ([], [("A cat sees.", "Ja.")]))
    assert alone[0].log_probability == pytest.approx(among_others[0].log_probability, abs=1e-4)
    assert len(run.translate(["The dog."])) == 1


@pytest.mark.parametrize("variant", [name for name in VARIANTS if "experts" not in name])  # Those sow.
def test_listening_for_sown_values_leaves_every_variant_as_it_is(variant):
    model_def, parameters = random_model(**VARIANTS[variant], decoder_layer="transformer:DecoderLayer")
    batch = jax.device_put(one_a_row(random_pairs(model_def, [(3, 4)]), 4))

    def forward(model):
        return model(batch.source, batch.target)

    def program(way):
        return str(jax.make_jaxpr(lambda given: way(forward, model_def.merge(given)))(parameters))

    assert program(with_sown) == program(ignoring_sown) == program(lambda function, model: function(model))


def test_a_sown_value_that_nothing_reads_gets_a_warning(capsys):
    config = tiny(model__encoder_layer=f"{OWN}:UnreadLayer")
    TrainStep(config, 11, make_mesh(config, jax.devices()[:1])).lower()
    assert "UnreadLayer sows 'balance' as Intermediate, which nothing reads" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "name", "words"),
    [
        ("model.encoder_layer", "ReturnsAPair", ["ReturnsAPair returns a value of type tuple", "array of x's shape"]),
        ("model.encoder_layer", "LacksTheMask", ["LacksTheMask takes (self, x)", "called as (x, mask)"]),
        ("model.encoder_layer", "Crashes", ["own_training.py, line", "return x @ jnp.ones((3, 3))"]),
        ("model.encoder_layer", "SowsAnArray", ["SowsAnArray sows an array of shape", "scalar"]),
        ("model.encoder_layer", "SowsATakenName", ["is named 'loss'"]),
        ("model.encoder_layer", "HasWrongAxes", ["encoder.layers.0.w has axes", "embed"]),
        ("model.encoder_layer", "HasTwoSplitAxes", ["encoder.layers.0.w has the axes", "Keep one"]),
        ("model.attention", "GivesNoWeights", ["GivesNoWeights returns an array", "and the weights"]),
        ("train.objective", "gives_a_number", ["gives_a_number returns an array", "transformer.Loss"]),
        ("train.objective", "gives_every_loss", ["an array of shape [7, 32] as total"]),
        ("train.objective", "changes_its_options", ["does not support item assignment"]),
        ("train.objective", "adam", ["adam takes (learning_rate, options)", "(model, batch, options)"]),
        ("train.objective", "absent", [f"not defined in {OWN}"]),
        ("train.callbacks", "objective", ["(step, metrics)"]),
        ("optimizer.name", "gives_nothing", ["gives_nothing returns None", "optax transformation"]),
        ("optimizer.name", "adam", ["KeyError: 'b1'", "own_training.py, line"]),
        ("optimizer.schedule", "gives_nothing", ["returns None", "optax schedule"]),
    ],
)
def test_a_mistake_names_the_module_and_what_was_expected(tmp_path, key, name, words):
    message = refusal("train", *tiny_flags(), f"--config.{key}={OWN}:{name}", f"--workdir={tmp_path}")
    assert all(part in message for part in words), message
    assert not (tmp_path / "config.json").exists()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"train__objective": "a:b", "train__r_drop": 1}, "train.r_drop is part of the built-in objective"),
        ({"train__options__gamma": 1}, "Nothing reads train.options.gamma"),
        ({"optimizer__options__b1": 1}, "Nothing reads optimizer.options.b1"),
        ({"optimizer__name": "adafactor", "optimizer__options__factord": 1}, "Did you mean factored?"),
        ({"optimizer__name": "adafator"}, "Did you mean adafactor?"),
        ({"train__trainable": "("}, "no regular expression"),
        ({"train__trainable": "lora"}, "need model.lora_rank"),
        ({"model__num_kv_heads": 3}, "does not divide model.num_heads"),
        ({"model__positions": "relative", "model__attention": "a:b"}, "would have no effect"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(overrides, words):
    assert words in refusal("plan", *tiny_flags(**overrides))


@pytest.mark.slow
def test_the_cloud_gets_every_module_and_opening_the_run_needs_only_the_models(tmp_path):
    config = tiny(train__objective="a:b", train__callbacks="c:d,e:f", optimizer__name="g:h", optimizer__schedule="i:j")
    assert sorted(config.plugins) == ["a:b", "c:d", "e:f", "g:h", "i:j"]
    flags = tiny_flags(train__objective=f"{OWN}:objective", train__steps=1)
    assert call("train", *flags, f"--workdir={tmp_path}").status == 0
    assert transformer.load(tmp_path).config.train.objective == f"{OWN}:objective"
