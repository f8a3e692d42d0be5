"""From a ConfigDict to frozen dataclasses: works out unset values and refuses impossible ones."""

import dataclasses
import re
from typing import Any

from ml_collections import ConfigDict

from transformer.config import fields
from transformer.config.metrics import USUAL
from transformer.config.schema import (
    ARCHITECTURES,
    OBJECTIVES,
    OF_PREFERENCES,
    RUNNING_TEXT,
    TASK_OPTIONS,
    Config,
    ModelConfig,
)
from transformer.errors import UserError
from transformer.plugins import is_plugin

LANGUAGE_MODEL_ADVICE = "For a language model of one-sided text, set data.task=causal_lm."

ABOUT_SOURCES = (
    "directions",
    "synthetic",
    "target_max_length",
    "case_noise",
    "copy_noise",
    "source_prefix",
    "source_template",
)
_NOT_WITH_FEEDBACK = ("synthetic", "bpe_dropout", "case_noise", "copy_noise", "transform")
_PRE_TRAINING = {"decoder-only": "causal_lm", "encoder-decoder": "span_corruption", "encoder-only": "masked_lm"}
_SETTINGS = {
    "decoder-only": "model.num_encoder_layers=0",
    "encoder-decoder": "layers in both stacks",
    "encoder-only": "model.num_decoder_layers=0",
}

USUAL_MAX_LENGTH = 64
# What these keys are while they are unset, until `train` fits them to the data. A run that has begun keeps its own.
UNTIL_FITTED = {
    "data.max_length": USUAL_MAX_LENGTH,
    "data.row_ratio": 1.0,
    "data.drop_overlap": True,
    "decode.max_extra_length": 50,
    "decode.split_sentences": False,
    "decode.keep_whitespace": False,
}


def resolve(config: ConfigDict) -> Config:
    model = ModelConfig.of(config)
    values = {group: keys for group, keys in config.to_dict().items() if group != "sweep"}
    values["model"] = fields.values_of(model)
    data = values.setdefault("data", {})

    def given(key: str) -> Any:
        group, name = key.split(".")
        cls = fields.field_types(Config)[group]
        value = values.get(group, {}).get(name, fields.defaults(cls).get(name))
        return fields.convert(fields.field_types(cls)[name], value, key)

    def is_unset(key: str) -> bool:
        group, name = key.split(".")
        return values.setdefault(group, {}).get(name) is None

    if is_unset("data.max_length"):
        shortest = max(USUAL_MAX_LENGTH, given("data.target_max_length"))
        data["max_length"] = min(shortest, model.max_positions or shortest, data.get("row_length") or shortest)
    for key in filter(is_unset, UNTIL_FITTED):
        group, name = key.split(".")
        values[group][name] = UNTIL_FITTED[key]
    for name in ("frozen_dtype", "base_model"):  # With no parent to take them from.
        if is_unset(f"train.{name}"):
            values["train"].pop(name, None)
    if is_unset("optimizer.learning_rate"):
        values["optimizer"]["learning_rate"] = (model.d_model * max(given("optimizer.warmup_steps"), 1)) ** -0.5
    if is_unset("optimizer.decay_steps"):
        values["optimizer"]["decay_steps"] = max(given("train.steps"), 1)
    if is_unset("data.task"):
        has_source = given("data.source_language") or given("data.directions")
        data["task"] = "seq2seq" if has_source else _PRE_TRAINING[model.architecture]
        data["task"] = "preference" if given("train.objective") in OF_PREFERENCES else data["task"]
    longest = given("data.max_length")
    if given("data.task") in RUNNING_TEXT:
        data["source_language"] = ""
    elif not model.has_encoder:  # The decoder reads both sides.
        both = min(longest + (given("data.target_max_length") or longest), 16384)
        if model.positions == "learned" and not model.max_positions and not given("train.init_from"):
            model = dataclasses.replace(model, max_positions=both)
            values["model"]["max_positions"] = both
        longest = min(both, model.most_positions(longest))
    if is_unset("data.row_length"):
        data["row_length"] = round(longest * max(given("data.row_ratio"), 1 / given("data.row_ratio")))

    resolved = fields.build(Config, values)
    directions = resolved.data.every_direction
    if (resolved.data.source_language, resolved.data.target_language) not in directions:
        resolved = dataclasses.replace(resolved, data=resolved.data.towards(*directions[0]))
    for check in (_check_task, _check_data, _check_together, _check_objective, _check_feedback, _check_metrics):
        check(resolved)
    return resolved


