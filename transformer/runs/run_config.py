"""From what a user asks for to the config that a run will have. This is the one place where a run's is resolved."""

import copy

from ml_collections import ConfigDict

from transformer import plugins
from transformer.config import fields
from transformer.config.resolving import resolve
from transformer.config.schema import Config
from transformer.data.prepare import named_vocabulary
from transformer.errors import UserError
from transformer.runs import code, resume
from transformer.runs.checkpoints import finished_steps
from transformer.runs.teachers import teachers_of
from transformer.runs.workdir import Workdir, workdir_and_checkpoint
from transformer.tokenizers.protocol import Tokenizer


def settle(asked: ConfigDict, workdir: Workdir | None = None, trust_code: bool = False) -> Config:
    """Refuses all that training would, as far as that shows without the data and the devices. It writes nothing."""
    if workdir is not None:
        workdir.require_ours()
    saved_steps = finished_steps(workdir) if workdir else []
    config = resolve(_inherit(asked, workdir if saved_steps else None, trust_code))
    for reference in config.plugins:
        plugins.source_files(reference)
    for teacher in teachers_of(config):
        unnamed = [one for one in teacher.config.model.plugins.values() if one not in config.plugins]
        code.require_trust(teacher.workdir, unnamed, trust_code)
    if workdir is not None:
        resume.require_checkpoint_to_come(config, saved_steps)
        if saved_steps:
            resume.require_same_run(workdir.read_config(), config, workdir)
            code.require_same_code(config, workdir)
    return config


def given_tokenizer(config: Config) -> Tokenizer | None:
    """That of `data.vocabulary`, the parent or the first teacher. With none of them, a new run learns its own."""
    others = [name for name in (config.train.init_from, *fields.listed_runs(config.train.teacher)) if name]
    if config.data.vocabulary or not others:
        return named_vocabulary(config.data)
    return workdir_and_checkpoint(others[0])[0].read_tokenizer()


def _inherit(config: ConfigDict, begun: Workdir | None, trust_code: bool) -> ConfigDict:
    """Fills unset keys from the run that `train.init_from` names, or from the run itself once it has begun."""
    if not (parent := config.get("train", {}).get("init_from")):
        if config.get("model", {}).get("d_model") is None:
            raise UserError("This config takes its model from another run. Set --config.train.init_from=WORKDIR.")
        return config
    source, config = begun or workdir_and_checkpoint(str(parent))[0], copy.deepcopy(config)
    saved = source.read_config()
    unset = [key for key in fields.dotted_keys(Config, fields.Trait.INHERITED) if config.get(key, "") is None]
    code.require_trust(source, [saved.model.plugins[key] for key in unset if key in saved.model.plugins], trust_code)
    values = saved.flat()
    for group, name in (key.split(".") for key in unset):
        config[group][name] = values[f"{group}.{name}"]
    config.model.options = saved.model.options | ConfigDict(config.model.options).to_dict()
    return config
