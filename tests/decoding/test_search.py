"""The searches on a stand-in model: a random table from the whole history to the next token."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from tests.support.configs import tiny
from transformer.decoding.beam import Beam
from transformer.decoding.sampling import Sample, draw, reshape_distribution
from transformer.decoding.search import Constraints, SamplingParameters, SearchOptions
from transformer.decoding.top_k import top_candidates

VOCAB, LENGTH, EOS, BANNED = 4, 4, 1, (0,)


def settings(**changes):
    return dataclasses.replace(tiny().decode, **changes)


def random_tables(sentences, seed=0):
    return special.log_softmax(np.random.default_rng(seed).normal(0, 1.5, (sentences, (VOCAB + 1) ** 5, VOCAB)), -1)


def history(tokens):
    return functools.reduce(lambda code, token: code * (VOCAB + 1) + token + 1, [EOS, *tokens], 0)


def log_probability(table, tokens):
    return sum(table[history(tokens[:index]), token] for index, token in enumerate(tokens))


def stepper(tables):
    def step(codes, tokens, parents):
        codes = jnp.take_along_axis(codes, parents, 1) * (VOCAB + 1) + tokens + 1
        return 3 + jnp.take_along_axis(jnp.asarray(tables, jnp.float32), codes[..., None], 1, mode="clip"), codes

    return step


def constraints(limits, config, prefix=()):
    def each(value):
        return jnp.asarray(np.array([value] * len(limits)))

    given = each(EOS), each([*prefix] + [0] * (LENGTH - len(prefix))), each(len(prefix)), each(config.min_tokens)
    return Constraints(*given, jnp.array(limits), each(0), each(0), SamplingParameters.of(config, len(limits)))


def to_the_end(search, step, code=0):
    def advance(carried):
        search, state = carried
        logits, state = step(state, search.last, search.parents)
        return search.advance(logits), state

    end, _ = jax.lax.while_loop(lambda carried: carried[0].is_alive.any(), advance, (search, search.parents + code))
    return jax.device_get(end.found)


def search(tables, limits, config, count=1, prefix=()):
    of_prefixes = jnp.array([log_probability(table, prefix) for table in tables], jnp.float32)
    start = Beam.start(
        SearchOptions.of(config, (EOS,), BANNED, count), constraints(limits, config, prefix), of_prefixes
    )
    found = to_the_end(start, stepper(tables), history(prefix) // (VOCAB + 1))
    return [
        [(tuple(tokens[:length]), score) for tokens, length, _, score in zip(*row, strict=True) if score > -np.inf]
        for row in zip(*found, strict=True)
    ]


def every_output(limit):
    ended = [(*body, EOS) for n in range(limit) for body in itertools.product((2, 3), repeat=n)]
    return ended + list(itertools.product((2, 3), repeat=limit))


@pytest.mark.parametrize("stopping", ["exact", "first"])
def test_with_bans_and_a_forced_end_a_wide_beam_equals_exhaustive_search(stopping):
    tables = random_tables(60)
    config = settings(beam_size=24, alpha=0, stopping=stopping, min_tokens=2, no_repeat_ngram=2, force_last=True)
    allowed = [tokens for tokens in every_output(4) if tokens[-1] == EOS and len(tokens) > 2]
    allowed = [tokens for tokens in allowed if len(set(itertools.pairwise(tokens))) == len(tokens) - 1]
    for table, hypotheses in zip(tables, search(tables, [4] * 60, config, count=24), strict=True):
        scores = {tokens: log_probability(table, tokens[:3]) for tokens in allowed}  # A forced end costs nothing.
        assert dict(hypotheses) == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize("beams", [1, 2, 3])
def test_the_first_rule_keeps_the_beam_full_until_as_many_have_ended(beams):
    tables = random_tables(60)
    found = search(tables, [4] * 60, settings(beam_size=beams, stopping="first", alpha=2, length_penalty="power"))
    for table, [(tokens, _)] in zip(tables, found, strict=True):
        alive, ended = [()], []
        while alive and len(ended) < beams:
            extended = sorted(((*o, t) for o in alive for t in (1, 2, 3)), key=lambda o: -log_probability(table, o))
            ended += [o for o in extended[:beams] if o[-1] == EOS or len(o) == 4]
            alive = [o for o in extended if o[-1] != EOS and len(o) < 4][:beams]
        assert tokens == max(ended, key=lambda o: log_probability(table, o) / len(o) ** 2)


@pytest.mark.parametrize(("penalty", "renormalize"), [(1.0, False), (1.5, True)])
def test_the_heuristic_rule_the_repetition_penalty_and_renormalising(penalty, renormalize):
    def gain(table, tokens, token):
        scores = table[history(tokens)] * np.where(np.isin(range(VOCAB), [EOS, *tokens]), penalty, 1)
        return scores[token] - renormalize * special.logsumexp(scores[1:])

    tables, options = random_tables(80), {"repetition_penalty": penalty, "renormalize": renormalize}
    config = settings(beam_size=2, stopping="heuristic", alpha=2, length_penalty="power", **options)
    for table, ((tokens, _), *_) in zip(tables, search(tables, [4] * 80, config), strict=True):
        alive, ended = [(0, ())], []
        while alive and (len(ended) < 2 or alive[0][0] / len(alive[0][1]) ** 2 > sorted(ended)[-2][0]):
            extended = sorted(((s + gain(table, o, t), (*o, t)) for s, o in alive for t in (1, 2, 3)), reverse=True)
            ended += [(s / len(o) ** 2, o) for s, o in extended[:2] if o[-1] == EOS or len(o) == 4]
            alive = [(s, o) for s, o in extended if o[-1] != EOS and len(o) < 4][:2]
        assert tokens == max(ended)[1]


@pytest.mark.parametrize("prefix", [(), (3,)])
@pytest.mark.parametrize(
    ("penalty", "alpha", "count"), [("gnmt", 0.6, 1), ("gnmt", 4, 3), ("power", 1, 1), ("power", 2, 5)]
)
def test_a_wide_beam_equals_exhaustive_search(penalty, alpha, count, prefix):
    tables, limits = random_tables(60), [2, 3, 4] * 20
    found = search(tables, limits, settings(beam_size=24, alpha=alpha, length_penalty=penalty), count, prefix)
    for table, limit, hypotheses in zip(tables, limits, found, strict=True):
        scores = {
            tokens: log_probability(table, tokens)
            / ((5 + len(tokens)) / 6 if penalty == "gnmt" else len(tokens)) ** alpha
            for tokens in every_output(limit)
            if tokens[: len(prefix)] == prefix
        }
        best = sorted(scores, key=scores.get, reverse=True)[:count]
        assert [tokens for tokens, _ in hypotheses] == best
        np.testing.assert_allclose([score for _, score in hypotheses], [scores[tokens] for tokens in best], atol=1e-5)


def test_a_beam_of_one_is_greedy_whatever_the_penalty():
    tables = random_tables(60)
    found = search(tables, [4] * 60, settings(beam_size=1, alpha=3))
    for table, [(tokens, _)] in zip(tables, found, strict=True):
        greedy = ()
        while len(greedy) < 4 and EOS not in greedy:
            greedy += (1 + table[history(greedy), 1:].argmax(),)
        assert tokens == greedy


def test_a_longer_hypothesis_wins_once_the_penalty_applies():
    table = np.log(np.tile([1e-9, 1e-9, 1, 1e-9], (1, (VOCAB + 1) ** 5, 1)))
    table[0, history([])] = np.log([1e-9, 0.7, 0.3, 1e-9])
    table[0, history([2, 2, 2])] = np.log([1e-9, 1, 1e-9, 1e-9])
    assert search(table, [4], settings(beam_size=2, alpha=0))[0][0][0] == (EOS,)
    assert search(table, [4], settings(beam_size=2, alpha=1, length_penalty="power"))[0][0][0] == (2, 2, 2, EOS)


@pytest.mark.parametrize(("size", "k"), [(5, 10), (1000, 1), (1009, 8), (4096, 16)])
def test_the_top_found_by_groups_is_the_sorted_one(size, k):
    logits, offsets = (np.random.default_rng(0).normal(size=shape).astype("f") for shape in [(20, 2, size), (20, 2)])
    logits[0, 1, -1::-32] += 10  # Many in one group.
    largest, beams, tokens = top_candidates(jnp.asarray(logits), jnp.asarray(offsets), k)
    values = (logits + offsets[..., None]).reshape(20, -1)
    np.testing.assert_array_equal(beams * size + tokens, np.argsort(-values)[:, :k])
    np.testing.assert_array_equal(largest, -np.sort(-values)[:, :k])


def reshaped(log_p, temperature, top_k, top_p):
    """By sorting, as the definitions read."""
    p = np.exp(log_p / temperature)
    order = np.argsort(-p)
    p[order[top_k or len(p) :]] = 0
    p /= p.sum()
    p[order[np.cumsum(p[order]) - p[order] >= top_p]] = 0
    return p / p.sum()


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1, 0, 1), (0.5, 0, 1), (2, 2, 1), (1, 0, 0.8)])
def test_sampling_frequencies_match_the_distribution(temperature, top_k, top_p):
    (table,), draws = random_tables(1, seed=2), 20_000

    def step(codes, tokens, parents):
        codes = codes * (VOCAB + 1) + tokens + 1
        return jnp.asarray(table, jnp.float32)[codes], codes

    config, keys = (
        settings(temperature=temperature, top_k=top_k, top_p=top_p),
        jax.random.split(jax.random.key(0), draws),
    )
    options = SearchOptions.of(dataclasses.replace(config, strategy="sample"), (EOS,), BANNED)
    found = to_the_end(Sample.start(options, constraints([3] * draws, config), jnp.zeros(draws), keys), step)
    samples = [tuple(tokens[:length].tolist()) for [tokens], [length] in zip(found.tokens, found.lengths, strict=True)]
    allowed = np.where(np.arange(VOCAB) == 0, -np.inf, table)
    expected = {
        tokens: np.prod(
            [reshaped(allowed[history(tokens[:i])], temperature, top_k, top_p)[t] for i, t in enumerate(tokens)]
        )
        for tokens in every_output(3)
    }
    possible = [tokens for tokens in expected if expected[tokens] > 0]
    assert set(samples) <= set(possible)
    assert stats.chisquare([samples.count(t) for t in possible], [expected[t] * draws for t in possible]).pvalue > 1e-3
    np.testing.assert_allclose(found.scores[:50, 0], [log_probability(table, t) for t in samples[:50]], atol=1e-5)


def test_samples_keep_the_bans_too():
    config = settings(strategy="sample", min_tokens=2, no_repeat_ngram=1, force_last=True)
    keys, options = jax.random.split(jax.random.key(0), 60), SearchOptions.of(config, (EOS,), BANNED)
    found = to_the_end(
        Sample.start(options, constraints([4] * 60, config), jnp.zeros(60), keys), stepper(random_tables(60))
    )
    assert {tuple(tokens[:length]) for [tokens], [length] in zip(*found[:2], strict=True)} == {(2, 3, EOS), (3, 2, EOS)}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Other compilers have other names for it.")
def test_top_k_sampling_does_not_compile_to_a_sort_of_the_vocabulary():
    parameters = SamplingParameters.of(settings(), 2)
    compiled = jax.jit(lambda log_p: reshape_distribution(log_p, 10, parameters)).lower(jnp.zeros((2, 500))).compile()
    assert "TopK" in compiled.as_text()


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.9), (40, 0.5), (0, 1e-9), (5000, 1)])
def test_the_nucleus_found_without_sorting_is_the_sorted_one(top_k, top_p):
    log_p = special.log_softmax(np.random.default_rng(0).normal(0, 3, (20, 500)), -1)
    ours = jax.nn.softmax(
        reshape_distribution(
            jnp.asarray(log_p), top_k, SamplingParameters.of(settings(temperature=0.7, top_p=top_p), 20)
        )
    )
    np.testing.assert_allclose(ours, [reshaped(row, 0.7, top_k, top_p) for row in log_p], atol=1e-5)


def test_a_draw_has_each_tokens_probability():
    probabilities = np.array([0.3, 0, 0.05, 0, 0, 0, 0.15, 0.1, 0, 0.02, 0.38])  # One group is empty, and one padded.
    drawn = jax.vmap(draw, (0, None))(jax.random.split(jax.random.key(0), 40_000), jnp.array(probabilities))
    shares = np.bincount(drawn, minlength=11) / len(drawn)
    assert shares == pytest.approx(probabilities, abs=0.008)
    assert not shares[probabilities == 0].any()


def test_rounding_changes_no_draw_from_a_large_vocabulary():
    rng, keys = np.random.default_rng(0), jax.random.split(jax.random.key(0), 2000)
    logits = rng.normal(size=30_000)
    rounded = logits + np.linspace(-1e-5, 1e-5, len(logits))
    one, other = (jax.vmap(draw, (0, None))(keys, jax.nn.softmax(each)) for each in (logits, rounded))
    assert (one == other).all()