def _check_task(config: Config) -> None:
    """Whether the architecture can read the task's examples."""
    model, data = config.model, config.data
    if model.architecture not in (readers := ARCHITECTURES.get(data.task, [model.architecture])):
        suited = " or ".join(task for task, its in ARCHITECTURES.items() if model.architecture in its)
        raise UserError(
            f"data.task={data.task} is not for {'an' if model.has_encoder else 'a'} {model.architecture} model. "
            f"Set {' or '.join(_SETTINGS[one] for one in readers)}, or set data.task to {suited}."
        )
    if not data.has_own_task:
        _check_options(data.task, data.options)
    if not (data.is_running_text or data.has_own_task or data.source_language):
        raise UserError(f"data.task={data.task} needs a data.source_language. Set it. {LANGUAGE_MODEL_ADVICE}")
    if data.prompted and model.has_encoder:
        raise UserError("data.prompted is for a decoder-only model, whose source is its prompt. Set it to false.")
    if not data.is_running_text:
        if data.text:
            raise UserError(f"data.text is for running text. For {data.task}, name the column in data.target_language.")
        return
    given = [f"data.{key}" for key in ABOUT_SOURCES if getattr(data, key)]
    if given := given + ["model.prefix_attention"] * (model.prefix_attention and data.task == "causal_lm"):
        raise UserError(f"{given[0]} is about sources, and data.task={data.task} has none. Use data.task=seq2seq.")
    if data.text and data.target_template:
        raise UserError("data.text and data.target_template both say what to read. Keep one.")
    if data.task != "causal_lm" and data.max_length < 16:
        raise UserError(f"data.max_length={data.max_length} is too short for {data.task}. Raise it to 16 or more.")
    if config.row_lengths[1] > model.most_positions(data.max_length) * data.row_length / data.max_length:
        raise UserError("With so much noise, a target is longer than the model's positions. Lower the noise_density.")


def _check_options(task: str, options: dict[str, Any]) -> None:
    known = TASK_OPTIONS.get(task, {})
    for name, value in options.items():
        if name not in known:
            others = f"{task} has {' and '.join(known)}." if known else "They are for a data.task of your own."
            raise UserError(f"Nothing reads data.options.{name}. {others}")
        least, most = (0.01, 0.5) if name == "noise_density" else (1, 1000)
        if not isinstance(value, int | float) or not least <= value <= most:
            raise UserError(f"data.options.{name} is {value!r}; it must be a number from {least} to {most}.")


def _check_objective(config: Config) -> None:
    train, optimizer = config.train, config.optimizer
    for key in ("r_drop", "teacher"):
        if train.objective and getattr(train, key):
            raise UserError(
                f"train.{key} is part of the built-in objective, which {train.objective} replaces. Drop one."
            )
    if train.options and not train.objective:
        raise UserError(f"Nothing reads train.options.{next(iter(train.options))}. Name its train.objective.")
    if optimizer.options and optimizer.name in ("adam", "muon") and not is_plugin(optimizer.schedule):
        raise UserError(
            f"Nothing reads optimizer.options.{next(iter(optimizer.options))}: {optimizer.name} has keys of its own. "
            "The options are for adafactor, or your own optimizer.name or optimizer.schedule."
        )
    try:
        re.compile(train.trainable)
    except re.error as error:
        raise UserError(f"train.trainable is {train.trainable!r}, which is no regular expression: {error}.") from None


