"""From what a user asks for to the config that a run will have. This is the one place where a run's is resolved."""

import copy
from typing import Any

from ml_collections import ConfigDict

from transformer import imports, plugins
from transformer.config import fields
from transformer.config.loading import override
from transformer.config.resolving import ABOUT_SOURCES, UNTIL_FITTED, resolve
from transformer.config.schema import OBJECTIVES, RUNNING_TEXT, Config, DataConfig
from transformer.corpora.conversations import SPEAKERS
from transformer.corpora.corpus import has_conversations
from transformer.corpora.languages import Languages
from transformer.corpora.prompts import has_only_prompts
from transformer.data.prepare import named_vocabulary
from transformer.errors import UserError
from transformer.runs import code, resume
from transformer.runs.checkpoints import finished_steps, model_identity
from transformer.runs.new_rows import is_or_extends
from transformer.runs.teacher_copies import with_kept_teachers
from transformer.runs.teachers import teachers_of
from transformer.runs.workdir import Workdir, workdir_and_checkpoint
from transformer.tokenizers.protocol import Tokenizer


def settle(asked: ConfigDict, workdir: Workdir | None = None, trust_code: bool = False) -> Config:
    """Refuses all that training would, as far as that shows without the data and the devices. It writes nothing."""
    if workdir is not None:
        workdir.require_ours()
    saved_steps = finished_steps(workdir) if workdir else []
    asked = _as_fitted(asked, workdir.read_config()) if workdir and (saved_steps or workdir.has_diverged) else asked
    config = resolve(_inherit(asked, workdir if saved_steps else None, trust_code))
    if not saved_steps:
        _require_given_vocabulary(config)
        _require_parents_model(config)
        for stack in ("encoder", "decoder"):
            if getattr(config.model, f"{stack}_layer") and not getattr(config.model, f"has_{stack}"):
                raise UserError(f"This model has no {stack}, so model.{stack}_layer would not be used. Set it to ''.")
    if workdir and saved_steps:
        config = with_kept_teachers(config, workdir)
    for reference in config.plugins:
        imports.forget_if_edited(plugins.source_files(reference))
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
    if config.data.vocabulary or not (others := config.train.learns_from):
        return named_vocabulary(config.data)
    return workdir_and_checkpoint(others[0])[0].read_tokenizer()


def keeps_parents_length(config: Any) -> bool:
    """It does if that has sized a learned table, if it cuts the text, or if the run only scores."""
    has_sized_a_table = config.model.positions == "learned" and not config.model.max_positions
    cuts = config.data.truncate or str(config.data.task).lower() in RUNNING_TEXT
    return bool(config.train.init_from and (has_sized_a_table or cuts or not config.train.steps))


def _require_given_vocabulary(config: Config) -> None:
    data = config.data
    if data.add_pieces and not (data.vocabulary or config.train.init_from):
        raise UserError("data.add_pieces grows the vocabulary of train.init_from. For a new one, set data.vocab_size.")
    if not config.train.init_from:
        return
    parent = workdir_and_checkpoint(config.train.init_from)[0]
    theirs, tokenizer, named = parent.read_config().data, parent.read_tokenizer(), named_vocabulary(data)
    differs = {
        "data.vocab_size": data.vocab_size not in (theirs.vocab_size, tokenizer.size),
        "data.vocabulary_type": data.vocabulary_type != theirs.vocabulary_type,
        "data.vocabulary": named and not is_or_extends(tokenizer, named),
    }
    if key := next((key for key in differs if differs[key]), None):
        raise UserError(
            f"{key} asks for another vocabulary than that of {parent}, whose weights fit only its own "
            f"{tokenizer.size:,} tokens. Leave it unset, as --config=finetune does. "
            "To learn N more subwords from your text, set data.add_pieces=N."
        )


