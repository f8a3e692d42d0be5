"""The whole path from weights to hypotheses, for every kind of model, against the plain forward pass."""

import dataclasses
import itertools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import special, stats

from tests.support.configs import tiny
from tests.support.models import EOS, VARIANTS, ensemble_of, examples_of, log_probabilities, one_a_row, random_model
from transformer.console import warn_once
from transformer.inference import engine, programs, scoring
from transformer.inference.requests import Request, Shape
from transformer.inference.scheduler import search

VOCABULARY = SimpleNamespace(start=EOS, ends=(EOS,), never_written=(0,), never_sampled=())
OUTPUTS = [(*body, EOS) for n in range(3) for body in itertools.product((2, 3), repeat=n)]
OUTPUTS += itertools.product((2, 3), repeat=3)


def variants(quick=()):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in VARIANTS]


class Case:
    """Models over four tokens, and the true probability of each step of each output of up to three."""

    def __init__(self, name, seeds=(0,), **changes):
        model_defs, weights = zip(*(random_model(4, seed, **VARIANTS[name], **changes) for seed in seeds), strict=True)
        self.ensemble = ensemble_of(model_defs[0], *weights)
        self.sources = [[2, EOS], [3, 3, 2, 3, EOS], [EOS]]
        self.pairs = examples_of(*zip(*itertools.product(self.sources, map(list, OUTPUTS)), strict=True), EOS)
        batch = one_a_row(self.pairs, 10, model_defs[0].config.has_encoder)
        members = [log_probabilities(model_defs[0], one, batch) for one in weights]
        # After a prompt, the outputs stand further along their rows.
        places = np.argsort(~batch.target.is_target, axis=1, kind="stable")[:, :5, None]
        members = [np.take_along_axis(np.asarray(one), places, axis=1) for one in members]
        self.steps = special.logsumexp(members, axis=0, b=1 / len(seeds)).reshape(len(self.sources), len(OUTPUTS), 5, 4)
        self.truth = [
            {o: steps[range(len(o)), o].sum() for o, steps in zip(OUTPUTS, rows, strict=True)} for rows in self.steps
        ]

    def search(self, count=1, draws=1, prefix=(), **settings):
        requests = [
            Request(source, EOS, [*prefix], 3, line, draw)
            for line, source in enumerate(self.sources)
            for draw in range(draws)
        ]
        config = dataclasses.replace(tiny().decode, max_extra_length=0, **settings)
        return search(self.ensemble, VOCABULARY, requests, config, (), count, lambda done: None)


def assert_exhaustive(case, penalty, prefix=()):
    searched = case.search(5, prefix=prefix, beam_size=12, length_penalty=penalty, alpha=1.5)
    for truth, found in zip(case.truth, searched, strict=True):
        truth = {o: p for o, p in truth.items() if o[: len(prefix)] == prefix}
        scores = {o: p / ((5 + len(o)) / 6 if penalty == "gnmt" else len(o)) ** 1.5 for o, p in truth.items()}
        best = sorted(scores, key=scores.get, reverse=True)[:5]
        assert [tuple(one.tokens) for one in found] == best
        np.testing.assert_allclose([one[1:] for one in found], [(truth[o], scores[o]) for o in best], atol=1e-4)


@pytest.mark.parametrize("name", variants(quick=["paper", "prefix-attention", "rms-swiglu-grouped"]))
@pytest.mark.parametrize("penalty", ["gnmt", pytest.param("power", marks=pytest.mark.slow)])
def test_a_wide_beam_equals_exhaustive_search(name, penalty):
    assert_exhaustive(Case(name), penalty)


@pytest.mark.slow
def test_a_wide_model_laid_out_for_thin_products_is_the_same_model():
    case = Case("paper", d_model=256)
    _, weights = random_model(4, d_model=256, norm="post")
    assert case.ensemble.is_thin(case.ensemble.graphs[0].config) == (jax.default_backend() == "cpu")
    jax.tree.map(np.testing.assert_array_equal, case.ensemble.states[0], weights)
    assert_exhaustive(case, "gnmt", prefix=(3,))


@pytest.mark.parametrize("name", variants(quick=["relative-geglu-lora"]))
def test_a_prefix_that_is_read_in_one_pass_is_scored_and_continued_as_any_other(name):
    assert_exhaustive(Case(name), "gnmt", prefix=(3, 2))