def _check_feedback(config: Config) -> None:
    """Preferences and rewards, and the objectives that learn from them."""
    data, train, objective = config.data, config.train, config.train.objective
    is_own, of_preferences = is_plugin(objective), objective in OF_PREFERENCES
    if of_preferences != (data.task == "preference") and not is_own:
        raise UserError("data.task=preference goes with train.objective=dpo or cpo, or your own. Set both.")
    if (objective in OBJECTIVES and not of_preferences) != bool(train.reward) and not is_own:
        raise UserError(
            "train.objective=minimum_risk or grpo, or your own, goes with a train.reward, such as chrf. Set both."
        )
    if train.reward and data.task not in ("seq2seq", "prompts"):
        raise UserError(f"train.reward scores outputs for a source, not data.task={data.task}. Use seq2seq or prompts.")
    if data.task == "prompts" and not train.reward:
        raise UserError("data.task=prompts has no targets to learn. Set train.objective=grpo, and a train.reward.")
    if not (train.reward or data.task == "preference"):
        return
    unsuited = [f"data.{key}" for key in _NOT_WITH_FEEDBACK if getattr(data, key)]
    unsuited += ["data.target_template"] * bool(data.target_template and data.task != "seq2seq")
    unsuited += ["train.flops"] * bool(train.flops and train.reward)
    unsuited += ["train.metrics"] * bool(data.task == "prompts" and train.metrics)
    unsuited += ["train.best_by"] * (data.task == "prompts" and train.best_by != "loss")
    unsuited += [
        f"data.{key}" for key in ("directions", "max_length_ratio") if data.task == "prompts" and getattr(data, key)
    ]
    if unsuited:
        raise UserError(f"{unsuited[0]} cannot be used with data.task={data.task} and {objective}. Leave it out.")
    of_sampling = fields.values_of(train.sampling) if train.reward else {}
    known = [*OBJECTIVES.get(objective, train.options), *of_sampling]
    for name, value in train.options.items():
        if name not in known:
            raise UserError(f"Nothing reads train.options.{name}. {objective} has {', '.join(known)}.")
        if not is_own and not (isinstance(value, int | float) and value >= 0):
            raise UserError(f"train.options.{name} is {value!r}; it must be a number, 0 or more.")


def _check_data(config: Config) -> None:
    model, data = config.model, config.data
    directions = [(source.casefold(), target.casefold()) for source, target in data.every_direction]
    if data.directions and (len(set(directions)) < len(directions) or any(a == b for a, b in directions)):
        raise UserError(f"data.directions is {data.directions!r}. Name each once, from one language to another.")
    if data.source_language.casefold() == data.target_language.casefold():
        advice = "Change one." if model.has_encoder else f"Change one. {LANGUAGE_MODEL_ADVICE}"
        raise UserError(f"data.source_language and data.target_language are both {data.target_language!r}. {advice}")
    if data.temperature != 1 and not data.directions:
        raise UserError("data.temperature balances data.directions, which is empty. To sample, use decode.temperature.")
    if data.max_length > model.most_positions(data.max_length):
        raise UserError(
            f"data.max_length={data.max_length} is past model.max_positions={model.max_positions}. Lower it."
        )
    if data.target_max_length > data.max_length:
        raise UserError(
            f"data.target_max_length={data.target_max_length} is past data.max_length={data.max_length}, "
            "which is the most for either side. Raise that."
        )
    if data.row_ratio != 1 and (data.is_running_text or data.target_max_length or not config.model.has_encoder):
        raise UserError(
            "data.row_ratio is for an encoder-decoder's pairs, with no data.target_max_length. Set it to 1."
        )
    if data.row_length < data.max_length:
        raise UserError(
            f"data.row_length={data.row_length} cannot hold a sentence of data.max_length={data.max_length}. "
            "Raise the first or lower the second."
        )


def _check_metrics(config: Config) -> None:
    train = config.train
    if (len(train.all_metrics) > len(USUAL) or train.best_by != "loss") and not config.translates:
        raise UserError("A language model is scored by its loss alone. Leave out train.metrics and train.best_by.")
    if train.best_by != "loss" and not config.data.valid:
        raise UserError(f"train.best_by={train.best_by} needs a validation set. Set data.valid.")


def _check_together(config: Config) -> None:
    """Values that are each in range, but do not go together."""
    data, train = config.data, config.train
    if config.rows < (1 if train.reward else train.microbatches):
        raise UserError(
            f"train.batch_tokens={train.batch_tokens} makes {config.rows} rows of data.row_length={data.row_length}, "
            f"but train.microbatches={train.microbatches} needs a row each. "
            f"Raise train.batch_tokens to {data.row_length * train.microbatches} or more."
        )
    if not train.steps and not train.init_from:
        raise UserError("train.steps=0 only scores the weights of another run. Raise it, or set train.init_from.")
    if config.model.base_width and config.optimizer.name not in ("adam", "muon"):
        raise UserError("model.parametrization=mup knows how to scale only optimizer.name=adam and muon. Choose one.")
    if train.patience and not data.valid:
        raise UserError("train.patience needs a validation set. Set data.valid, or set train.patience=0.")
    if config.decode.checkpoint == "ema" and not config.optimizer.ema_decay:
        raise UserError("decode.checkpoint=ema needs a moving average. Set optimizer.ema_decay, for example to 0.999.")
    if dataclasses.astuple(config.mesh).count(-1) > 1:
        raise UserError("Only one of the mesh's axes can be -1, which mesh.data is by default. Give the others a size.")
