import jax
import jax.numpy as jnp
import numpy as np
import pytest

from transformer import Mask, scaled_dot_product_attention
from transformer.kernels.attention import attend


def test_the_worked_value():
    k, v = [[10, 0, 0], [0, 10, 0], [0, 0, 10], [0, 0, 10]], [[1, 0], [10, 0], [100, 5], [1000, 6]]
    output, weights = scaled_dot_product_attention([[0, 10, 0]], k, v)
    np.testing.assert_allclose(weights, [[0, 1, 0, 0]], atol=1e-6)
    np.testing.assert_allclose(output, [[10, 0]], atol=1e-5)


def test_equation_1_with_unequal_lengths_and_depths():
    rng = np.random.default_rng(0)
    q, k, v = rng.normal(size=(2, 3, 4)), rng.normal(size=(2, 5, 4)), rng.normal(size=(2, 5, 7))
    mask = np.tri(3, 5, dtype=bool)
    terms = np.exp(q @ k.swapaxes(1, 2) / 2) * mask
    expected = terms / terms.sum(-1, keepdims=True)
    output, weights = scaled_dot_product_attention(q, k, v, mask)
    np.testing.assert_allclose(weights, expected, atol=1e-6)
    np.testing.assert_allclose(output, expected @ v, atol=1e-5)


def test_a_mask_keeps_to_its_segment_and_the_past():
    segments, positions = jnp.array([[1, 1, 2, 0]]), jnp.array([[0, 1, 0, 0]])
    dense = Mask(segments, segments, positions, positions, causal=True).dense()
    assert dense[0, 0].astype(int).tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize("causal", [False, True])
def test_the_kernel_equals_the_plain_function_with_its_gradients(causal):
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(2, 3, *shape)).astype(np.float32) for shape in [(4, 9), (5, 9), (5, 6)])
    queries, keys = jnp.array([[1, 1, 2, 0], [0, 0, 0, 0]]), jnp.array([[1, 2, 2, 2, 0], [0, 0, 0, 0, 0]])
    mask = Mask(queries, keys, jnp.array([[0, 1, 0, 0]] * 2), jnp.array([[0, 0, 1, 2, 0]] * 2), causal)

    def with_gradients(function):
        return jax.jit(lambda *qkv: (function(*qkv), jax.grad(lambda x: jnp.sin(function(*x)[0]).sum())(qkv)))(q, k, v)

    tuned = with_gradients(lambda *qkv: attend(*qkv, mask.dense(), None, 1 / 3, lambda weights: weights))
    plain = with_gradients(lambda *qkv: scaled_dot_product_attention(*qkv, mask.dense()))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), tuned, plain)
    assert not tuned[0][0][1].any()
