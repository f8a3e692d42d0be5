import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import transformer
from tests.support.configs import tiny
from transformer.config.resolving import resolve
from transformer.training.optimizer import make_optimizer, make_schedule, moving_average

RNG = np.random.default_rng(0)
SHAPES = {"embedding.table": (9, 4), "inner.kernel": (4, 6), "inner.bias": (6,)}
WEIGHTS, *GRADIENTS = ({name: jnp.asarray(RNG.normal(size=shape)) for name, shape in SHAPES.items()} for _ in range(4))


def learning_rate(config, step):
    return make_schedule(config)(step - 1)


def settings(**values):
    return tiny(**{f"optimizer__{key}": value for key, value in values.items()}).optimizer


def ours(**values):
    """At a rate of -1, its updates are the directions."""
    return make_optimizer(settings(**values), lambda count: -1.0)


def directions(optimizer):
    state, update, found = optimizer.init(WEIGHTS), jax.jit(optimizer.update), []
    for gradients in GRADIENTS:
        direction, state = update(gradients, state, WEIGHTS)
        found.append(direction)
    return found


@pytest.mark.parametrize("step", [1, 100, 4000, 4001, 100_000])
def test_bases_schedule_is_equation_3(step):
    config = resolve(transformer.load_config("base")).optimizer
    assert learning_rate(config, step) == pytest.approx(512**-0.5 * min(step**-0.5, step * 4000**-1.5), rel=1e-5)


def test_linear_and_constant_schedules():
    def rates(**values):
        return [float(learning_rate(settings(learning_rate=1, **values), step)) for step in range(1, 8)]

    assert rates(schedule="linear", warmup_steps=2, decay_steps=5) == [0.5, 1, 0.75, 0.5, 0.25, 0, 0]
    assert rates(schedule="linear", warmup_steps=8, decay_steps=7) == [step / 8 for step in range(1, 8)]
    assert rates(schedule="constant", warmup_steps=0) == [1] * 7


def test_cosine_is_optaxs():
    config = settings(learning_rate=2, schedule="cosine", warmup_steps=3, decay_steps=10)
    theirs = optax.warmup_cosine_decay_schedule(0, 2, warmup_steps=3, decay_steps=11)
    for step in range(1, 14):
        assert learning_rate(config, step) == pytest.approx(float(theirs(step)), abs=1e-6)


def test_adafactor_is_optaxs_without_the_weights_scale_and_with_our_decay():
    found = directions(ours(name="adafactor", weight_decay=0.1, options={"min_dim_size_to_factor": 2}))[-1]
    theirs = directions(optax.adafactor(-1.0, min_dim_size_to_factor=2, multiply_by_parameter_scale=False))[-1]
    for name, weight in WEIGHTS.items():
        np.testing.assert_allclose(found[name], theirs[name] + 0.1 * weight * (weight.ndim > 1), atol=1e-6)


def test_adam_with_clipping_and_decay_follows_its_equations():
    first, second = dict.fromkeys(SHAPES, 0), dict.fromkeys(SHAPES, 0)
    for t, found in enumerate(directions(ours(clip_norm=2, weight_decay=0.1)), 1):
        norm = sum((g**2).sum() for g in GRADIENTS[t - 1].values()) ** 0.5
        for name, gradient in GRADIENTS[t - 1].items():
            clipped = gradient * min(1, 2 / norm)
            first[name], second[name] = 0.9 * first[name] + 0.1 * clipped, 0.98 * second[name] + 0.02 * clipped**2
            adam = first[name] / (1 - 0.9**t) / ((second[name] / (1 - 0.98**t)) ** 0.5 + 1e-9)
            np.testing.assert_allclose(found[name], adam + 0.1 * WEIGHTS[name] * (name != "inner.bias"), atol=1e-5)


def test_muon_is_optaxs_on_linear_maps_and_adam_elsewhere():
    muon, adam = (directions(ours(name=name))[-1] for name in ("muon", "adam"))
    theirs = directions(optax.contrib.muon(1.0, consistent_rms=0.2))[-1]
    np.testing.assert_allclose(muon["inner.kernel"], -theirs["inner.kernel"], atol=1e-5)
    for name in ("embedding.table", "inner.bias"):
        np.testing.assert_allclose(muon[name], adam[name], atol=1e-6)


def test_the_moving_average_weights_steps_geometrically():
    average, values = {"w": 0.0}, [3.0, 1.0, 4.0, 1.5]
    for step, value in enumerate(values, 1):
        average = moving_average(average, {"w": value}, 0.8, step)
    assert average["w"] == pytest.approx(np.average(values, weights=0.8 ** np.arange(3, -1, -1)), rel=1e-5)
