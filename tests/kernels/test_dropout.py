import jax
import jax.numpy as jnp
import numpy as np
import pytest

from transformer.kernels.dropout import dropout

ONES = jnp.ones((64, 64, 128))


def kept(seed, rate=0.5):
    return np.asarray(dropout(ONES, rate, jax.random.key(seed))) > 0


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5])
def test_the_rate_and_the_scale_are_bernoullis(rate):
    output = np.asarray(dropout(ONES, rate, jax.random.key(0)))
    np.testing.assert_allclose(np.unique(output), [0, 1 / (1 - rate)], rtol=1e-6)
    assert abs((output == 0).mean() - rate) < 4 * (rate * (1 - rate) / output.size) ** 0.5


def test_elements_are_independent_across_every_axis_and_across_keys():
    first = kept(0)
    others = [np.roll(first, shift, axis) for axis in range(3) for shift in (1, 2, 7, 16)] + [kept(1), kept(2)]
    for other in others:
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 4 / first.size**0.5


def test_counts_along_each_axis_vary_as_a_binomial_does():
    for axis, size in enumerate(ONES.shape):
        assert kept(3).sum(axis).var() == pytest.approx(size / 4, rel=0.1)


def test_a_microbatch_gets_its_rows_of_the_global_mask():
    key = jax.random.key(0)
    np.testing.assert_array_equal(dropout(ONES[:8], 0.3, key, first_row=24), dropout(ONES, 0.3, key)[24:32])
