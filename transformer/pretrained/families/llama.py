"""Llama (Touvron et al. 2023), and the language models that share its layout: Mistral, SmolLM, Qwen and Gemma."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from transformer.config.schema import ModelConfig
from transformer.errors import UserError
from transformer.pretrained.families.family import (
    ACTIVATIONS,
    ENCODER_DECODER_TABLES,
    Family,
    Key,
    Link,
    Values,
    linear,
    stacks,
)

_SLIDING, _FULL = "sliding_attention", "full_attention"
_PROJECTIONS = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "o_proj": "output"}
_FEED_FORWARD = {"gate_proj": "inner.gate", "up_proj": "inner.value", "down_proj": "outer"}
# Settings that are read below, or that Transformers has already turned into those.
_UNDERSTOOD = re.compile(
    r"rope_(parameters|scaling|theta|local_base_freq)|head_dim|layer_types|(use_)?sliding_window(_pattern|_size)?"
    r"|max_window_layers|no_rope_layer(s|_interval)|query_pre_attn_scalar|(attn|final)_logit_softcapping|hidden_act"
    r"|vocab_size|tie_word_embeddings|encoder|decoder|is_(encoder_)?decoder|cross_attention_hidden_size|model_type"
)
# Settings that change no logit.
_HARMLESS = re.compile(
    r"_.*|.*(_version|_token_id|dtype|cache.*|dropout.*)|unsloth.*|is_\w+_config|transformers\.js_config|architectures"
    r"|initializer_range|pretraining_tp|id2label|label2id|problem_type|return_dict|output_\w+|chunk_size_feed_forward"
    r"|attn_implementation|use_bfloat16|prefix|task_specific_params|(max|min)_length|num_(beam.*|return_sequences)"
    r"|temperature|top_[kp]|typical_p|do_sample|\w+_penalty"
)
# Settings that change no logit while they are off.
_OFF = re.compile(
    r"use_(mrope|bidirectional_attention)|rope_interleaved|(mlp|attention)_bias|add_cross_attention|tie_encoder_decoder"
    r"|pruned_heads|torchscript|tf_legacy_loss|gradient_checkpointing|early_stopping|\w*no_repeat_ngram_size"
    r"|remove_invalid_values|return_dict_in_generate"
)


def _links(config: ModelConfig) -> Iterator[Link]:
    """Gemma's norms multiply by 1 + w."""
    is_gemma = config.norm == "sandwich"

    def norm(theirs: str, ours: str) -> Link:
        return Link(f"{theirs}.weight", (f"{ours}.scale",), offset=float(is_gemma))

    for stack, count in stacks(config).items():
        prefix = f"{stack}." * config.has_encoder
        if count:
            yield norm(f"{prefix}norm", f"{stack}.norm")
        attentions = {"self_attn": "self_attention"}
        attentions |= {"cross_attn": "cross_attention"} if config.has_encoder and stack == "decoder" else {}
        for index in range(count):
            theirs, ours = f"{prefix}layers.{index}", f"{stack}.layers.{index}"
            for their_norm, our_norm in _norms(config, attentions).items():
                yield norm(f"{theirs}.{their_norm}", f"{ours}.{our_norm}")
            for module, attention in attentions.items():
                for their_map, our_map in _PROJECTIONS.items():
                    bias = config.attention_bias is True or (config.attention_bias == "qkv" and our_map != "output")
                    yield from linear(f"{theirs}.{module}.{their_map}", f"{ours}.{attention}.{our_map}", bias=bias)
            for name in ("query", "key") if config.qk_norm else ():
                yield norm(f"{theirs}.self_attn.{name[0]}_norm", f"{ours}.self_attention.{name}_norm")
            for their_map, our_map in _FEED_FORWARD.items():
                yield from linear(
                    f"{theirs}.mlp.{their_map}", f"{ours}.feed_forward.{our_map}", bias=config.feed_forward_bias
                )


