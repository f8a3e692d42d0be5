import jax
import jax.numpy as jnp
import numpy as np
import pytest

from transformer.kernels.experts import mixture, plain_mixture


def network(times, x, inner, outer):
    return times(jnp.tanh(times(x, inner)), outer)


@jax.jit
def both(kernels, x, chosen, gates):
    def with_gradients(function):
        output, backward = jax.vjp(
            lambda *inputs: function(network, inputs[0], inputs[1], chosen, inputs[2]), kernels, x, gates
        )
        return output, backward(jnp.cos(output))

    return with_gradients(mixture), with_gradients(plain_mixture)


@pytest.mark.parametrize("shares", [[1, 1, 1, 1, 1], [0, 0, 0, 1, 0], [5, 1, 0, 0, 30], [1, 0, 0, 0, 0]])
def test_only_the_chosen_experts_give_the_plain_sum_however_uneven_the_load(shares):
    """The first share is padding's, which chooses no expert."""
    rng = np.random.default_rng(0)
    kernels = [rng.normal(size=shape).astype(np.float32) for shape in ((4, 6, 5), (4, 5, 6))]
    x, gates = (rng.normal(size=(3, 23, depth)).astype(np.float32) for depth in (6, 2))
    chosen = rng.choice(np.arange(-1, 4), gates.shape, p=np.array(shares) / sum(shares))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4), *both(kernels, x, chosen, gates))
