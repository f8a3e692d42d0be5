"""What a run takes from others: its own first start, the parent that `train.init_from` names, and its teachers."""

from ml_collections import ConfigDict

from transformer.config import fields
from transformer.config.fields import listed_runs, run_and_checkpoint
from transformer.config.revisions import earlier_values, with_values
from transformer.config.schema import Config
from transformer.console import log
from transformer.data.prepare import named_vocabulary
from transformer.data.tokenizer import Tokenizer
from transformer.errors import UserError
from transformer.runs.checkpoints import finished_steps
from transformer.runs.workdir import Workdir

_INHERITED_DATA = (
    *("source_language", "target_language", "directions", "source_prefix"),
    *("vocab_size", "max_length", "target_max_length", "truncate"),
)


def workdir_and_checkpoint(name: str) -> tuple[Workdir, str | None]:
    run, checkpoint = run_and_checkpoint(name)
    return Workdir(run), checkpoint


def inherit(config: ConfigDict, workdir: Workdir | None = None, trust_code: bool = False) -> ConfigDict:
    """Takes values from the parent, or from the run itself once it has begun."""
    parent = config.get("train", {}).get("init_from")
    if not parent and config.get("model", {}).get("d_model") is None:
        raise UserError("This config takes its model from another run. Set --config.train.init_from=WORKDIR.")
    if workdir is not None and finished_steps(workdir):
        source = workdir
    elif parent:
        source = workdir_and_checkpoint(str(parent))[0]
    else:
        return config
    saved = source.read_config()
    # A command that resumed a run, or started from one, still does after its recipe has been revised.
    if earlier := earlier_values(config, saved):
        kept = ", ".join(f"{key}={value}" for key, value in earlier.items())
        log.warning(f"{source} began with an earlier form of this recipe, which is kept: {kept}.")
    config = with_values(config, earlier)
    if parent:
        if any(config.model[key.removeprefix("model.")] is None for key in saved.model.own_code):
            source.require_trust(saved, trust_code)
        _fill_unset_keys(config, saved)
    return config


def _fill_unset_keys(config: ConfigDict, parent: Config) -> None:
    """Those of the model, the languages and decoding."""
    for group in ("model", "decode"):
        for key, value in fields.values_of(getattr(parent, group)).items():
            if config[group].get(key, value) is None:
                config[group][key] = value
    config.model.options = parent.model.options | ConfigDict(config.model.options).to_dict()
    for key in _INHERITED_DATA:
        if config.data.get(key, "") is None:
            config.data[key] = getattr(parent.data, key)


def given_tokenizer(config: Config) -> Tokenizer | None:
    """That of `data.vocabulary`, the parent or the first teacher. With none of them, a new run learns its own."""
    others = [name for name in (config.train.init_from, *listed_runs(config.train.teacher)) if name]
    if config.data.vocabulary or not others:
        return named_vocabulary(config.data)
    return workdir_and_checkpoint(others[0])[0].read_tokenizer()
