"""A trained model as CTranslate2 stores it."""

import dataclasses
import importlib.util
from typing import Any

import jax.numpy as jnp
import numpy as np
from etils import epath

from transformer import storage
from transformer.config.schema import ModelConfig
from transformer.errors import UserError
from transformer.inference.translator import Translator
from transformer.model.positions import FIXED_POSITIONS
from transformer.pretrained.model_card import write_card
from transformer.storage import Location
from transformer.tokenizers.sentencepiece import SentencePieceTokenizer

Weights = dict[str, np.ndarray]

_POSITIONS = 2048  # Rows of the sinusoid table, unless the model's sentences need more.
_SANDWICH = {
    "input_layer_norm": "self_attention_residual.norm",
    "post_attention_layer_norm": "self_attention_residual.output_norm",
    "external_pre_encoder_attention_layer_norm": "cross_attention_residual.norm",
    "external_post_encoder_attention_layer_norm": "cross_attention_residual.output_norm",
    "pre_feedforward_layer_norm": "feed_forward_residual.norm",
    "post_feedforward_layer_norm": "feed_forward_residual.output_norm",
}
_ACTIVATIONS = {"relu": "RELU", "gelu": "GELUTanh", "gelu_exact": "GELU", "silu": "SWISH"}


def export(translator: Translator, output: Location, quantization: str | None = None) -> None:
    """Writes model.bin, its config and token list, and the tokenizer, into a folder that appears only when whole."""
    _require_expressible(translator.config.model)
    if not importlib.util.find_spec("ctranslate2"):
        raise UserError("Exporting needs CTranslate2. In the checkout, run: pip install '.[export]'")
    advice = [f"Put {around} each source."] if (around := translator.tokenizer.left_to_the_user()) else []
    if translator.tokenizer.is_chat:
        advice.append(
            "The prompt of a Generator is the source as the user's message, in the tokenizer's chat template."
        )
    elif translator.config.has_prompts and not translator.tokenizer.runs_on:
        advice.append("The prompt of a Generator is the end token, the source, and the end token again.")
    if translator.config.model.has_encoder and (window := translator.config.model.window):
        advice.append(f"Give it no source of over {window:,} tokens, since its encoder has no sliding window.")
    with storage.new_folder(output) as folder:
        write_card(translator, folder, "ctranslate2", advice)
        spec = _model_spec(translator, translator.live.parameters("CTranslate2"))
        spec.validate()
        spec.optimize(quantization)
        spec.save(str(folder))
        for name, content in translator.tokenizer.exported_files().items():
            storage.write_whole(epath.Path(folder, name), content)


def _require_expressible(config: ModelConfig) -> None:
    obstacles = [f"{key}={value}" for key, value in config.plugins.items()]
    if config.attention == "additive":
        obstacles.append("model.attention=additive")
    obstacles += [f"model.{key}" for key in ("prefix_attention", "experts") if getattr(config, key)]
    if config.has_encoder and 0 < config.window < _POSITIONS:  # Its encoder has none, so no source may be longer.
        obstacles.append("a short model.window in an encoder")
    if not config.has_decoder:
        obstacles.append("model.num_decoder_layers=0")
    if config.d_k != config.d_v:
        obstacles.append(f"model.d_k={config.d_k} with another model.d_v={config.d_v}")
    if config.qk_norm and config.has_encoder:
        obstacles.append("model.qk_norm in cross-attention")
    if obstacles:
        raise UserError(f"CTranslate2 cannot express {' or '.join(obstacles)}. Serve this model with `translate`.")


