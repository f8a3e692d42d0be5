"""In bfloat16, each kernel's value and gradients are as near to float64 as its plain function's are."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import equations
from tests.support.bfloat16 import error, in_float64, stages
from tests.support.wrong_kernels import loss_that_rounds_its_terms_apart
from transformer import Mask, scaled_dot_product_attention
from transformer.kernels.attention import attend
from transformer.kernels.dropout import dropout
from transformer.kernels.fused_attention import attend_fused, cudnn, splash
from transformer.kernels.head import Head
from transformer.kernels.loss import cross_entropy, label_log_probabilities, plain_cross_entropy
from transformer.kernels.r_drop import plain_r_drop_loss, r_drop_loss
from transformer.kernels.targets import Targets
from transformer.sharding.mesh import data_parallel_mesh


@pytest.fixture(scope="module")
def activations(trained):
    """What the kernels get at each stage. The last is the trained model, sure of its own choices, as at convergence."""
    config, loader, weights = stages(trained)
    batch = loader.batch(1, np.arange(config.rows))

    @jax.jit
    def of(parameters):
        model = equations.Model(config.model, parameters)
        x = model.norm("decoder.layers.0.self_attention_residual", model.embed(batch.target))
        hidden = model.hidden(batch).reshape(-1, x.shape[-1])
        return hidden, parameters["embedding.table"], model.heads("decoder.layers.0.self_attention", x, x)

    found = {stage: (*of(parameters), batch.labels.ravel()) for stage, parameters in weights.items()}
    hidden, table, qkv, _ = found["trained"]
    choices = (hidden @ table.T).argmax(-1)
    lead = 8 * table[choices] / (table[choices] ** 2).sum(-1, keepdims=True)  # Adds 8 to each choice's logit.
    found["confident"] = (2 * hidden + lead, table, [3 * x for x in qkv], choices)
    return batch, found


def errors(function, truth, inputs):
    def with_gradients(function, *inputs):
        value, backward = jax.vjp(function, *inputs)
        cotangent = jnp.cos(jnp.arange(value.size, dtype=jnp.float32)).astype(jnp.bfloat16)
        return value, *backward(cotangent.reshape(value.shape).astype(value.dtype))

    ours = jax.device_get(jax.jit(functools.partial(with_gradients, function))(*inputs))
    with jax.enable_x64():
        exact = jax.device_get(jax.jit(functools.partial(with_gradients, truth))(*in_float64(inputs)))
    return np.array([error(*pair) for pair in zip(ours, exact, strict=True)])


def assert_no_worse(tuned, plain, truth, *inputs):
    of_tuned, of_plain = errors(tuned, truth, inputs), errors(plain, truth, inputs)
    assert (of_tuned <= 1.5 * of_plain + 1e-5).all(), (of_tuned, of_plain)
    assert of_plain.max() < 0.1


def for_the_loss(activations, stage):
    batch, found = activations
    hidden, table, _, labels = found[stage]
    weights = (batch.target.segments.ravel() > 0).astype(np.float32)
    return hidden.astype(jnp.bfloat16), table, jnp.asarray(labels), jnp.asarray(weights)


def assert_right_cross_entropy(kernel, hidden, table, labels, weights, smoothing):
    assert_no_worse(
        lambda h, e: kernel(h, Head(e), Targets(labels, smoothing), weights, 100),
        lambda h, e: plain_cross_entropy(h, Head(e), Targets(labels, smoothing), weights),
        lambda h, e: equations.cross_entropy(h @ e.T, labels, weights, smoothing),
        hidden,
        table,
    )


STAGES = [("random", 0.1), ("trained", 0.1), ("confident", 0.0)]


@pytest.mark.parametrize(("stage", "smoothing"), STAGES)
def test_cross_entropy(activations, stage, smoothing):
    assert_right_cross_entropy(cross_entropy, *for_the_loss(activations, stage), smoothing)


def test_a_loss_that_rounds_its_terms_apart_does_not_pass(activations):
    with pytest.raises(AssertionError):
        assert_right_cross_entropy(loss_that_rounds_its_terms_apart, *for_the_loss(activations, "confident"), 0.0)


@pytest.mark.parametrize(("stage", "smoothing"), STAGES)
def test_r_drop(activations, stage, smoothing):
    hidden, table, labels, weights = for_the_loss(activations, stage)
    noise = np.random.default_rng(0).normal(1, 0.05, (len(hidden), 2, hidden.shape[1]))
    assert_no_worse(
        lambda h, e: r_drop_loss(h, Head(e), Targets(labels, smoothing), weights, 5.0, 100),
        lambda h, e: plain_r_drop_loss(h, Head(e), Targets(labels, smoothing), weights, 5.0),
        lambda h, e: equations.r_drop(h[:, 0] @ e.T, h[:, 1] @ e.T, labels, weights, smoothing, 5.0),
        hidden[:, None] * jnp.asarray(noise, jnp.bfloat16),
        table,
    )


@pytest.mark.parametrize("stage", ["random", "trained"])
def test_scoring(activations, stage):
    hidden, table, labels, _ = for_the_loss(activations, stage)
    with jax.enable_x64():
        exact = np.asarray(jax.nn.log_softmax(jnp.inner(*in_float64((hidden, table)))))[np.arange(len(labels)), labels]
    assert error(label_log_probabilities(hidden, Head(table), labels, labels >= 0, 100), exact) < 2**-8


KERNELS = {
    "attend": lambda q, k, v, mask, scale: attend(q, k, v, mask.dense(), None, scale, lambda weights: weights)[0],
    # On other devices than their own, these two run in JAX's interpreter and as JAX's reference.
    "splash": functools.partial(attend_fused, functools.partial(splash, interpret=jax.default_backend() != "tpu")),
    "cudnn": functools.partial(attend_fused, functools.partial(cudnn, implementation="xla")),
}


@pytest.mark.parametrize("stage", ["random", "trained"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_attention(activations, kernel, stage):
    batch, found = activations
    # Four rows end to end make one of 128, as Splash needs.
    q, k, v = (x[:4].swapaxes(0, 1).reshape(1, x.shape[1], 128, -1).astype(jnp.bfloat16) for x in found[stage][2])
    positions, segments = jnp.asarray(batch.target.positions[:4]), jnp.asarray(batch.target.segments[:4])
    segments = jnp.where(segments > 0, segments + 32 * jnp.arange(4)[:, None], 0)
    mask = Mask(*[segments.reshape(1, 128)] * 2, *[positions.reshape(1, 128)] * 2, causal=True)
    with jax.set_mesh(data_parallel_mesh(jax.devices()[:1])):
        assert_no_worse(
            lambda *qkv: KERNELS[kernel](*qkv, mask, q.shape[-1] ** -0.5),
            lambda *qkv: scaled_dot_product_attention(*qkv, mask.dense())[0],
            lambda *qkv: equations.attention(*qkv, mask.dense()),
            *(q, k, v),
        )


def test_dropout(activations):
    hidden, key = for_the_loss(activations, "trained")[0], jax.random.key(0)
    is_kept = np.asarray(dropout(jnp.ones(hidden.shape), 0.1, key)) > 0

    def plain(x):
        return jnp.where(is_kept, x / 0.9, 0)

    assert_no_worse(lambda x: dropout(x, 0.1, key), plain, plain, hidden)
