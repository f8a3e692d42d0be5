"""`train.init_from`: a new run that starts from another's weights."""

import copy
import dataclasses
import re

from ml_collections import ConfigDict

from transformer.config.schema import Config
from transformer.data.prepare import PreparedData, prepare
from transformer.errors import UserError
from transformer.runs.workdir import Workdir

_INHERITED_DATA = ("source_language", "target_language", "vocab_size", "max_length")


def parent_of(init_from: str) -> tuple[Workdir, str | None]:
    """WORKDIR or WORKDIR@CHECKPOINT."""
    named = re.fullmatch(r"(.+)@(best|last|average|ema|[0-9]+)", init_from)
    return (Workdir(named[1]), named[2]) if named else (Workdir(init_from), None)


def inherit(config: ConfigDict, workdir: Workdir | None = None, trust_code: bool = False) -> ConfigDict:
    """Fills the model's and the languages' unset keys from the parent, or from the run itself once it has begun."""
    if not config.get("train", {}).get("init_from"):
        if config.get("model", {}).get("d_model") is None:
            raise UserError("This config takes its model from another run. Set --config.train.init_from=WORKDIR.")
        return config
    has_begun = workdir is not None and workdir.checkpoints.exists()
    source = workdir if workdir and has_begun else parent_of(str(config.train.init_from))[0]
    parent, config = source.read_config(), copy.deepcopy(config)
    if any(config.model[key.removeprefix("model.")] is None for key in parent.model.own_code):
        source.require_trust(parent, trust_code)
    for key, value in dataclasses.asdict(parent.model).items():
        if config.model[key] is None:
            config.model[key] = value
    config.model.options = parent.model.options | ConfigDict(config.model.options).to_dict()
    for key in _INHERITED_DATA:
        if config.data[key] is None:
            config.data[key] = getattr(parent.data, key)
    return config


def new_run_data(config: Config) -> PreparedData:
    """What `prepare` caches, and what a run with no checkpoint starts from."""
    parent = parent_of(config.train.init_from)[0] if config.train.init_from else None
    return prepare(config.data, parent.read_vocabulary() if parent and not config.data.vocabulary else None)
