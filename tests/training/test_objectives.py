"""The objectives of preferences and rewards, against TRL, their equations and lists of every output."""

import dataclasses
import itertools
from pathlib import Path

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest

import transformer
from tests.support.configs import tiny
from transformer.data.batch import Batch, Example, Examples, Sequences
from transformer.kernels.head import Head
from transformer.model.state import ModelDef
from transformer.training.objectives import cpo, dpo, grpo, minimum_risk
from transformer.training.sampling import Group, lay_out

TRL = dict(np.load(Path(__file__).with_name("trl_outputs.npz")))


@dataclasses.dataclass
class Given:
    """A model whose logits are those of the rows that a batch's tokens name."""

    logits: jax.Array
    head = Head(jnp.eye(7))

    def eval(self):
        pass

    def __call__(self, source, target):
        return self.logits[target.tokens[:, 0]]


def rows(chosen, **fields):
    mask = TRL["mask"][chosen]
    return Batch(
        None, Sequences(np.array(chosen)[:, None] + 0 * mask, mask, mask), TRL["labels"][chosen], fields=fields
    )


def reference(batch, temperature=1.0):
    return TRL["reference"][batch.target.tokens[:, 0]] * batch.weights


def mean(loss):
    return loss.total / loss.weight


@pytest.mark.parametrize("name", ["dpo", "grpo"])
def test_the_loss_and_its_gradient_equal_trls(name):
    rewards = TRL["rewards"]
    of_groups = {"group_mean": rewards.mean(1), "group_deviation": rewards.std(1, ddof=1)}
    fields = {"reward": rewards.reshape(6, 1)} | {key: x.repeat(3)[:, None] for key, x in of_groups.items()}

    def loss(logits):
        if name == "dpo":
            return mean(dpo.objective(Given(logits), rows([0, 1, 2]), {}, rows([3, 4, 5]), reference))
        return mean(grpo.objective(Given(logits), rows([*range(6)], **fields), {"temperature": 1.0}, reference))

    value, gradient = jax.jit(jax.value_and_grad(loss))(TRL["logits"])
    np.testing.assert_allclose(value, TRL[f"{name}.loss"], rtol=1e-5)
    np.testing.assert_allclose(gradient, TRL[f"{name}.gradient"], atol=1e-6)


def test_cpo_is_the_preference_loss_without_a_reference_plus_cross_entropy():
    log_p = np.take_along_axis(np.asarray(jax.nn.log_softmax(TRL["logits"])), TRL["labels"][..., None], -1)[..., 0]
    chosen, rejected = (log_p * TRL["mask"]).sum(1).reshape(2, 3)
    expected = np.log1p(np.exp(0.3 * (rejected - chosen))) - 2 * chosen / TRL["mask"][:3].sum(1)
    loss = cpo.objective(Given(jnp.array(TRL["logits"])), rows([0, 1, 2]), {"beta": 0.3, "alpha": 2}, rows([3, 4, 5]))
    assert mean(loss) == pytest.approx(expected.mean(), rel=1e-5)
    assert loss.metrics["accuracy"] == (chosen > rejected).sum()


@pytest.mark.parametrize("encoder_layers", [1, 0])
def test_the_mean_of_sampled_gradients_approaches_the_exact_one(encoder_layers):
    """Three tokens, of which 0 ends an output, and at most two of them."""
    config = tiny(model__num_encoder_layers=encoder_layers, model__output_bias=True, model__logit_cap=3.0)
    model_def, row_lengths = ModelDef.of(config, 3, dtype="float32"), (4 * encoder_layers, 4)
    weights, source = jax.jit(lambda: model_def.initial(model_def.graph.parameters))(), [1, 2]
    outputs = [[0], *map(list, itertools.product((1, 2), range(3)))]
    rewards, options = np.array([3.0, 0, 5, 1, 9, 2, 4]), {"temperature": 0.7, "samples": 3}
    every = Examples.of([Example(source, one) for one in outputs], 0).batch(np.arange(7), np.arange(7), 7, row_lengths)

    every = jax.tree.map(jnp.asarray, every)

    def probabilities(weights):
        model = model_def.merge(weights)
        log_p = jax.nn.log_softmax(model.head(model(every.source, every.target)) / options["temperature"])
        return jnp.exp((jnp.take_along_axis(log_p, every.labels[..., None], -1)[..., 0] * every.weights).sum(1))

    @jax.jit
    def sampled(weights, batch):
        def loss(weights):
            return mean(minimum_risk.objective(model_def.merge(weights), batch, options, lambda *_: 0))

        return jax.value_and_grad(loss)(weights)

    (risk, p), exact = jax.jit(
        jax.value_and_grad(lambda w: (-probabilities(w) @ rewards, probabilities(w)), has_aux=True)
    )(weights)
    assert p.sum() == pytest.approx(1, abs=1e-5)
    rng, p, exact, found, errors = (
        np.random.default_rng(0),
        np.float64(p),
        jax.flatten_util.ravel_pytree(exact)[0],
        [],
        [],
    )
    for _ in range(100):
        draws = rng.choice(7, (32, 3), p=p / p.sum())
        groups = [Group(source, 0, 0, [outputs[n] for n in own], rewards[own].tolist()) for own in draws]
        value, gradient = sampled(weights, *lay_out(groups, row_lengths, np.arange(96)))
        found.append([value, *np.asarray(jax.flatten_util.ravel_pytree(gradient)[0])])
        errors.append(np.linalg.norm(np.mean(found, axis=0)[1:] - exact) / np.linalg.norm(exact))
    assert errors[-1] < 0.05 < max(errors[:3])
    assert np.mean(found, axis=0)[0] == pytest.approx(float(risk), rel=0.03)


def test_sums_by_example_follow_the_segments():
    segments = np.array([[1, 1, 2, 0], [1, 2, 3, 3]])
    batch = Batch(None, Sequences(segments, segments, segments), segments)
    values = np.array([[1.0, 2, 4, 8], [1, 2, 4, 8]])
    assert transformer.sum_by_example(values, batch).tolist() == [[3, 4, 0, 0], [1, 2, 12, 0]]
