import collections
import math

import jax
import numpy as np
import pytest

from tests.support.models import examples_of
from transformer.data.batch import Examples
from transformer.data.loader import Loader, Variant, prefetch
from transformer.data.packing import pack

EOS = 1


def loader_of(pairs, corpora, rows, length, seed):
    return Loader([Variant(pairs, corpora)], rows, (length, length), seed)


def numbered_pairs(count):
    """Every token of pair i is i + 2 in the source and -(i + 2) in the target."""
    lengths = np.random.default_rng(0).integers(1, 7, (count, 2))
    return examples_of(
        *([[sign * (i + 2)] * n for i, n in enumerate(side)] for sign, side in zip((1, -1), lengths.T, strict=True)),
        EOS,
    )


def epoch(loader, index):
    """The rows of an epoch, from a loader of one row a step."""
    steps = range(index * loader.rows_per_epoch + 1, (index + 1) * loader.rows_per_epoch + 1)
    rows = []
    for source, target, labels, *_ in (loader.batch(step, np.arange(1)) for step in steps):
        sources = source.tokens[(source.positions == 0) & (source.segments > 0)]
        assert sources.tolist() == (-labels[(target.positions == 0) & (target.segments > 0)]).tolist()
        rows.append(tuple(sources - 2))
    return rows


def test_the_layout_of_a_batch():
    pairs = examples_of([[5, 1], [6, 7, 1], [8, 1]], [[9, 8, 1], [4, 1], [1]], EOS)
    source, target, labels, *_ = pairs.batch(np.array([1, 0, 2]), np.array([0, 0, 2]), 3, (6, 6))
    assert source.tokens.tolist() == [[6, 7, 1, 5, 1, 0], [0] * 6, [8, 1, 0, 0, 0, 0]]
    assert source.positions[0].tolist() == [0, 1, 2, 0, 1, 0]
    assert target.segments.tolist() == [[1, 1, 2, 2, 2, 0], [0] * 6, [1, 0, 0, 0, 0, 0]]
    assert (target.tokens[0, :5].tolist(), labels[0, :5].tolist()) == ([1, 4, 1, 9, 8], [4, 1, 9, 8, 1])


def test_without_an_encoder_the_source_is_a_prompt_with_no_loss():
    pairs = examples_of([[5, 1], [6, 7, 1]], [[9, 8, 1], [4, 1]], EOS)
    batch = pairs.batch(np.array([1, 0]), np.array([0, 0]), 2, (0, 11))
    assert batch.source is None
    assert batch.target.tokens[0, :10].tolist() == [1, 6, 7, 1, 4, 1, 5, 1, 9, 8]
    assert batch.labels[0, :10].tolist() == [6, 7, 1, 4, 1, 5, 1, 9, 8, 1]
    assert batch.weights.tolist() == [[0, 0, 0, 1, 1, 0, 0, 1, 1, 1, 0], [0] * 11]
    assert batch.target.is_prompt[0].tolist() == [1, 1, 1, 0, 0, 1, 1, 0, 0, 0, 0]
    assert batch.target.positions[0].tolist() == [0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 0]


@pytest.mark.parametrize("count", [1, 7, 2049, 20_000])
def test_packing_never_overflows_and_wastes_little(count):
    rng = np.random.default_rng(count)
    source = rng.gamma(3, 10, count)
    lengths = np.clip([source, source * rng.normal(1.05, 0.15, count)], 1, 256).T.astype(int)
    rows = pack(lengths, (256, 256))
    used = np.stack([np.bincount(rows, side) for side in lengths.T])
    assert used.min() >= 1
    assert used.max() <= 256
    assert count < 20_000 or used.mean(1).max() >= 0.97 * 256


def test_rows_are_full_when_neither_language_is_the_longer():
    rng = np.random.default_rng(0)
    lengths = rng.integers(8, 25, (20_000, 1)) + rng.integers(-3, 4, (20_000, 2))
    pairs = Examples(np.zeros(lengths.sum(), int), lengths, EOS)
    assert max(loader_of(pairs, [(20_000, 1)], 1, 256, seed=0).fill) >= 0.97


def test_each_epoch_has_every_pair_once_in_new_company():
    loader = loader_of(numbered_pairs(500), [(500, 1)], 1, 16, seed=0)
    first, second = epoch(loader, 0), epoch(loader, 1)
    for rows in (first, second):
        assert sorted(pair for row in rows for pair in row) == list(range(500))
    assert len(set(first) & set(second)) < len(first) / 10


def test_weights_say_how_often_a_pair_is_seen():
    loader = loader_of(numbered_pairs(700), [(100, 3), (0, 1), (600, 0.5)], 1, 16, seed=0)
    first, second = (collections.Counter(pair for row in epoch(loader, index) for pair in row) for index in (0, 1))
    assert {first[pair] for pair in range(100)} == {3}
    assert sorted(first[pair] for pair in range(100, 700)) == [0] * 300 + [1] * 300
    assert first != second


@pytest.mark.parametrize("weight", [0.1, 0.3, 0.75, 1.1, 2.5])
def test_a_fractional_weight_reaches_every_pair_alike_whatever_its_lengths(weight):
    loader, turns = loader_of(numbered_pairs(160), [(40, 1), (120, weight)], 1, 16, seed=0), math.ceil(1 / (weight % 1))
    for first in (0, turns):
        epochs = [epoch(loader, index) for index in range(first, first + turns)]
        seen = collections.Counter(pair for rows in epochs for row in rows for pair in row)
        assert {seen[pair] - turns * int(weight) for pair in range(40, 160)} <= {1, 2}
        assert {sum(map(len, rows)) for rows in epochs} == {40 + round(120 * weight)}


def test_a_batch_depends_only_on_the_seed_and_the_step():
    used, fresh, other = (loader_of(numbered_pairs(200), [(200, 1)], 8, 16, seed) for seed in (0, 0, 1))
    in_order = [used.batch(step, np.arange(8)) for step in range(1, 30)]
    part = fresh.batch(23, np.array([5, 2, 9]))
    jax.tree.map(lambda whole, rows: np.testing.assert_array_equal(whole[[5, 2]], rows[:2]), in_order[22], part)
    assert not part.target.segments[2].any()
    assert not np.array_equal(other.batch(23, np.arange(8)).labels, in_order[22].labels)


def test_prefetching_keeps_the_order_and_passes_errors_on():
    assert list(prefetch(lambda step: step * 2, range(7))) == [0, 2, 4, 6, 8, 10, 12]
    with pytest.raises(ZeroDivisionError):
        list(prefetch(lambda step: 1 / step, [2, 1, 0]))
