"""From a ConfigDict to frozen dataclasses: works out unset values and refuses impossible ones."""

from typing import Any

from ml_collections import ConfigDict

from transformer.config import fields
from transformer.config.schema import Config
from transformer.errors import UserError


def resolve(config: ConfigDict) -> Config:
    values = config.to_dict()
    values.pop("sweep", None)

    def given(key: str) -> Any:
        group, name = key.split(".")
        hint = fields.field_types(fields.field_types(Config)[group])[name]
        return fields.convert(hint, values.get(group, {}).get(name), key)

    def is_unset(key: str) -> bool:
        group, name = key.split(".")
        return values.setdefault(group, {}).get(name) is None

    d_model, num_heads = given("model.d_model"), given("model.num_heads")
    for name in ("d_k", "d_v"):
        if is_unset(f"model.{name}"):
            if d_model % num_heads:
                raise UserError(
                    f"model.num_heads={num_heads} does not divide model.d_model={d_model}. "
                    "Change one of them, or set model.d_k and model.d_v."
                )
            values["model"][name] = d_model // num_heads
    if is_unset("optimizer.learning_rate"):
        values["optimizer"]["learning_rate"] = (d_model * max(given("optimizer.warmup_steps"), 1)) ** -0.5
    if is_unset("optimizer.decay_steps"):
        values["optimizer"]["decay_steps"] = max(given("train.steps"), 1)
    if is_unset("data.row_length"):
        values["data"]["row_length"] = given("data.max_length")
    if given("model.num_encoder_layers") == 0:
        values["data"]["source_language"] = ""
    resolved = fields.build(Config, values)
    _check_together(resolved)
    return resolved


def _check_together(config: Config) -> None:
    """Values that are each in range, but do not go together."""
    model, data, train = config.model, config.data, config.train
    if model.positions == "rotary" and model.d_k % 2:
        raise UserError(f"Rotary positions turn pairs of dimensions, but model.d_k is {model.d_k}. Make it even.")
    if model.attention_dropout and "model.attention" in model.own_code:
        raise UserError(
            f"model.attention_dropout would have no effect on {model.attention}. "
            "Set it to 0, and give your attention its own rate in model.options."
        )
    if model.num_encoder_layers and not data.source_language:
        raise UserError("data.source_language is empty. Set it, or set model.num_encoder_layers=0 for one-sided text.")
    if data.source_language.casefold() == data.target_language.casefold():
        raise UserError(f"data.source_language and data.target_language are both {data.target_language!r}. Change one.")
    if data.row_length < data.max_length:
        raise UserError(
            f"data.row_length={data.row_length} cannot hold a sentence of data.max_length={data.max_length}. "
            "Raise the first or lower the second."
        )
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
