import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import equations
from transformer.kernels.head import Head
from transformer.kernels.loss import cross_entropy, label_log_probabilities, plain_cross_entropy
from transformer.kernels.matmul import cpu_linear
from transformer.kernels.r_drop import plain_r_drop_loss, r_drop_loss
from transformer.kernels.targets import Targets
from transformer.sharding.devices import loss_chunk

RNG = np.random.default_rng(0)
HIDDEN, TABLE, BIAS = (jnp.asarray(RNG.normal(size=shape), jnp.float32) for shape in [(37, 8), (101, 8), 101])
LABELS, WEIGHTS = jnp.asarray(RNG.integers(101, size=37)), jnp.asarray(RNG.random(37) < 0.8, jnp.float32)
HEADS = {"tied": Head(TABLE), "scaled-biased": Head(TABLE, BIAS, 0.3)}


def logits(hidden, head):
    return head.scale * hidden @ head.table.T + (0 if head.bias is None else head.bias)


def assert_all_equal(hidden, head, truth, *losses):
    expected, *results = (
        jax.jit(jax.value_and_grad(lambda h, e, loss=loss: loss(h, e) / 7, (0, 1)))(hidden, head)
        for loss in (truth, *losses)
    )
    for result in results:
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), result, expected)


@pytest.mark.parametrize(
    ("smoothing", "chunk", "head"), [(0.0, 8, "tied"), (0.1, 5, "scaled-biased"), (0.3, 256, "tied")]
)
def test_the_kernel_and_the_plain_loss_equal_the_definition_with_its_gradients(smoothing, chunk, head):
    assert_all_equal(
        HIDDEN,
        HEADS[head],
        lambda h, e: equations.cross_entropy(logits(h, e), LABELS, WEIGHTS, smoothing),
        lambda h, e: cross_entropy(h, e, Targets(LABELS, smoothing), WEIGHTS, chunk),
        lambda h, e: plain_cross_entropy(h, e, Targets(LABELS, smoothing), WEIGHTS),
    )


@pytest.mark.parametrize(("smoothing", "chunk", "alpha"), [(0.0, 1, 1.0), (0.1, 10, 5.0), (0.3, 256, 0.0)])
def test_r_drop_equals_its_definition_with_its_gradients(smoothing, chunk, alpha):
    assert_all_equal(
        jnp.stack([HIDDEN, HIDDEN[::-1]], 1),
        HEADS["scaled-biased"],
        lambda h, e: equations.r_drop(logits(h[:, 0], e), logits(h[:, 1], e), LABELS, WEIGHTS, smoothing, alpha),
        lambda h, e: r_drop_loss(h, e, Targets(LABELS, smoothing), WEIGHTS, alpha, chunk),
        lambda h, e: plain_r_drop_loss(h, e, Targets(LABELS, smoothing), WEIGHTS, alpha),
    )


def test_teachers_of_other_widths_are_mixed_with_the_label():
    outputs, heads = (HIDDEN[::-1], HIDDEN[:, :5]), (HEADS["scaled-biased"], Head(TABLE[:, 3:]))
    targets = Targets(LABELS, 0.1, outputs, heads, teacher_weight=0.7)
    taught = sum(jax.nn.softmax(logits(*teacher)) for teacher in zip(outputs, heads, strict=True)) / 2

    def truth(h, e):
        from_teachers = -(WEIGHTS[:, None] * taught * jax.nn.log_softmax(logits(h, e))).sum()
        return 0.7 * from_teachers + 0.3 * equations.cross_entropy(logits(h, e), LABELS, WEIGHTS, 0.1)

    assert_all_equal(HIDDEN, HEADS["tied"], truth, lambda h, e: cross_entropy(h, e, targets, WEIGHTS, 16))


@pytest.mark.parametrize("trained", [0, (0, 1)], ids=["frozen-head", "trained-head"])
def test_chunks_with_no_weight_are_skipped(trained):
    """Their logits would make everything NaN."""
    weights, head, targets = (jnp.arange(37) % 9 == 4) * 0.5, HEADS["scaled-biased"], Targets(LABELS, 0.1)
    spoilt = jnp.where((weights == 0)[:, None] & (jnp.arange(37) > 20)[:, None], jnp.nan, HIDDEN)
    found = jax.value_and_grad(lambda h, e: cross_entropy(h, e, targets, weights, 8), trained)(spoilt, head)
    expected = jax.value_and_grad(lambda h, e: plain_cross_entropy(h, e, targets, weights), trained)(HIDDEN, head)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), found, expected)


def test_a_frozen_head_gets_no_gradient():
    def products(trained):
        gradient = jax.grad(lambda h, e: cross_entropy(h, e, Targets(LABELS), WEIGHTS, 8), trained)
        return str(jax.make_jaxpr(gradient)(HIDDEN, HEADS["tied"])).count("dot_general")

    assert (products(0), products((0, 1))) == (2, 3)


@pytest.mark.parametrize("outputs", [5, 101])
def test_the_product_for_a_cpu_has_the_plain_one_s_gradients(outputs):
    assert_all_equal(
        HIDDEN, TABLE[:outputs].T, lambda x, w: jnp.sin(x @ w).sum(), lambda x, w: jnp.sin(cpu_linear(x, w)).sum()
    )


def test_label_log_probabilities():
    head = HEADS["scaled-biased"]
    expected = jax.nn.log_softmax(logits(HIDDEN, head))[np.arange(37), LABELS]
    for is_wanted in (LABELS >= 0, LABELS % 3 == 0):
        found = label_log_probabilities(HIDDEN, head, LABELS, is_wanted, 8)
        np.testing.assert_allclose(found, expected * is_wanted, atol=1e-5)


@pytest.mark.parametrize(("platform", "most_bytes"), [("cpu", 2**27), ("tpu", 2**30)])
@pytest.mark.parametrize("teachers", [0, 3])
def test_the_logits_held_are_bounded_at_256000_pieces(platform, most_bytes, teachers):
    chunk = loss_chunk(SimpleNamespace(platform=platform), 256_000)

    def loss(hidden, head):
        targets = Targets(jnp.zeros(25_000, int), 0.1, (hidden,) * teachers, (head,) * teachers)
        return cross_entropy(hidden, head, targets, jnp.ones(25_000), chunk)

    hidden, table = (jax.ShapeDtypeStruct((rows, 8), jnp.float32) for rows in (25_000, 256_000))
    program = str(jax.make_jaxpr(jax.grad(loss, (0, 1)))(hidden, Head(table)))
    tokens = max(np.prod(list(map(int, shape.split(",")))) for shape in re.findall(r"\[([\d,]+),256000\]", program))
    assert most_bytes / 4 < 4 * 256_000 * tokens * (1 + teachers) <= most_bytes
