"""T5 (Raffel et al. 2020), with v1.1 and Flan-T5, and mT5 (Xue et al. 2021)."""

import dataclasses
from collections.abc import Iterator

from transformer.config.schema import ModelConfig
from transformer.pretrained.families.family import (
    ACTIVATIONS,
    ENCODER_DECODER_TABLES,
    Family,
    Key,
    Link,
    linear,
    norm,
    stacks,
)

_PROJECTIONS = {"q": "query", "k": "key", "v": "value", "o": "output"}
_ATTENTIONS = {"self_attention": "SelfAttention", "cross_attention": "EncDecAttention"}
# Their gated-gelu, unlike their gelu, is the tanh form.
_FEED_FORWARD = ACTIVATIONS | {f"gated-{theirs}": ours for theirs, ours in ACTIVATIONS.items()} | {"gated-gelu": "gelu"}


def _links(config: ModelConfig) -> Iterator[Link]:
    inner = {"wi_0": "inner.gate", "wi_1": "inner.value"} if config.gated else {"wi": "inner"}
    for stack, count in stacks(config).items():
        bias = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        yield Link(bias, (f"{stack}.relative_positions.table",))
        yield from norm(f"{stack}.final_layer_norm", f"{stack}.norm", bias=False)
        sublayers = [*(_ATTENTIONS if stack == "decoder" else ["self_attention"]), "feed_forward"]
        for index in range(count):
            for place, sublayer in enumerate(sublayers):
                theirs, ours = f"{stack}.block.{index}.layer.{place}", f"{stack}.layers.{index}.{sublayer}"
                yield from norm(f"{theirs}.layer_norm", f"{ours}_residual.norm", bias=False)
                module = _ATTENTIONS.get(sublayer, "DenseReluDense")
                for their_map, our_map in (
                    _PROJECTIONS if sublayer in _ATTENTIONS else inner | {"wo": "outer"}
                ).items():
                    yield from linear(f"{theirs}.{module}.{their_map}", f"{ours}.{our_map}", bias=False)


_DROPOUTS = ("attention_dropout", "activation_dropout", "output_dropout")
_KEYS = [
    Key("num_encoder_layers", "num_layers"),
    Key("num_decoder_layers", "num_decoder_layers"),
    Key("d_model", "d_model"),
    Key("d_ff", "d_ff"),
    Key("num_heads", "num_heads"),
    Key("d_k", "d_kv"),
    Key("d_v", "d_kv"),
    Key("dropout", "dropout_rate"),
    Key("norm_epsilon", "layer_norm_epsilon"),
    Key("relative_buckets", "relative_attention_num_buckets"),
    Key("relative_distance", "relative_attention_max_distance"),
    Key("activation", "feed_forward_proj", _FEED_FORWARD),
    Key("gated", "feed_forward_proj", {name: name.startswith("gated-") for name in _FEED_FORWARD}),
]
T5 = Family(
    name="T5",
    model_type="t5",
    architecture="T5ForConditionalGeneration",
    keys=[*_KEYS, Key("scale_output", "scale_decoder_outputs")],
    fixed={
        "norm": "pre",
        "norm_type": "rms",
        "positions": "relative",
        "attention": "dot",
        "feed_forward_bias": False,
        "scale_embeddings": False,
    },
    derived=lambda theirs: dict.fromkeys(_DROPOUTS, theirs["dropout_rate"]),
    links=_links,
    prefix="",
    tables=ENCODER_DECODER_TABLES,
    ignored=r"EncDecAttention\.relative_attention_bias",
)
MT5 = dataclasses.replace(T5, name="mT5", model_type="mt5", architecture="MT5ForConditionalGeneration", keys=_KEYS)
