"""From what a user asks for to the config that a run will have."""

import dataclasses

from ml_collections import ConfigDict

from transformer import own_code
from transformer.config.resolving import resolve
from transformer.config.revisions import earlier_values, with_values
from transformer.config.schema import Config
from transformer.console import log
from transformer.runs import resume_rules
from transformer.runs.checkpoints import finished_steps
from transformer.runs.inheritance import inherit, workdir_and_checkpoint
from transformer.runs.teachers import teachers_of
from transformer.runs.workdir import Workdir


def settle(asked: ConfigDict, workdir: Workdir | None = None, trust_code: bool = False) -> Config:
    """Refuses all that training would, as far as that shows without the data and the devices. It writes nothing."""
    if workdir is not None:
        workdir.require_ours()
    config = resolve(inherit(_as_it_began(asked, workdir), workdir, trust_code))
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


def _as_it_began(asked: ConfigDict, workdir: Workdir | None) -> ConfigDict:
    """A command that resumed a run, or started from one, still does after its recipe has been revised."""
    if not asked.get("revisions"):
        return asked
    if workdir is not None and finished_steps(workdir):
        run = workdir
    elif asked.train.init_from:
        run = workdir_and_checkpoint(str(asked.train.init_from))[0]
    else:
        return asked
    if earlier := earlier_values(asked, run.read_config()):
        kept = ", ".join(f"{key}={value}" for key, value in earlier.items())
        log.warning(f"{run} began with an earlier form of this recipe, which is kept: {kept}.")
    return with_values(asked, earlier)
