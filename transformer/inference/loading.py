"""Opens workdirs for use. It never writes to them, so a run in progress is safe."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from jax.sharding import Mesh

from transformer.config import fields, schema
from transformer.config.schema import Config
from transformer.errors import UserError
from transformer.inference.ensemble import Ensemble
from transformer.inference.live import LiveModel
from transformer.inference.translator import Origin, Translator
from transformer.model.state import Arrays, Graph, ModelDef, split
from transformer.runs import code, migrations
from transformer.runs.checkpoints import Checkpoints
from transformer.runs.weights import chosen_steps, in_float32, load_weights
from transformer.runs.workdir import Workdir, workdir_and_checkpoint
from transformer.sharding.devices import compute_dtype
from transformer.sharding.mesh import local_mesh, make_mesh, splits_weights
from transformer.storage import Location, explaining_denial
from transformer.tokenizers.protocol import framing_of


@explaining_denial()
def load(
    workdir: Location | Sequence[Location],
    *,
    checkpoint: str | int | None = None,
    average_last: int | None = None,
    trust_code: bool = False,
    mesh: str | Mapping[str, int] | None = None,
) -> Translator:
    """The model in a workdir, or an ensemble of several, which decodes with the first one's settings.

    `checkpoint` is best, last, average, ema or a step; by default, each run's own `decode.checkpoint`. A run that names
    a researcher's module opens only with `trust_code`, because opening it imports that module. `mesh`, such as
    "fsdp=2,tensor=2", splits the weights among the devices.
    """
    workdirs = [Workdir(path) for path in ([workdir] if isinstance(workdir, str | os.PathLike) else workdir)]
    if not workdirs:
        raise UserError("Name at least one workdir.")
    for run in workdirs:
        name, which = fields.run_and_checkpoint(str(run))
        if which and not run.path.exists():
            raise UserError(f"There is no workdir {run}. Name {name}, with --checkpoint={which}.")
    configs, tokenizers = [run.read_config() for run in workdirs], [run.read_tokenizer() for run in workdirs]
    devices, members, choices = _mesh_for(configs[0], mesh), [], []
    for run, config, tokenizer in zip(workdirs, configs, tokenizers, strict=True):
        if tokenizer.sha256 != tokenizers[0].sha256:
            raise UserError(
                f"{run} and {workdirs[0]} have different vocabularies, so they cannot be an ensemble. "
                f"Train both from one parent, or one with --config.data.vocabulary={workdirs[0].vocabulary_file}."
            )
        if config.data.direction != (first := configs[0].data.direction):
            raise UserError(f"{run} is {config.data.direction} and {workdirs[0]} is {first}. An ensemble needs one.")
        if framing_of(config.data) != framing_of(configs[0].data):
            raise UserError(
                f"{run} and {workdirs[0]} differ in data.source_prefix or its template. An ensemble needs one."
            )
        if config.model.has_encoder != configs[0].model.has_encoder:
            raise UserError(
                f"Only one of {run} and {workdirs[0]} has an encoder. An ensemble reads its source one way."
            )
        choices.append(_choice_of_weights(config, checkpoint, average_last))
        which, count = choices[-1]
        checkpoints = Checkpoints(run, config, tokenizer)
        if plugins := list(config.model.plugins.values()):
            code.require_trust(run, plugins, trust_code, chosen_steps(checkpoints.saved(), which, 1, checkpoints)[-1])
        dtype = compute_dtype(config.decode.dtype, devices.devices.flat[0])
        model_def = ModelDef.of(config, tokenizer.size, dtype=dtype)
        with ThreadPoolExecutor(1) as meanwhile:  # A published tokenizer takes as long to open as small weights do.
            meanwhile.submit(tokenizers[0].encode, "")
            weights = load_weights(checkpoints, which, count, model_def, devices)
        members.append(_merged(model_def, in_float32(weights) if dtype == "float32" else weights))
    ensemble = Ensemble.of(members, min(config.data.max_length for config in configs), devices)
    origin = Origin(workdirs[0], trust_code, choices[0])
    return Translator(configs[0], tokenizers[0], LiveModel(ensemble), origin)


def load_draft(name: str, model: Translator) -> Ensemble:
    """`decode.draft`, as WORKDIR or WORKDIR@CHECKPOINT, on the model's devices."""
    workdir, checkpoint = workdir_and_checkpoint(name)
    mesh, trust_code = model.live.mesh, bool(model.origin and model.origin.trust_code)
    sizes = dict(mesh.shape) if splits_weights(mesh) else None
    try:
        draft = load(workdir.path, checkpoint=checkpoint or None, trust_code=trust_code, mesh=sizes)
    except UserError as error:
        raise UserError(f"decode.draft is not ngram, so it must name a run's weights. {error}") from None
    if draft.tokenizer.sha256 != model.tokenizer.sha256:
        raise UserError(f"The draft {name} has another vocabulary. Train it with this model's as data.vocabulary.")
    if not draft.config.model.has_decoder or draft.config.model.has_encoder != model.config.model.has_encoder:
        raise UserError(
            f"The draft {name} is another kind of model. It needs a decoder, and an encoder if this has one."
        )
    return draft.live.ensemble


def _mesh_for(config: Config, asked: str | Mapping[str, int] | None) -> Mesh:
    if not asked:
        return local_mesh()
    sizes = (
        asked
        if isinstance(asked, Mapping)
        else {name.strip(): size for name, _, size in (one.partition("=") for one in fields.listed(str(asked)))}
    )
    mesh = make_mesh(dataclasses.replace(config, mesh=fields.build(schema.MeshConfig, sizes, "mesh.")))
    return mesh if splits_weights(mesh) else local_mesh()


def _merged(model_def: ModelDef, weights: Arrays) -> tuple[Graph, Arrays]:
    model_def = model_def.without_lora()
    if weights.keys() >= set(model_def.graph.buffers):
        return model_def.graph, weights
    return split(migrations.without_running_statistics(model_def.merge(weights)))


def _choice_of_weights(config: Config, checkpoint: str | int | None, average_last: int | None) -> tuple[str, int]:
    which = config.decode.checkpoint
    if checkpoint is not None:
        which = fields.convert(schema.Checkpoint, checkpoint, "checkpoint")
    if average_last is None:
        return which, config.decode.average_last
    count = fields.convert(schema.Positive, average_last, "average_last")
    if which != "average":
        raise UserError(f"The checkpoint '{which}' ignores --average_last. Add --checkpoint=average.")
    return which, count
