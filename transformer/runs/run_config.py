"""From what a user asks for to the config that a run will have."""

import dataclasses

from ml_collections import ConfigDict

from transformer import own_code
from transformer.config.resolving import resolve
from transformer.config.schema import Config
from transformer.runs import resume_rules
from transformer.runs.checkpoints import finished_steps
from transformer.runs.inheritance import inherit
from transformer.runs.teachers import teachers_of
from transformer.runs.workdir import Workdir


def settle(asked: ConfigDict, workdir: Workdir | None = None, trust_code: bool = False) -> Config:
    """Refuses all that training would, as far as that shows without the data and the devices. It writes nothing."""
    if workdir is not None:
        workdir.require_ours()
    config = resolve(inherit(asked, workdir, trust_code))
    for reference in config.own_code:
        own_code.locate(reference)
    for teacher in teachers_of(config):
        is_named_here = set(teacher.config.model.own_code.values()) <= set(config.own_code)
        teacher.workdir.require_trust(teacher.config, trust_code or is_named_here)
    if workdir is None:
        return config

    saved_steps = finished_steps(workdir)
    resume_rules.require_checkpoint_to_come(config, saved_steps)
    if not saved_steps:
        return config
    saved = workdir.read_config()
    resume_rules.require_same_run(saved, config, workdir)
    return dataclasses.replace(config, format_version=saved.format_version)