@pytest.mark.parametrize("name", variants(quick=["paper"]))
def test_a_beam_of_one_is_argmax(name):
    case = Case(name)
    for steps, [found] in zip(case.steps, case.search(beam_size=1), strict=True):
        argmax = 1 + steps[OUTPUTS.index(tuple(found.tokens)), : len(found.tokens), 1:].argmax(-1)
        assert found.tokens == argmax.tolist()


@pytest.mark.parametrize("name", variants(quick=["decoder-only"]))
def test_sampling_frequencies_match_the_model(name):
    case, draws = Case(name), 2000
    samples = [tuple(one.tokens) for [one] in case.search(draws=draws, strategy="sample", batch_size=512)[:draws]]
    steps = special.softmax(case.steps[0, ..., 1:].astype(float), -1)
    expected = np.array([step[range(len(o)), np.array(o) - 1].prod() for o, step in zip(OUTPUTS, steps, strict=True)])
    assert stats.chisquare([samples.count(o) for o in OUTPUTS], expected / expected.sum() * draws).pvalue > 1e-3


@pytest.mark.parametrize("name", variants())
def test_an_ensemble_of_a_model_with_itself_is_that_model(name):
    twice, once = (itertools.chain(*Case(name, seeds).search(3)) for seeds in [(0, 0), (0,)])
    for ours, expected in zip(twice, once, strict=True):
        assert (ours.tokens, ours.score) == (expected.tokens, pytest.approx(expected.score, abs=1e-5))


@pytest.mark.slow
def test_an_ensemble_searches_and_scores_by_the_mean_probability():
    case = Case("paper", seeds=(0, 1))
    assert_exhaustive(case, "gnmt")
    expected = [truth[output] for truth in case.truth for output in OUTPUTS]
    np.testing.assert_allclose(scoring.log_probabilities(case.ensemble, case.pairs), expected, atol=1e-4)


@pytest.mark.slow
def test_one_program_serves_every_alpha_temperature_and_top_p():
    case = Case("paper")
    for first, second in [
        ({"alpha": 0.6}, {"alpha": 2, "length_penalty": "power"}),
        ({"strategy": "sample"}, {"strategy": "sample", "temperature": 0.5, "top_p": 0.7}),
    ]:
        case.search(**first)
        before = programs.compiled.cache_info().misses
        case.search(**second)
        assert programs.compiled.cache_info().misses == before


@pytest.mark.parametrize(
    "settings", [{"beam_size": 3, "alpha": 2}, pytest.param({"strategy": "sample"}, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_sharing_rows_and_running_out_of_cache_change_no_result(settings, monkeypatch):
    ensemble, rng = Case("paper").ensemble, np.random.default_rng(0)
    sources = [[*rng.integers(2, 4, rng.integers(0, 20)).tolist(), EOS] for _ in range(48)]
    requests = [Request(source, EOS, [3] * (line % 3), 3 + line % 11, line) for line, source in enumerate(sources)]

    def found(batch_size):
        config, done = dataclasses.replace(tiny().decode, batch_size=batch_size, **settings), []
        hypotheses = search(ensemble, VOCABULARY, requests, config, (), 1, done.append)
        assert sum(done) == len(requests)
        return [(best.tokens, pytest.approx(best.score, abs=1e-4)) for (best,) in hypotheses]

    all_at_once, shapes, shape_of, resized = found(64), set(), Shape.of, engine.resized
    monkeypatch.setattr(Shape, "of", lambda *given: shape_of(*given)._replace(slots=8))
    monkeypatch.setattr(engine, "resized", lambda *given: shapes.add(given[-2:]) or resized(*given))
    assert found(4) == all_at_once
    assert {width for width, _ in shapes} == {16, 32}
    assert {slots for _, slots in shapes} >= {8, 16}


@pytest.mark.slow
def test_a_long_job_whose_outputs_outgrow_the_cache_loses_no_waiting_prompt():
    requests = [Request([2] * (6 if line else 60), EOS, [], 40, line, shortest=40) for line in range(300)]
    config = dataclasses.replace(tiny().decode, beam_size=1)
    found = search(Case("decoder-only").ensemble, VOCABULARY, requests, config, (), 1, lambda done: None)
    assert len({tuple(best.tokens) for (best,) in found[1:]}) == 1


@pytest.mark.parametrize("name", ["paper", pytest.param("prefix-attention", marks=pytest.mark.slow)])
def test_a_causal_layer_that_the_cache_cannot_serve_is_searched_exactly(name, capsys):
    warn_once.cache_clear()
    case = Case(name, decoder_layer="tests.support.own_modules:TokenShift")
    assert_exhaustive(case, "gnmt", prefix=(3,))
    assert "reads each whole output again" in capsys.readouterr().err
