"""Opens workdirs for use. It never writes to them, so a run in progress is safe."""

import os
from collections.abc import Sequence

import jax
from jax.sharding import Mesh

from transformer.config import fields, schema
from transformer.config.schema import Config
from transformer.errors import UserError
from transformer.inference.ensemble import Ensemble
from transformer.inference.translator import Translator
from transformer.model.blueprint import Blueprint
from transformer.runs.checkpoints import Checkpoints
from transformer.runs.weights import load_weights
from transformer.runs.workdir import Workdir
from transformer.sharding.mesh import data_parallel_mesh
from transformer.sharding.runtime import keep_compiled_programs
from transformer.storage import Location


def load(
    workdir: Location | Sequence[Location],
    *,
    checkpoint: str | int | None = None,
    average_last: int | None = None,
    trust_code: bool = False,
) -> Translator:
    """The model in a workdir, or an ensemble of several, which decodes with the first one's settings.

    `checkpoint` is best, last, average, ema or a step; by default, each run's own `decode.checkpoint`. A run that names
    a researcher's module opens only with `trust_code`, because opening it imports that module.
    """
    workdirs = [Workdir(path) for path in ([workdir] if isinstance(workdir, str | os.PathLike) else workdir)]
    if not workdirs:
        raise UserError("Name at least one workdir.")
    configs, vocabularies = [run.read_config() for run in workdirs], [run.read_vocabulary() for run in workdirs]
    keep_compiled_programs()
    mesh, blueprints, parameters = local_mesh(), [], []
    for run, config, vocabulary in zip(workdirs, configs, vocabularies, strict=True):
        run.require_trust(config, trust_code)
        if vocabulary.sha256 != vocabularies[0].sha256:
            raise UserError(
                f"{run} and {workdirs[0]} have different vocabularies, so they cannot be an ensemble. "
                f"Train one with --config.data.vocabulary={workdirs[0].vocabulary_file}."
            )
        if _direction(config) != _direction(configs[0]):
            raise UserError(
                f"{run} is {_direction(config)} and {workdirs[0]} is {_direction(configs[0])}. An ensemble needs one."
            )
        which = (
            config.decode.checkpoint
            if checkpoint is None
            else fields.convert(schema.Checkpoint, checkpoint, "checkpoint")
        )
        count = (
            config.decode.average_last
            if average_last is None
            else fields.convert(schema.Positive, average_last, "average_last")
        )
        if average_last is not None and which != "average":
            raise UserError(f"The checkpoint '{which}' ignores --average_last. Add --checkpoint=average.")
        blueprints.append(Blueprint.of(config, vocabulary.size))
        abstract = blueprints[-1].abstract_parameters(mesh)
        parameters.append(load_weights(Checkpoints(run, config, vocabulary), which, count, abstract))
    return Translator(configs[0], vocabularies[0], Ensemble(tuple(parameters), tuple(blueprints), mesh))


def local_mesh() -> Mesh:
    return data_parallel_mesh(jax.local_devices())


def _direction(config: Config) -> str:
    return "-".join(filter(None, (config.data.source_language, config.data.target_language)))
