import jax
import jax.numpy as jnp
import numpy as np
import pytest

from transformer.kernels.loss import cross_entropy, label_log_probabilities, plain_cross_entropy
from transformer.kernels.r_drop import r_drop_loss

RNG = np.random.default_rng(0)
HIDDEN, TABLE = (jnp.asarray(RNG.normal(size=shape), jnp.float32) for shape in [(37, 8), (101, 8)])
LABELS, WEIGHTS = jnp.asarray(RNG.integers(101, size=37)), jnp.asarray(RNG.random(37) < 0.8, jnp.float32)
LOGITS = np.asarray(HIDDEN @ TABLE.T, float)
LOG_P = LOGITS - np.log(np.exp(LOGITS).sum(-1, keepdims=True))


def with_gradients(loss, hidden, *settings):
    scaled = jax.value_and_grad(lambda h, e: loss(h, e, LABELS, WEIGHTS, *settings) / 7, (0, 1))
    return jax.jit(scaled)(hidden, TABLE)


def test_the_plain_loss_is_the_definition():
    expected = -(0.9 * LOG_P[np.arange(37), LABELS] + 0.1 * LOG_P.mean(-1)) @ np.asarray(WEIGHTS)
    assert plain_cross_entropy(HIDDEN, TABLE, LABELS, WEIGHTS, 0.1) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("smoothing", "chunk"), [(0.0, 8), (0.1, 5), (0.3, 256)])
def test_the_kernel_equals_the_plain_loss_with_its_gradients(smoothing, chunk):
    tuned = with_gradients(cross_entropy, HIDDEN, smoothing, chunk)
    plain = with_gradients(plain_cross_entropy, HIDDEN, smoothing)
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


def plain_r_drop(hidden, table, labels, weights, smoothing, alpha):
    """Half of Liang et al.'s objective: both cross-entropies, and α times the mean of the two divergences."""
    log_p, log_q = (jax.nn.log_softmax(hidden[:, i] @ table.T) for i in (0, 1))
    divergences = (jnp.exp(log_p) * (log_p - log_q) + jnp.exp(log_q) * (log_q - log_p)).sum(-1)
    both = sum(plain_cross_entropy(hidden[:, i], table, labels, weights, smoothing) for i in (0, 1))
    return (both + alpha * weights @ divergences / 2) / 2


@pytest.mark.parametrize(("smoothing", "chunk", "alpha"), [(0.0, 1, 1.0), (0.1, 10, 5.0), (0.3, 256, 0.0)])
def test_r_drop_equals_its_definition_with_its_gradients(smoothing, chunk, alpha):
    hidden = jnp.stack([HIDDEN, HIDDEN[::-1]], 1)
    tuned = with_gradients(r_drop_loss, hidden, smoothing, chunk, alpha)
    plain = with_gradients(plain_r_drop, hidden, smoothing, alpha)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), tuned, plain)
