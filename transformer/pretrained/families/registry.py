"""Every family, and which of them a model belongs to."""

import dataclasses
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from transformer.config import fields
from transformer.config.schema import Config, ModelConfig
from transformer.errors import UserError
from transformer.pretrained.families.bart import BART, M2M100, MARIAN, MBART
from transformer.pretrained.families.bert import BERT, ROBERTA, XLM_ROBERTA
from transformer.pretrained.families.family import Family, Values
from transformer.pretrained.families.gpt2 import GPT2
from transformer.pretrained.families.llama import GEMMA2, GEMMA3, LLAMA, MISTRAL, QWEN2, QWEN3, SMOLLM3, T5GEMMA
from transformer.pretrained.families.t5 import MT5, T5

FAMILIES = {
    family.model_type: family
    for family in (
        T5,
        MT5,
        BART,
        MBART,
        MARIAN,
        M2M100,
        GPT2,
        LLAMA,
        MISTRAL,
        SMOLLM3,
        QWEN2,
        QWEN3,
        GEMMA2,
        GEMMA3,
        T5GEMMA,
        BERT,
        ROBERTA,
        XLM_ROBERTA,
    )
}
ENCODERS = [name for name, family in FAMILIES.items() if "num_decoder_layers" in family.fixed]

# These change no trained model's function, or are settled by its weights.
_TUNABLE = {key.removeprefix("model.") for key in fields.dotted_keys(Config, fields.Trait.TUNABLE)}
_BESIDE_THE_POINT = {key for key in _TUNABLE if not key.startswith(("prefix_attention", "window", "rotary"))} | {
    "qkv_gain",
    "tie",
    "max_positions",
}


def family_named(model_type: object, model: str) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise UserError(
            f"{model} has model_type={model_type}, which is no family that can be imported. These are: {known}."
        )
    return FAMILIES[model_type]


def model_config(values: Values) -> ModelConfig:
    return ModelConfig.of(ConfigDict({"model": values}))


def family_of(config: ModelConfig, original: Values) -> Family:
    """The one that gives this model back from its own config. `original` has theirs, or at least the special tokens."""
    if not config.has_decoder:
        raise UserError("An encoder-only model cannot be exported. Use it through transformer.load(…).module.")
    named = FAMILIES.get(original.get("model_type", ""))
    with_decoders = (one for name, one in FAMILIES.items() if name not in ENCODERS)
    is_alike = [one for one in with_decoders if ("num_encoder_layers" in one.fixed) != config.has_encoder]
    lost = {family.model_type: _lost_in(family, config, original) for family in ([named] if named else []) + is_alike}
    nearest = min(lost, key=lambda name: len(lost[name]))
    if lost[nearest]:
        changes = " ".join(f"--config.model.{key}={value}" for key, value in lost[nearest].items())
        raise UserError(
            f"Transformers has no model of this shape. The nearest is {FAMILIES[nearest].name}, which would need "
            f"training with {changes}. The config multi30k:m2m100 is one that can be exported."
        )
    return FAMILIES[nearest]


def _lost_in(family: Family, config: ModelConfig, original: Values) -> Values:
    ours = dataclasses.replace(
        config,
        attention="scaled_dot" if config.attention == "plain" else config.attention,
        num_kv_heads=0 if config.kv_heads == config.num_heads else config.kv_heads,
    )
    depth = dict.fromkeys(("d_k", "d_v"), config.d_model / config.num_heads)
    back = fields.defaults(ModelConfig) | depth | family.our_values(original | family.their_values(ours))
    return {
        key: value
        for key, value in back.items()
        if not _is_close(value, getattr(ours, key)) and key not in _BESIDE_THE_POINT
    }


def _is_close(a: Any, b: Any) -> bool:
    return a == b or (isinstance(a, tuple) and len(a) == len(b) and np.allclose(a, b))
