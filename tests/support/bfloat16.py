"""A model at its first step and after training, and the errors of a whole step in bfloat16 against float64."""

import dataclasses
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

import transformer
from tests.support import equations
from tests.support.models import initial_parameters, weights_of
from transformer.data.loader import Loader
from transformer.data.prepare import prepare
from transformer.model.state import ModelDef
from transformer.sharding.mesh import make_mesh
from transformer.training.optimizer import make_optimizer, make_schedule
from transformer.training.step import TrainStep


def error(ours, truth):
    a, b = (np.concatenate([np.ravel(x).astype(float) for x in jax.tree.leaves(tree)]) for tree in (ours, truth))
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def in_float64(arrays):
    return jax.tree.map(lambda x: jnp.asarray(np.asarray(x).astype(float)), arrays)


def stages(workdir):
    """The run's config, a loader of its text, and its weights as they were at the start and at the end."""
    run = transformer.load(workdir, checkpoint="last")
    data = prepare(run.config, run.tokenizer)
    loader = Loader.of(data.variants, run.config)
    weights = {"random": initial_parameters(ModelDef.of(run.config, run.tokenizer.size))}
    return run.config, loader, jax.device_get(weights | {"trained": weights_of(run)})


def changed(config, **groups):
    replace = dataclasses.replace
    return replace(config, **{group: replace(getattr(config, group), **keys) for group, keys in groups.items()})


def step_errors(workdir, optimizer):
    """For each stage, and for the tuned step and the plain one: the errors of the loss, the gradient and the update."""
    config, loader, weights = stages(workdir)
    sizes = 2 if jax.device_count() == 8 else 1
    config = changed(
        config,
        model={"dtype": "bfloat16", "dropout": 0.0},
        optimizer={"name": optimizer},
        mesh={"fsdp": sizes, "tensor": sizes},
    )
    truths = _in_float64(config, loader.batch(1, np.arange(config.rows)), weights)
    plain = changed(config, model={"attention": "plain"}, train={"fused_loss": False})
    errors = {stage: {} for stage in weights}
    for name, variant, devices in (("tuned", config, sizes**3), ("plain", changed(plain, mesh=_ALONE), 1)):
        mesh = make_mesh(variant, jax.devices()[:devices])
        step = TrainStep(variant, len(weights["random"]["embedding.table"]), mesh)
        compiled = step.lower().compile()
        for stage, before in weights.items():
            state, metrics = compiled(step.state.initial(before), step.batches.load(loader, 1), np.int32(1))
            update = jax.tree.map(np.subtract, jax.device_get(state.parameters), before)
            ours = metrics["loss"], _first_moments(state.optimizer), update
            errors[stage][name] = [error(*pair) for pair in zip(ours, truths[stage], strict=True)]
    return errors


_ALONE = {"fsdp": 1, "tensor": 1}


def _in_float64(config, batch, weights):
    def loss(parameters):
        real = batch.target.segments > 0
        logits = equations.Model(config.model, parameters).logits(batch)
        return equations.cross_entropy(logits, batch.labels, real, config.train.label_smoothing) / real.sum()

    @jax.jit
    def step(parameters):
        value, gradient = jax.value_and_grad(loss)(parameters)
        optimizer = make_optimizer(config.optimizer, make_schedule(config.optimizer))
        update, state = optimizer.update(gradient, optimizer.init(parameters), parameters)
        return value, _first_moments(state), update

    with jax.enable_x64():
        return {stage: jax.device_get(step(in_float64(parameters))) for stage, parameters in weights.items()}


def _first_moments(state):
    """After one step, these are the gradient times a constant."""
    return [leaf for path, leaf in jax.tree.leaves_with_path(state) if ".mu" in jax.tree_util.keystr(path)]


if __name__ == "__main__":
    print(json.dumps(step_errors(*sys.argv[1:])))