def _require_parents_model(config: Config) -> None:
    if config.train.init_from:
        parent = workdir_and_checkpoint(config.train.init_from)[0]
        there, here = model_identity(parent.read_config()), model_identity(config)
        if different := [
            f"{key} is {there[key]} there and {here[key]} here" for key in here if there[key] != here[key]
        ]:
            raise UserError(f"The checkpoint of {parent} belongs to another model: {'; '.join(different[:3])}.")


def _as_fitted(asked: ConfigDict, saved: Config) -> ConfigDict:
    """A run that has begun keeps the values that were fitted to its data."""
    config, values = copy.deepcopy(asked), saved.flat()
    unset = [key for key in UNTIL_FITTED if config.get(key, "") is None]
    override(config, {key: values[key] for key in ("data.new_tokens", *unset)})
    if budget := fields.convert(float, config.get("train.flops", 0), "train.flops"):
        if not saved.train.flops:
            raise UserError("This run began without train.flops. To train it for longer, raise train.steps.")
        config.train.steps = round(saved.train.steps * budget / saved.train.flops)
    return config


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
    if not begun:
        values |= {"data.vocab_size": source.read_tokenizer().size} | _not_handed_on(config, saved)
    has_source = config.data.get("source_language") or config.data.get("directions") or values["data.source_language"]
    if config.data.get("task") is None and saved.data.is_running_text and not has_source:
        config.data.task = saved.data.task
    if config.data.get("task") == saved.data.task and saved.data.is_running_text:
        config.data.options = saved.data.options | ConfigDict(config.data.options).to_dict()
    for group, name in (key.split(".") for key in unset):
        config[group][name] = values[f"{group}.{name}"]
    if config.data.get("task") is None and config.train.get("reward"):
        config.data.task = saved.data.task if begun else _task_for_a_reward(config.data)
    if config.model.positions == "learned":  # The table has the parent's rows.
        config.model.max_positions = config.model.get("max_positions") or saved.model.max_positions
    if "data.max_length" in unset and not keeps_parents_length(config):
        config.data.max_length = None
    elif "data.max_length" in unset and not begun and config.model.max_positions and config.train.get("batch_tokens"):
        config.data.max_length = min(config.data.max_length, config.train.batch_tokens)
    config.model.options = saved.model.options | ConfigDict(config.model.options).to_dict()
    return config


def _task_for_a_reward(data: Any) -> str:
    languages, is_plain = Languages(data.source_language, data.target_language), not (data.directions or data.download)
    templates = data.source_template, data.target_template
    return (
        "prompts" if is_plain and has_only_prompts(str(data.train), languages, str(data.root), templates) else "seq2seq"
    )


def _not_handed_on(child: Any, parent: Config) -> dict[str, Any]:
    """Values that take the place of the parent's, where those would not suit its child."""
    asked, values = child.data, dict[str, Any]()
    has_feedback = child.train.get("reward") or str(child.train.get("objective")).lower() in OBJECTIVES
    has_feedback = has_feedback or str(asked.get("task")).lower() == "preference"
    if has_feedback and not child.train.get("reward"):
        values["data.target_template"] = ""
    if parent.model.lora_rank or not parent.has_only_weights:
        values |= {"train.frozen_dtype": "float32", "train.base_model": ""}
    if str(asked.get("task")).lower() in RUNNING_TEXT:
        if parent.translates:
            usual = fields.defaults(DataConfig)
            values |= {f"data.{key}": usual[key] for key in (*ABOUT_SOURCES, "target_template", "truncate")}
            values["data.target_language"] = parent.data.source_language
    elif parent.data.is_running_text:
        if asked.get("source_language") or asked.get("directions"):
            values |= {"data.text": "", "decode.strategy": "beam"}
        elif has_feedback or has_conversations(str(asked.train), str(asked.root)):
            values |= {"data.text": "", "decode.strategy": "beam"}
            values |= {"data.source_language": SPEAKERS.source, "data.target_language": SPEAKERS.target}
    return values
