"""BART (Lewis et al. 2020), and the families that name their weights alike: mBART, Marian and M2M100."""

import dataclasses
from collections.abc import Iterator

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
    norm,
    stacks,
)

_PROJECTIONS = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "out_proj": "output"}


def _links(config: ModelConfig) -> Iterator[Link]:
    for stack, count in stacks(config).items():
        side, positions = ("source", "source_positions") if stack == "encoder" else ("target", "positions")
        if config.positions == "learned":
            yield Link(f"{stack}.embed_positions.weight", (f"embedding.{positions}",))
        if config.embedding_norm:
            yield from norm(f"{stack}.layernorm_embedding", f"embedding.norms.{side}")
        if config.norm == "pre":
            yield from norm(f"{stack}.layer_norm", f"{stack}.norm")
        for index in range(count):
            yield from _of_layer(f"{stack}.layers.{index}", has_cross_attention=stack == "decoder")


def _of_layer(layer: str, has_cross_attention: bool) -> Iterator[Link]:
    attentions = {"self_attn": "self_attention"} | ({"encoder_attn": "cross_attention"} if has_cross_attention else {})
    for theirs, ours in attentions.items():
        yield from norm(f"{layer}.{theirs}_layer_norm", f"{layer}.{ours}_residual.norm")
        for their_map, our_map in _PROJECTIONS.items():
            yield from linear(f"{layer}.{theirs}.{their_map}", f"{layer}.{ours}.{our_map}")
    yield from norm(f"{layer}.final_layer_norm", f"{layer}.feed_forward_residual.norm")
    yield from linear(f"{layer}.fc1", f"{layer}.feed_forward.inner")
    yield from linear(f"{layer}.fc2", f"{layer}.feed_forward.outer")


_LIKE_BART = {"attention": "scaled_dot", "attention_bias": True, "norm_epsilon": 1e-5}
BART = Family(
    name="BART",
    model_type="bart",
    architecture="BartForConditionalGeneration",
    keys=[
        Key("num_encoder_layers", "encoder_layers"),
        Key("num_decoder_layers", "decoder_layers"),
        Key("d_model", "d_model"),
        Key("d_ff", "encoder_ffn_dim"),
        Key("d_ff", "decoder_ffn_dim"),
        Key("num_heads", "encoder_attention_heads"),
        Key("num_heads", "decoder_attention_heads"),
        Key("dropout", "dropout"),
        Key("attention_dropout", "attention_dropout"),
        Key("activation_dropout", "activation_dropout"),
        Key("max_positions", "max_position_embeddings"),
        Key("scale_embeddings", "scale_embedding"),
        Key("activation", "activation_function", ACTIVATIONS),
    ],
    fixed={
        **_LIKE_BART,
        "norm": "post",
        "positions": "learned",
        "position_offset": 2,
        "tie_positions": False,
        "embedding_norm": True,
        "output_bias": True,
    },
    links=_links,
    prefix="model.",
    tables=ENCODER_DECODER_TABLES,
    ignored=r"(en|de)coder\.version",
)
# Liu et al. 2020.
MBART = dataclasses.replace(
    BART,
    name="mBART",
    model_type="mbart",
    architecture="MBartForConditionalGeneration",
    fixed=BART.fixed | {"norm": "pre"},
)
# Fan et al. 2021. NLLB (NLLB Team 2022) has the same shape.
M2M100 = dataclasses.replace(
    BART,
    name="M2M100",
    model_type="m2m_100",
    architecture="M2M100ForConditionalGeneration",
    fixed=_LIKE_BART | {"norm": "pre", "positions": "fairseq"},
    derived=lambda theirs: {"position_offset": theirs["pad_token_id"] + 1},
    ignored=r"embed_positions\.weights",
)


def _with_one_vocabulary(theirs: Values) -> Values:
    if not theirs.get("share_encoder_decoder_embeddings", True):
        raise UserError(
            "This Marian model has a vocabulary for each language. Only one that shares it can be imported."
        )
    return {}


# Junczys-Dowmunt et al. 2018. The OPUS-MT models (Tiedemann and Thottingal 2020) were trained in it.
MARIAN = dataclasses.replace(
    BART,
    name="Marian",
    model_type="marian",
    architecture="MarianMTModel",
    fixed=_LIKE_BART | {"norm": "post", "positions": "concatenated", "output_bias": True},
    derived=_with_one_vocabulary,
    ignored=r"embed_positions\.weight",
)