def _norms(config: ModelConfig, attentions: dict[str, str]) -> dict[str, str]:
    if config.norm != "sandwich":
        return {
            "input_layernorm": "self_attention_residual.norm",
            "post_attention_layernorm": "feed_forward_residual.norm",
        }
    names = {
        f"{when}_{theirs}_layernorm": f"{ours}_residual.{norm}"
        for theirs, ours in (attentions | {"feedforward": "feed_forward"}).items()
        for when, norm in (("pre", "norm"), ("post", "output_norm"))
    }
    renamed = {"pre_self_attn_layernorm": "input_layernorm", "post_self_attn_layernorm": "post_attention_layernorm"}
    return names if config.has_encoder else {renamed.get(theirs, theirs): ours for theirs, ours in names.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama(Family):
    windows: str = ""  # Which layers may have a sliding window: all, or some.
    is_gemma: bool = False

    def require_understood(self, stated: Values) -> None:
        known = {*(key.theirs for key in self.keys), *self.required}
        for name, value in stated.items():
            if name in ("encoder", "decoder") and isinstance(value, dict):
                self.require_understood(value)
            elif value is None or (not value and _OFF.fullmatch(name)):
                continue
            elif not (name in known or _UNDERSTOOD.fullmatch(name) or _HARMLESS.fullmatch(name)):
                raise UserError(
                    f"This {self.name} model has {name}={str(value)[:80]}, which is not known here and may change its "
                    "logits. If it does not, take it out of config.json in a copy of the model's folder."
                )

    def our_values(self, theirs: Values) -> Values:
        ours, count = super().our_values(theirs), theirs["num_hidden_layers"]
        depth = theirs.get("head_dim") or ours["d_model"] // ours["num_heads"]
        ours |= {
            "d_k": depth,
            "d_v": depth,
            "num_kv_heads": (ours["num_kv_heads"] or 0) * (ours["num_kv_heads"] != ours["num_heads"]),
        }
        usual = _SLIDING if self.windows and theirs.get("sliding_window") else _FULL
        kinds = theirs.get("layer_types") or [usual] * count
        if unknown := set(kinds) - ({_SLIDING, _FULL} if self.windows == "some" else {usual}):
            raise UserError(f"This {self.name} model has layer_types with {min(unknown)}, which cannot be imported.")
        if _SLIDING in kinds and theirs.get("sliding_window"):
            ours |= {
                "window": theirs["sliding_window"],
                "window_layers": _pattern([kind == _SLIDING for kind in kinds]),
            }
        if self.model_type == "smollm3":
            ours["rotary_layers"] = _pattern(theirs["no_rope_layers"][:count])  # There, 1 means that it has them.
        if self.is_gemma:
            scalar = theirs["query_pre_attn_scalar"]
            ours["attention_scale"] = 0.0 if scalar == depth else scalar**-0.5
            ours["logit_cap"] = theirs.get("final_logit_softcapping") or 0.0
            # Transformers does not apply Gemma 3's.
            ours["attention_cap"] = (self.model_type != "gemma3_text" and theirs.get("attn_logit_softcapping")) or 0.0
        return ours | self._our_rotary(theirs)

    def their_values(self, ours: ModelConfig) -> Values:
        """With the rotary settings in the form that Transformers 4 reads too."""
        layers = [dataclasses.replace(ours, layer_index=index) for index in range(ours.num_decoder_layers)]
        theirs = super().their_values(ours) | {"num_key_value_heads": ours.kv_heads, "head_dim": ours.d_k}
        theirs |= {"rope_theta": ours.rotary_base, "rope_scaling": _their_scaling(ours)}
        if self.windows:
            theirs["sliding_window"] = ours.window or (ours.max_positions if self.is_gemma else None)
        if self.windows == "some":
            theirs["layer_types"] = [_SLIDING if layer.own_window else _FULL for layer in layers]
            theirs |= {} if self.is_gemma else {"use_sliding_window": bool(ours.window)}
        if self.model_type == "smollm3":
            theirs["no_rope_layers"] = [int(layer.has_rotary) for layer in layers]
        if self.model_type == "gemma3_text":
            theirs["rope_local_base_freq"] = ours.window_rotary_base or ours.rotary_base
        if self.is_gemma:
            theirs["query_pre_attn_scalar"] = round(ours.attention_scale**-2) if ours.attention_scale else ours.d_k
            theirs |= {
                "attn_logit_softcapping": ours.attention_cap or None,
                "final_logit_softcapping": ours.logit_cap or None,
            }
        return theirs

    def _our_rotary(self, theirs: Values) -> Values:
        rope = theirs.get("rope_parameters") or {"rope_theta": theirs["rope_theta"], **(theirs["rope_scaling"] or {})}
        ours = {}
        if self.model_type == "gemma3_text":
            local = rope.get(_SLIDING) or {"rope_theta": theirs["rope_local_base_freq"]}
            rope, ours["window_rotary_base"] = rope.get(_FULL, rope), self._checked(local, "default")["rope_theta"]
        self._checked(rope, "default", "linear", "llama3")
        if rope.get("rope_type", "default") != "default":
            ours["rotary_scaling"] = rope["factor"]
        if rope.get("rope_type") == "llama3":
            length = rope["original_max_position_embeddings"]
            ours["rotary_wavelengths"] = (length / rope["high_freq_factor"], length / rope["low_freq_factor"])
        return ours | {"rotary_base": rope["rope_theta"]}

    def _checked(self, rope: Values, *kinds: str) -> Values:
        known = ("rope_type", "type", "rope_theta", "factor", "low_freq_factor", "high_freq_factor")
        unknown = [
            f"{name}={value}"
            for name, value in rope.items()
            if name not in (*known, "original_max_position_embeddings")
        ]
        if (kind := rope.get("rope_type", "default")) not in kinds or unknown:
            setting = unknown[0] if kind in kinds else f"rope_type={kind}"
            raise UserError(f"This {self.name} model's rotary positions have {setting}, which cannot be imported.")
        return rope


class T5Gemma(Llama):
    """Gemma 2's layers as an encoder-decoder (Zhang et al. 2025). Each stack has a config of its own."""

    def our_values(self, theirs: Values) -> Values:
        rate = theirs["dropout_rate"]
        encoder, decoder = (Llama.our_values(self, theirs[stack]) for stack in ("encoder", "decoder"))
        count = encoder.pop("num_decoder_layers")
        if different := [key for key in encoder if encoder[key] != decoder.get(key)]:
            raise UserError(f"This T5Gemma model's stacks differ in model.{different[0]}, which is one value for both.")
        return (
            decoder
            | {"num_encoder_layers": count}
            | dict.fromkeys(("dropout", "activation_dropout", "output_dropout"), rate)
        )

    def their_values(self, ours: ModelConfig) -> Values:
        def of_stack(count: int) -> Values:
            values = Llama.their_values(self, dataclasses.replace(ours, num_decoder_layers=count))
            return values | {"model_type": "t5_gemma_module", "architectures": None}

        named = {"model_type": self.model_type, "architectures": [self.architecture], "is_encoder_decoder": True}
        rates = {"dropout_rate": ours.dropout, "attention_dropout": ours.attention_dropout}
        return named | rates | {stack: of_stack(count) for stack, count in stacks(ours).items()}


def _pattern(flags: list[Any]) -> str:
    """The shortest that gives these when it is repeated. Empty means all."""
    digits = "".join(str(int(flag)) for flag in flags)
    period = next(n for n in range(1, len(digits) + 1) if digits[n:] == digits[: len(digits) - n])
    return "" if all(flags) else digits[:period]


def _their_scaling(ours: ModelConfig) -> Values | None:
    if not ours.rotary_wavelengths:
        return None if ours.rotary_scaling == 1 else {"rope_type": "linear", "factor": ours.rotary_scaling}
    kept, scaled = ours.rotary_wavelengths
    length = round(scaled)
    factors = {"factor": ours.rotary_scaling, "low_freq_factor": length / scaled, "high_freq_factor": length / kept}
    return {"rope_type": "llama3", "original_max_position_embeddings": length, **factors}


_KEYS = [
    Key("num_decoder_layers", "num_hidden_layers"),
    Key("d_model", "hidden_size"),
    Key("d_ff", "intermediate_size"),
    Key("num_heads", "num_attention_heads"),
    Key("num_kv_heads", "num_key_value_heads"),
    Key("max_positions", "max_position_embeddings"),
    Key("norm_epsilon", "rms_norm_eps"),
    Key("attention_dropout", "attention_dropout"),
]
_ACTIVATIONS = {"silu": "silu", "gelu_pytorch_tanh": "gelu"} | ACTIVATIONS
_ACTIVATION, _BIAS = (
    Key("activation", "hidden_act", _ACTIVATIONS),
    Key("attention_bias", "attention_bias", {False: False, True: True}),
)
_FIXED = {
    "num_encoder_layers": 0,
    "dropout": 0.0,
    "norm": "pre",
    "norm_type": "rms",
    "positions": "rotary",
    "rotary_pairs": "halves",
    "attention": "scaled_dot",
    "gated": True,
    "scale_embeddings": False,
}
_UNBIASED = _FIXED | {"feed_forward_bias": False}
_GEMMA = _UNBIASED | {"norm": "sandwich", "scale_embeddings": True}

LLAMA = Llama(
    name="Llama",
    model_type="llama",
    architecture="LlamaForCausalLM",
    keys=[*_KEYS, _ACTIVATION, _BIAS, Key("feed_forward_bias", "mlp_bias")],
    fixed=_FIXED,
    links=_links,
    prefix="model.",
    tables={"target": "embed_tokens.weight"},
    ignored=r"rotary_emb\.inv_freq",
)


def _like_llama(name: str, model_type: str, architecture: str, **changes: Any) -> Llama:
    return dataclasses.replace(
        LLAMA, name=name, model_type=model_type, architecture=f"{architecture}ForCausalLM", **changes
    )


SMOLLM3 = _like_llama("SmolLM3", "smollm3", "SmolLM3", windows="some")
MISTRAL = _like_llama("Mistral", "mistral", "Mistral", keys=[*_KEYS, _ACTIVATION], fixed=_UNBIASED, windows="all")
QWEN2 = _like_llama(
    "Qwen 2", "qwen2", "Qwen2", keys=[*_KEYS, _ACTIVATION], fixed=_UNBIASED | {"attention_bias": "qkv"}, windows="some"
)
QWEN3 = _like_llama(
    "Qwen 3", "qwen3", "Qwen3", keys=[*_KEYS, _ACTIVATION, _BIAS], fixed=_UNBIASED | {"qk_norm": True}, windows="some"
)
_AS_GEMMA: Values = {
    "keys": [*_KEYS, Key("activation", "hidden_activation", _ACTIVATIONS), _BIAS],
    "windows": "some",
    "is_gemma": True,
}
GEMMA2 = _like_llama("Gemma 2", "gemma2", "Gemma2", fixed=_GEMMA, **_AS_GEMMA)
GEMMA3 = _like_llama("Gemma 3", "gemma3_text", "Gemma3", fixed=_GEMMA | {"qk_norm": True}, **_AS_GEMMA)
T5GEMMA = T5Gemma(
    name="T5Gemma",
    model_type="t5gemma",
    architecture="T5GemmaForConditionalGeneration",
    fixed={key: value for key, value in _GEMMA.items() if key != "num_encoder_layers"},
    links=_links,
    prefix="model.",
    tables={use: name for use, name in ENCODER_DECODER_TABLES.items() if use != "shared"},
    head="lm_head.out_proj.weight",
    ignored=LLAMA.ignored,
    **_AS_GEMMA,
)
