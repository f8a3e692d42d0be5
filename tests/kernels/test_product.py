import jax
import jax.numpy as jnp
import numpy as np
import pytest

from transformer.kernels.product import product, transposed


def whole_numbers(rng, *shape):
    """Small enough that bfloat16 holds them, and every sum of their products, exactly."""
    return rng.integers(-1, 2, shape)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 1, 3), (1, 7, 1), (64, 32, 48), (201, 129, 67), (2, 3, 48, 33, 40)])
def test_the_product_and_its_gradients_are_numpys(shape, dtype):
    rng, (*batch, rows, inner, columns) = np.random.default_rng(0), shape
    a, b, g = (whole_numbers(rng, *batch, *sides) for sides in [(rows, inner), (inner, columns), (rows, columns)])

    @jax.jit
    def results(a, b, g):
        result, pull_back = jax.vjp(product, a, b)
        return result, *pull_back(g), product(transposed(a), g)

    a_t, b_t = a.swapaxes(-1, -2), b.swapaxes(-1, -2)
    found = results(*(jnp.asarray(x, dtype) for x in (a, b, g)))
    for result, expected in zip(found, (a @ b, g @ b_t, a_t @ g, a_t @ g), strict=True):
        assert result.dtype == dtype
        np.testing.assert_array_equal(result.astype(int), expected)


def test_a_float32_result_is_not_rounded_to_bfloat16():
    ones = jnp.ones((1, 257), jnp.bfloat16)
    assert product(ones, ones.T, jnp.float32).item() == 257


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_gets_plain_products(platform):
    def program(platform):
        x, gradient = jnp.ones((8, 8), jnp.bfloat16), jax.grad(lambda a, b: product(a, b).sum(), (0, 1))
        return jax.jit(gradient).trace(x, x).lower(lowering_platforms=(platform,)).as_text()

    assert "concatenate" in program("cpu")
    assert "concatenate" not in program(platform)
