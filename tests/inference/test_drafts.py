"""Speculative decoding gives what plain decoding gives, in fewer steps."""

import dataclasses
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

import transformer
from tests.support.commands import refusal
from tests.support.configs import tiny
from tests.support.models import EOS, VARIANTS, ensemble_of, random_model
from transformer.decoding.speculative import from_ngrams
from transformer.inference.requests import Request
from transformer.inference.scheduler import search

VOCABULARY = SimpleNamespace(start=EOS, ends=(EOS,), never_written=(0,), never_sampled=())
GREEDY, SAMPLED = {"beam_size": 1, "no_repeat_ngram": 4}, {"strategy": "sample", "temperature": 0.7, "top_p": 0.9}


def ensemble(name, seed=0, **changes):
    return ensemble_of(*random_model(6, seed, **VARIANTS[name] | changes))


def decoded(model, settings, longest=12):
    """Each request's tokens and score, and the turns on the device that they took."""
    rng, turns = np.random.default_rng(0), []
    requests = [
        Request([*rng.integers(2, 6, 1 + line).tolist(), EOS], EOS, [3] * (line % 3), longest - line, line, 0, least)
        for line, least in enumerate([longest, 0, 4, 0, 6])
    ]
    found = search(model, VOCABULARY, requests, dataclasses.replace(tiny().decode, **settings), (), 1, turns.append)
    return [(best.tokens, pytest.approx(best.score, abs=1e-3)) for (best,) in found], len(turns)


def cases():
    quick = {("decoder-only", "ngram", "greedy"), ("paper", "model", "sampled")}
    for name in VARIANTS:
        for draft, strategy, settings in [("ngram", "greedy", GREEDY), ("model", "sampled", SAMPLED)]:
            marks = () if (name, draft, strategy) in quick else pytest.mark.slow
            yield pytest.param(name, draft, settings, marks=marks, id=f"{name}-{draft}-{strategy}")
    yield pytest.param("paper", "ngram", SAMPLED | {"batch_size": 2}, marks=pytest.mark.slow)
    yield pytest.param("decoder-only", "model", GREEDY | {"batch_size": 2}, marks=pytest.mark.slow)


@pytest.mark.parametrize(("name", "draft", "settings"), list(cases()))
def test_a_draft_changes_no_token_and_no_score(name, draft, settings):
    model = ensemble(name)
    drafted = model if draft == "ngram" else model.with_draft(ensemble(name, seed=1, num_decoder_layers=1))
    assert decoded(drafted, settings | {"draft": draft, "draft_tokens": 3})[0] == decoded(model, settings)[0]


@pytest.mark.slow
@pytest.mark.parametrize("draft", ["ngram", "itself"])
def test_a_right_draft_saves_steps(draft):
    """A random model soon repeats itself under greedy decoding."""
    model, settings = ensemble("rms-swiglu-grouped"), {"beam_size": 1} if draft == "ngram" else SAMPLED
    drafted = model if draft == "ngram" else model.with_draft(model)
    (plain, turns), (quick, fewer) = decoded(model, settings, 120), decoded(drafted, settings | {"draft": draft}, 120)
    assert quick == plain
    assert fewer < turns if draft == "ngram" else 2 * fewer <= turns  # A turn also ends when the cache is full.


def test_the_ngram_draft_is_what_a_plain_search_of_the_text_finds():
    rng = np.random.default_rng(0)
    texts, ends = rng.integers(0, 3, (300, 40)), rng.integers(2, 41, 300)
    for text, end, draft in zip(
        texts.tolist(), ends, from_ngrams(jnp.array(texts), jnp.array(ends), 5).tolist(), strict=True
    ):
        matches = [
            (n, at) for at in range(end) for n in range(min(at, 8) + 1) if text[at - n : at] == text[end - n : end]
        ]
        assert draft == (text[max(matches)[1] : end] * 5)[:5]


@pytest.mark.slow
def test_a_workdir_is_a_draft(trained):
    sentences, model = ["the dog sees the cat", "a red bird"], transformer.load(trained)
    assert model.translate(sentences, beam_size=1, draft=f"{trained}@120") == model.translate(sentences, beam_size=1)


def test_a_draft_that_cannot_serve_is_refused(trained, decoder_only, language_model, tmp_path):
    (tmp_path / "text").write_text("a dog\n")
    command = "translate", f"--workdir={trained}", f"--input={tmp_path / 'text'}"
    assert "beam_size is 4. Add --beam_size=1" in refusal(*command, "--draft=ngram")
    assert "without a draft" in refusal(*command, "--draft_tokens=3")
    assert "is not ngram, so it must name a run" in refusal(*command, "--beam_size=1", "--draft=ngrams")
    assert "no checkpoint 'bets'. After @" in refusal(*command, "--beam_size=1", f"--draft={trained}@bets")
    assert "another vocabulary" in refusal(*command, "--beam_size=1", f"--draft={language_model}")
    assert "another kind of model" in refusal(*command, "--beam_size=1", f"--draft={decoder_only}")
    assert "with --checkpoint=best" in refusal("translate", f"--workdir={trained}@best", command[2])
