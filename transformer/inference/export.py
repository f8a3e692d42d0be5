"""A trained model as CTranslate2 stores it."""

import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from transformer import storage
from transformer.config.schema import ModelConfig
from transformer.errors import UserError
from transformer.inference.translator import Translator
from transformer.model.blocks import LAYER_NORM_EPSILON
from transformer.model.positions import sinusoids
from transformer.storage import Location

Weights = dict[str, np.ndarray]

_POSITIONS = 2048  # Rows of the sinusoid table, unless the model's sentences need more.


def export(translator: Translator, output: Location) -> None:
    """Writes model.bin, its config and token list, and vocabulary.model, into a folder that appears only when whole."""
    if len(translator.ensemble.parameters) > 1:
        raise UserError("CTranslate2 has no ensembles. Export one --workdir at a time.")
    _require_expressible(translator.config.model)
    folder = Path(storage.locate(output))
    if storage.is_remote(output) or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
        raise UserError(f"--output ({output}) must be a new or empty folder on a local disk.")
    if not importlib.util.find_spec("ctranslate2"):
        raise UserError("Exporting needs CTranslate2. In the checkout, run: pip install '.[export]'")
    spec = _model_spec(translator)
    spec.validate()
    spec.optimize()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
            (partial := Path(temporary) / "model").mkdir()
            spec.save(str(partial))
            (partial / "vocabulary.model").write_bytes(translator.vocabulary.serialised)
            partial.replace(folder)
    except OSError as error:
        raise UserError(f"Cannot write --output ({output}): {error.strerror}.") from None


def _require_expressible(config: ModelConfig) -> None:
    obstacles = [f"{key}={value}" for key, value in config.own_code.items()]
    obstacles += ["model.attention=additive"] * (config.attention == "additive")
    obstacles += [f"model.d_k={config.d_k} with another model.d_v={config.d_v}"] * (config.d_k != config.d_v)
    if obstacles:
        raise UserError(f"CTranslate2 cannot express {' or '.join(obstacles)}. Serve this model with `translate`.")


def _model_spec(translator: Translator) -> Any:
    from ctranslate2 import specs

    config, vocabulary = translator.config.model, translator.vocabulary
    weights = {name: np.asarray(array) for name, array in translator.ensemble.parameters[0].items()}
    length = max(_POSITIONS, translator.ensemble.max_length + translator.config.decode.max_extra_length)
    if config.positions == "sinusoidal":
        weights["embedding.positions"] = np.asarray(sinusoids(jnp.arange(length), config.d_model))
    elif config.positions == "rotary":  # Its encoder always adds a table.
        weights["embedding.positions"] = np.zeros((length, config.d_model), np.float32)
    shape = {
        "num_heads": config.num_heads,
        "head_dim": config.d_k,
        "pre_norm": config.norm == "pre",
        "activation": specs.Activation.RELU if config.activation == "relu" else specs.Activation.GELUTanh,
        "rotary_dim": config.d_k if config.positions == "rotary" else None,
    }
    has_encoder = config.num_encoder_layers > 0
    decoder = specs.TransformerDecoderSpec(config.num_decoder_layers, with_encoder_attention=has_encoder, **shape)
    _fill_stack(decoder, "decoder", weights, config)
    decoder.embeddings.weight = decoder.projection.weight = weights["embedding.table"]
    pieces = vocabulary.pieces(range(vocabulary.size))
    if has_encoder:
        encoder = specs.TransformerEncoderSpec(config.num_encoder_layers, **shape)
        _fill_stack(encoder, "encoder", weights, config)
        encoder.embeddings[0].weight = weights["embedding.table"]
        spec = specs.TransformerSpec(encoder, decoder)
        spec.register_source_vocabulary(pieces)
        spec.register_target_vocabulary(pieces)
        spec.config.add_source_eos, spec.config.decoder_start_token = True, pieces[vocabulary.eos]
    else:
        spec = specs.TransformerDecoderModelSpec(decoder)
        spec.register_vocabulary(pieces)
    spec.config.bos_token = spec.config.eos_token = pieces[vocabulary.eos]
    spec.config.unk_token = pieces[vocabulary.unknown]
    spec.config.layer_norm_epsilon = LAYER_NORM_EPSILON
    return spec


def _fill_stack(spec: Any, stack: str, weights: Weights, config: ModelConfig) -> None:
    def fill_norm(norm: Any, name: str) -> None:
        norm.gamma, norm.beta = weights[f"{name}.norm.scale"], weights[f"{name}.norm.bias"]

    def fill_attention(attention: Any, name: str, *fused: tuple[str, ...]) -> None:
        fill_norm(attention.layer_norm, f"{name}_residual")
        for linear, parts in zip(attention.linear, (*fused, ("output",)), strict=True):
            linear.weight = np.concatenate([weights[f"{name}.{part}.kernel"].T for part in parts])
            if config.attention_bias:
                linear.bias = np.concatenate([weights[f"{name}.{part}.bias"] for part in parts])
        if config.attention == "dot":
            attention.queries_scale = 1.0

    if hasattr(spec, "position_encodings"):
        spec.position_encodings.encodings = weights["embedding.positions"]
    if config.norm == "pre":
        fill_norm(spec.layer_norm, stack)
    for index, layer in enumerate(spec.layer):
        name = f"{stack}.layers.{index}"
        fill_attention(layer.self_attention, f"{name}.self_attention", ("query", "key", "value"))
        if hasattr(layer, "attention"):
            fill_attention(layer.attention, f"{name}.cross_attention", ("query",), ("key", "value"))
        fill_norm(layer.ffn.layer_norm, f"{name}.feed_forward_residual")
        for linear, part in ((layer.ffn.linear_0, "inner"), (layer.ffn.linear_1, "outer")):
            linear.weight = weights[f"{name}.feed_forward.{part}.kernel"].T
            linear.bias = weights[f"{name}.feed_forward.{part}.bias"]
