"""`run.module` is the model that every method uses, and `save` keeps it."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import transformer
from tests.support.commands import call, refusal
from tests.support.configs import tiny_config
from tests.support.models import random_model, weights_of, with_model
from tests.support.preparing import PAIRS

SOURCES = [source for source, _ in PAIRS[:2]]


def test_every_method_sees_an_edit_and_save_keeps_it(trained, translator, tmp_path):
    run = transformer.load(trained)
    directed, pairs = run.directed("en", "de"), [(source, PAIRS[0][1]) for source in SOURCES]
    run.module.decoder.layers[0].cross_attention.output.kernel[...] *= 0
    run.save(tmp_path / "ablated")
    for deaf in (run, directed, transformer.load(tmp_path / "ablated")):  # None of them can see its source.
        first, second = deaf.score(pairs)
        assert first.log_probability == pytest.approx(second.log_probability, abs=1e-4)
        assert len(set(deaf.translate(SOURCES, max_tokens=12))) == 1
    assert len(set(translator.translate(SOURCES, max_tokens=12))) == 2

    assert "finished" in call("status", tmp_path / "ablated").out
    with pytest.raises(transformer.UserError, match="is a workdir already"):
        run.save(tmp_path / "ablated")
    assert "no run to resume" in refusal("train", f"--config={tmp_path}/ablated", f"--workdir={tmp_path}/ablated")
    child = tiny_config(train__init_from=tmp_path / "ablated", train__steps=0, model__d_model=32, model__d_ff=64)
    transformer.train(child, tmp_path / "child")
    jax.tree.map(np.testing.assert_array_equal, weights_of(transformer.load(tmp_path / "child")), weights_of(run))


@pytest.mark.slow
def test_a_module_that_is_trained_further_is_used_without_its_dropout(trained, tmp_path):
    run = transformer.load(trained)
    (source,), (labels,) = run.tokenizer.framed(SOURCES[:1], "source"), run.tokenizer.framed(["Ja."], "target")
    sides = (transformer.Sequences.of([ids]) for ids in (source, [run.tokenizer.start, *labels[:-1]]))
    batch, before = transformer.Batch(*sides, np.array([labels])), run.score([(SOURCES[0], "Ja.")])[0]

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: transformer.cross_entropy(model, batch).total)(model))

    run.module.train()
    step(run.module, nnx.Optimizer(run.module, optax.adam(0.01), wrt=nnx.Param))
    (after,) = run.score([(SOURCES[0], "Ja.")])
    assert after.log_probability > before.log_probability + 1
    run.save(tmp_path / "tuned")
    assert transformer.load(tmp_path / "tuned").score([(SOURCES[0], "Ja.")]) == [after]


def test_a_wide_model_shows_its_kernels_the_right_way_round(translator):
    model_def, weights = random_model(translator.tokenizer.size, d_model=256)
    run = with_model(translator, model_def, weights)
    inner = run.module.decoder.layers[0].feed_forward.inner
    np.testing.assert_array_equal(inner.kernel[...], weights["decoder.layers.0.feed_forward.inner.kernel"])
    jax.tree.map(np.testing.assert_array_equal, weights_of(run), weights)


def test_an_edit_that_a_workdir_cannot_hold_is_used_but_not_saved(trained, translator, tmp_path):
    run = transformer.load(trained)
    run.module.decoder.layers[0].cross_attention.attention.scale = 0.0
    weights = run.attention(*PAIRS[0])["cross"].weights
    np.testing.assert_allclose(weights, 1 / weights.shape[-1], atol=1e-6)
    with pytest.raises(transformer.UserError, match=r"cross_attention\.attention\.scale"):
        run.save(tmp_path / "lost")
    assert not (tmp_path / "lost").exists()


@pytest.mark.slow
def test_an_edit_reaches_a_researchers_closure(translator, tmp_path):
    layer = "tests.support.own_modules:GatedEncoderLayer"
    run = with_model(translator, *random_model(translator.tokenizer.size, encoder_layer=layer))
    scores = run.score(PAIRS[:1])
    for _ in range(2):
        run.module.encoder.layers[0].gate[...] += 1
        scores += run.score(PAIRS[:1])
    assert len({round(one.log_probability, 3) for one in scores}) == 3
    run.save(tmp_path)
    assert transformer.load(tmp_path, trust_code=True).score(PAIRS[:1]) == scores[-1:]


@pytest.mark.slow
def test_an_edit_to_a_list_or_a_private_attribute_is_seen_and_cannot_be_saved(translator, tmp_path):
    run = with_model(translator, *random_model(600, decoder_layer="tests.support.own_modules:Gated"))
    layer, pairs = run.module.decoder.layers[0], [("The dog.", "Der Hund.")]
    scores = [run.score(pairs)[0].log_probability]
    for gate in (0.5, 0.0):
        layer.gates[0] = gate
        scores.append(run.score(pairs)[0].log_probability)
    layer.gates[0], layer._scale = 1.0, 0.0
    assert len(set(scores)) == 3
    assert run.score(pairs)[0].log_probability == pytest.approx(scores[-1])
    with pytest.raises(transformer.UserError, match="_scale differs"):
        run.save(tmp_path / "saved")
