"""From a ConfigDict to frozen dataclasses: works out unset values and refuses impossible ones."""

import dataclasses
import re
from typing import Any

from ml_collections import ConfigDict

from transformer.config import fields
from transformer.config.metrics import USUAL
from transformer.config.schema import Config, ModelConfig
from transformer.errors import UserError
from transformer.own_code import names_code


def resolve(config: ConfigDict) -> Config:
    values = config.to_dict()
    for key in ("sweep", "revisions"):
        values.pop(key, None)
    model = resolve_model(config)
    values["model"] = fields.values_of(model)

    def given(key: str) -> Any:
        group, name = key.split(".")
        hint = fields.field_types(fields.field_types(Config)[group])[name]
        return fields.convert(hint, values.get(group, {}).get(name), key)

    def is_unset(key: str) -> bool:
        group, name = key.split(".")
        return values.setdefault(group, {}).get(name) is None

    if is_unset("optimizer.learning_rate"):
        values["optimizer"]["learning_rate"] = (model.d_model * max(given("optimizer.warmup_steps"), 1)) ** -0.5
    if is_unset("optimizer.decay_steps"):
        values["optimizer"]["decay_steps"] = max(given("train.steps"), 1)
    if is_unset("data.row_length"):
        values["data"]["row_length"] = given("data.max_length")
    if not model.num_encoder_layers:
        values["data"]["source_language"] = ""
    resolved = fields.build(Config, values)
    data = resolved.data
    if (data.source_language, data.target_language) not in data.every_direction:
        resolved = dataclasses.replace(resolved, data=data.towards(*data.every_direction[0]))
    _check_data(resolved)
    _check_together(resolved)
    _check_metrics(resolved)
    _check_objective(resolved)
    return resolved


def resolve_model(config: ConfigDict) -> ModelConfig:
    if not isinstance(config, ConfigDict) or "model" not in config:
        raise UserError("This needs a whole config, such as transformer.load_config('base') returns.")
    values = config.model.to_dict()
    hints = fields.field_types(ModelConfig)
    d_model, heads = (fields.convert(hints[key], values.get(key), f"model.{key}") for key in ("d_model", "num_heads"))
    for name in ("d_k", "d_v"):
        if values.get(name) is None:
            if d_model % heads:
                raise UserError(
                    f"model.num_heads={heads} does not divide model.d_model={d_model}. "
                    "Change one of them, or set model.d_k and model.d_v."
                )
            values[name] = d_model // heads
    values["num_kv_heads"] = values.get("num_kv_heads") or 0
    model = fields.build(ModelConfig, values, "model.")
    _check_model(model)
    return model


def _check_model(model: ModelConfig) -> None:
    if model.positions == "rotary" and model.d_k % 2:
        raise UserError(f"Rotary positions turn pairs of dimensions, but model.d_k is {model.d_k}. Make it even.")
    if model.positions == "relative" and model.relative_distance <= model.relative_buckets // 2:
        raise UserError(
            f"Half of model.relative_buckets={model.relative_buckets} hold one distance each, so "
            f"model.relative_distance={model.relative_distance} leaves nothing for the rest. Raise it."
        )
    if model.num_heads % model.kv_heads:
        raise UserError(
            f"model.num_kv_heads={model.num_kv_heads} does not divide model.num_heads={model.num_heads}. "
            "Each key head serves a whole number of query heads."
        )
    if names_code(model.attention) and model.attention_dropout:
        raise UserError(
            f"model.attention_dropout would have no effect on {model.attention}. "
            "Set it to 0, and give your attention its own rate in model.options."
        )
    if names_code(model.attention) and model.positions == "relative":
        raise UserError(
            f"model.positions=relative adds to the scores, and so would have no effect on {model.attention}. "
            "Choose other positions, and add a bias in your attention."
        )


def _check_objective(config: Config) -> None:
    train, optimizer = config.train, config.optimizer
    for key in ("r_drop", "teacher"):
        if train.objective and getattr(train, key):
            raise UserError(
                f"train.{key} is part of the built-in objective, which {train.objective} replaces. Drop one."
            )
    if train.options and not train.objective:
        raise UserError(f"Nothing reads train.options.{next(iter(train.options))}. Name its train.objective.")
    if optimizer.options and optimizer.name in ("adam", "muon") and not names_code(optimizer.schedule):
        raise UserError(
            f"Nothing reads optimizer.options.{next(iter(optimizer.options))}: {optimizer.name} has keys of its own. "
            "The options are for adafactor, or your own optimizer.name or optimizer.schedule."
        )
    try:
        re.compile(train.trainable)
    except re.error as error:
        raise UserError(f"train.trainable is {train.trainable!r}, which is no regular expression: {error}.") from None


def _check_data(config: Config) -> None:
    model, data = config.model, config.data
    if model.num_encoder_layers and not data.source_language:
        raise UserError("data.source_language is empty. Set it, or set model.num_encoder_layers=0 for one-sided text.")
    for key in ("directions", "synthetic", "target_max_length", "case_noise", "copy_noise"):
        if getattr(data, key) and not model.num_encoder_layers:
            raise UserError(f"data.{key} is about sources and their targets, and a language model has no source.")
    directions = [(source.casefold(), target.casefold()) for source, target in data.every_direction]
    if data.directions and (len(set(directions)) < len(directions) or any(a == b for a, b in directions)):
        raise UserError(f"data.directions is {data.directions!r}. Name each once, from one language to another.")
    if data.source_language.casefold() == data.target_language.casefold():
        raise UserError(f"data.source_language and data.target_language are both {data.target_language!r}. Change one.")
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
    if data.row_length < data.max_length:
        raise UserError(
            f"data.row_length={data.row_length} cannot hold a sentence of data.max_length={data.max_length}. "
            "Raise the first or lower the second."
        )


def _check_metrics(config: Config) -> None:
    train = config.train
    if (len(train.all_metrics) > len(USUAL) or train.best_by != "loss") and not config.model.num_encoder_layers:
        raise UserError("A language model is scored by its loss alone. Leave out train.metrics and train.best_by.")
    if train.best_by != "loss" and not config.data.valid:
        raise UserError(f"train.best_by={train.best_by} needs a validation set. Set data.valid.")


def _check_together(config: Config) -> None:
    """Values that are each in range, but do not go together."""
    data, train = config.data, config.train
    if config.rows < train.microbatches:
        raise UserError(
            f"train.batch_tokens={train.batch_tokens} makes {config.rows} rows of data.row_length={data.row_length}, "
            f"but train.microbatches={train.microbatches} needs a row each. "
            f"Raise train.batch_tokens to {data.row_length * train.microbatches} or more."
        )
    if not train.steps and not train.init_from:
        raise UserError("train.steps=0 only scores the weights of another run. Raise it, or set train.init_from.")
    if train.patience and not data.valid:
        raise UserError("train.patience needs a validation set. Set data.valid, or set train.patience=0.")
    if config.decode.checkpoint == "ema" and not config.optimizer.ema_decay:
        raise UserError("decode.checkpoint=ema needs a moving average. Set optimizer.ema_decay, for example to 0.999.")
    if [config.mesh.data, config.mesh.fsdp, config.mesh.tensor].count(-1) > 1:
        raise UserError("Only one of mesh.data, mesh.fsdp and mesh.tensor can be -1. Give the others a size.")
