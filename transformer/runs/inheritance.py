"""What a run takes from others: the parent that `train.init_from` names, and its teachers."""

import copy

from ml_collections import ConfigDict

from transformer.config import fields
from transformer.config.fields import listed_runs, run_and_checkpoint
from transformer.config.schema import Config
from transformer.data.prepare import named_vocabulary
from transformer.data.tokenizer import Tokenizer
from transformer.errors import UserError
from transformer.runs.workdir import Workdir

_INHERITED_DATA = (
    *("source_language", "target_language", "directions", "source_prefix"),
    *("vocab_size", "max_length", "target_max_length", "truncate"),
)


def workdir_and_checkpoint(name: str) -> tuple[Workdir, str | None]:
    run, checkpoint = run_and_checkpoint(name)
    return Workdir(run), checkpoint


def inherit(config: ConfigDict, workdir: Workdir | None = None, trust_code: bool = False) -> ConfigDict:
    """Fills unset keys of the model, the languages and decoding from the parent, or from the run once it has begun."""
    if not config.get("train", {}).get("init_from"):
        if config.get("model", {}).get("d_model") is None:
            raise UserError("This config takes its model from another run. Set --config.train.init_from=WORKDIR.")
        return config
    has_begun = workdir is not None and workdir.checkpoints.exists()
    source = workdir if workdir and has_begun else workdir_and_checkpoint(str(config.train.init_from))[0]
    parent, config = source.read_config(), copy.deepcopy(config)
    if any(config.model[key.removeprefix("model.")] is None for key in parent.model.own_code):
        source.require_trust(parent, trust_code)
    for group in ("model", "decode"):
        for key, value in fields.values_of(getattr(parent, group)).items():
            if config[group].get(key, value) is None:
                config[group][key] = value
    config.model.options = parent.model.options | ConfigDict(config.model.options).to_dict()
    for key in _INHERITED_DATA:
        if config.data.get(key, "") is None:
            config.data[key] = getattr(parent.data, key)
    return config


def given_tokenizer(config: Config) -> Tokenizer | None:
    """That of `data.vocabulary`, the parent or the first teacher. With none of them, a new run learns its own."""
    others = [name for name in (config.train.init_from, *listed_runs(config.train.teacher)) if name]
    if config.data.vocabulary or not others:
        return named_vocabulary(config.data)
    return workdir_and_checkpoint(others[0])[0].read_tokenizer()