def _model_spec(translator: Translator, parameters: dict[str, Any]) -> Any:
    from ctranslate2 import specs

    config, tokenizer = translator.config.model, translator.tokenizer
    weights = {name: np.array(array) for name, array in parameters.items()}  # It quantises them in place.
    length = max(_POSITIONS, translator.config.longest_example + translator.config.decode.max_extra_length)
    if fixed := FIXED_POSITIONS.get(config.positions):
        weights["embedding.positions"] = np.asarray(fixed(jnp.arange(length) + config.position_offset, config.d_model))
    elif config.positions == "rotary" and config.has_encoder:  # Its encoder always adds a table.
        weights["embedding.positions"] = np.zeros((length, config.d_model), np.float32)
    shape = {
        "num_heads": config.num_heads,
        "head_dim": config.d_k,
        "pre_norm": config.norm != "post",
        "rms_norm": config.norm_type == "rms",
        "activation": specs.Activation[_ACTIVATIONS[config.activation]],
        "ffn_glu": config.gated,
        "rotary_interleave": config.rotary_pairs == "interleaved",
        "rotary_dim": config.d_k if config.positions == "rotary" else None,
        "relative_attention_bias": config.positions == "relative",
        "qk_norm": config.qk_norm,
        "pre_post_layer_norm": config.norm == "sandwich",
        "layernorm_embedding": config.embedding_norm,
    }
    has_encoder, table = config.has_encoder, weights["embedding.table"]
    if not has_encoder:
        shape |= {"num_heads_kv": config.kv_heads}
    decoder = specs.TransformerDecoderSpec(
        config.num_decoder_layers,
        with_encoder_attention=has_encoder,
        external_pre_post_encoder_layers=config.norm == "sandwich",
        **shape,
    )
    if config.logit_cap:
        decoder.final_logit_softcapping = np.float32(config.logit_cap)
    _Filler(weights, config).stack(decoder, "decoder")
    decoder.embeddings.weight = table
    decoder.projection.weight = weights.get("embedding.untied.output", table)
    if config.output_bias:
        decoder.projection.bias = weights["embedding.output_bias"]
    if config.output_scale != 1:
        decoder.scale_outputs = config.output_scale
    pieces = tokenizer.pieces(range(tokenizer.size))
    if has_encoder:
        encoder = specs.TransformerEncoderSpec(config.num_encoder_layers, **shape)
        _Filler(weights, config).stack(encoder, "encoder")
        encoder.embeddings[0].weight = weights.get("embedding.untied.source", table)
        spec = specs.TransformerSpec(encoder, decoder)
        spec.register_source_vocabulary(pieces)
        spec.register_target_vocabulary(pieces)
        spec.config.add_source_eos = isinstance(
            tokenizer, SentencePieceTokenizer
        )  # Transformers' tokenizers add it themselves.
        spec.config.decoder_start_token = pieces[tokenizer.start]
    else:
        spec = specs.TransformerDecoderModelSpec(decoder)
        spec.register_vocabulary(pieces)
    spec.config.eos_token = pieces[tokenizer.eos]
    spec.config.bos_token = pieces[tokenizer.eos if has_encoder else tokenizer.start]
    spec.config.unk_token = pieces[tokenizer.unknown]
    spec.config.layer_norm_epsilon = config.norm_epsilon
    return spec


