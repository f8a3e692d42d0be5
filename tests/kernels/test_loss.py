import jax
import jax.numpy as jnp
import numpy as np
import pytest

from transformer.kernels.loss import cross_entropy, label_log_probabilities, plain_cross_entropy

RNG = np.random.default_rng(0)
HIDDEN, TABLE = (jnp.asarray(RNG.normal(size=shape), jnp.float32) for shape in [(37, 8), (101, 8)])
LABELS, WEIGHTS = jnp.asarray(RNG.integers(101, size=37)), jnp.asarray(RNG.random(37) < 0.8, jnp.float32)
LOGITS = np.asarray(HIDDEN @ TABLE.T, float)
LOG_P = LOGITS - np.log(np.exp(LOGITS).sum(-1, keepdims=True))


def test_the_plain_loss_is_the_definition():
    expected = -(0.9 * LOG_P[np.arange(37), LABELS] + 0.1 * LOG_P.mean(-1)) @ np.asarray(WEIGHTS)
    assert plain_cross_entropy(HIDDEN, TABLE, LABELS, WEIGHTS, 0.1) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("smoothing", "chunk"), [(0.0, 8), (0.1, 5), (0.3, 256)])
def test_the_kernel_equals_the_plain_loss_with_its_gradients(smoothing, chunk):
    def with_gradients(loss, *extra):
        scaled = jax.value_and_grad(lambda h, e: loss(h, e, LABELS, WEIGHTS, smoothing, *extra) / 7, (0, 1))
        return jax.jit(scaled)(HIDDEN, TABLE)

    tuned, plain = with_gradients(cross_entropy, chunk), with_gradients(plain_cross_entropy)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5), tuned, plain)


def test_the_kernel_never_holds_all_the_logits():
    def program(loss, *extra):
        return str(jax.make_jaxpr(jax.grad(lambda h: loss(h, TABLE, LABELS, WEIGHTS, 0.1, *extra)))(HIDDEN))

    assert "[37,101]" in program(plain_cross_entropy)
    assert "[8,101]" in program(cross_entropy, 8)
    assert not any(f"[{tokens},101]" in program(cross_entropy, 8) for tokens in (37, 40, "5,8"))


def test_label_log_probabilities():
    np.testing.assert_allclose(
        label_log_probabilities(HIDDEN, TABLE, LABELS, 8), LOG_P[np.arange(37), LABELS], atol=1e-5
    )