class _Filler:
    """Copies our weights into CTranslate2's specs."""

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self._weights, self._config = weights, config

    def stack(self, spec: Any, name: str) -> None:
        side = "source" if name == "encoder" else "target"
        spec.scale_embeddings = self._config.scale_embeddings or (
            self._config.widening != 1 and self._config.input_scale
        )
        if hasattr(spec, "position_encodings") and "embedding.positions" in self._weights:
            table = self._weights.get(f"embedding.{side}_positions", self._weights["embedding.positions"])
            if self._config.positions == "learned":
                table = table[self._config.position_offset :] * self._config.widening**0.5
            spec.position_encodings.encodings = table
        if self._config.embedding_norm:
            self._norm(spec.layernorm_embedding, f"embedding.norms.{side}")
        if self._config.norm != "post":
            self._norm(spec.layer_norm, f"{name}.norm")
        for index, layer in enumerate(spec.layer):
            prefix = f"{name}.layers.{index}"
            self._attention(layer.self_attention, f"{prefix}.self_attention", ("query", "key", "value"))
            self._of_the_layer(layer.self_attention, dataclasses.replace(self._config, layer_index=index), name)
            for theirs, ours in _SANDWICH.items():
                if self._config.norm == "sandwich" and hasattr(layer, theirs):
                    self._norm(getattr(layer, theirs), f"{prefix}.{ours}")
            if self._config.positions == "relative":
                layer.self_attention.relative_attention_bias = self._weights[f"{name}.relative_positions.table"]
                layer.self_attention.relative_attention_max_distance = np.int32(self._config.relative_distance)
            if hasattr(layer, "attention"):
                self._attention(layer.attention, f"{prefix}.cross_attention", ("query",), ("key", "value"))
            self._feed_forward(layer.ffn, f"{prefix}.feed_forward")

    def _attention(self, spec: Any, name: str, *fused: tuple[str, ...]) -> None:
        if hasattr(spec, "layer_norm"):
            self._norm(spec.layer_norm, f"{name}_residual.norm")
        for linear, projections in zip(spec.linear, (*fused, ("output",)), strict=True):
            self._linear(linear, *(f"{name}.{projection}" for projection in projections))
        if self._config.qk_norm:
            self._norm(spec.q_norm, f"{name}.query_norm")
            self._norm(spec.k_norm, f"{name}.key_norm")
        if self._config.attention_cap:
            spec.attn_logit_softcapping = np.float32(self._config.attention_cap)
        spec.queries_scale = self._config.score_scale

    def _of_the_layer(self, spec: Any, config: ModelConfig, stack: str) -> None:
        from ctranslate2.specs import RotaryScalingType

        is_local = config.own_window and config.window_rotary_base
        if config.has_rotary:
            spec.rotary_base = np.float32(config.window_rotary_base if is_local else config.rotary_base)
        elif config.positions == "rotary":
            del spec.rotary_dim
        if config.rotary_scaling != 1 and not is_local:
            kind = RotaryScalingType.Llama3 if config.rotary_wavelengths else RotaryScalingType.Linear
            spec.rotary_scaling_type, spec.rotary_scaling_factor = np.int8(kind), np.float32(config.rotary_scaling)
        if config.rotary_wavelengths and not is_local:
            length = round(config.rotary_wavelengths[1])
            high, low = (np.float32(length / one) for one in config.rotary_wavelengths)
            # The spec has these only if every layer is built with them.
            vars(spec).update(
                original_max_position_embeddings=np.int32(length),
                rotary_high_freq_factor=high,
                rotary_low_freq_factor=low,
            )
        if config.own_window and stack == "decoder":
            spec.sliding_window, spec.absolute_window = np.int32(config.own_window), True

    def _feed_forward(self, spec: Any, name: str) -> None:
        if hasattr(spec, "layer_norm"):
            self._norm(spec.layer_norm, f"{name}_residual.norm")
        if self._config.gated:
            self._linear(spec.linear_0, f"{name}.inner.gate")
            self._linear(spec.linear_0_noact, f"{name}.inner.value")
        else:
            self._linear(spec.linear_0, f"{name}.inner")
        self._linear(spec.linear_1, f"{name}.outer")

    def _linear(self, spec: Any, *names: str) -> None:
        spec.weight = np.concatenate([self._for_every_head(name, "kernel") for name in names])
        if f"{names[0]}.bias" in self._weights:
            spec.bias = np.concatenate([self._for_every_head(name, "bias") for name in names])

    def _for_every_head(self, linear: str, part: str) -> np.ndarray:
        """Outputs first. An encoder-decoder's shared keys and values are repeated, which gives the same function."""
        array, config = self._weights[f"{linear}.{part}"].T, self._config
        if not (config.has_encoder and linear.endswith(("attention.key", "attention.value"))):
            return array
        heads = array.reshape(config.kv_heads, -1, *array.shape[1:])
        return np.repeat(heads, config.num_heads // config.kv_heads, axis=0).reshape(-1, *array.shape[1:])

    def _norm(self, spec: Any, name: str) -> None:
        spec.gamma = self._weights[f"{name}.scale"]
        if f"{name}.bias" in self._weights:
            spec.beta = self._weights[f"{name}.bias"]
