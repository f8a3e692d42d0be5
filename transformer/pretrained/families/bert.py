"""BERT (Devlin et al. 2019), RoBERTa (Liu et al. 2019) and XLM-R (Conneau et al. 2020)."""

import dataclasses
import re
from collections.abc import Iterator

import numpy as np

from transformer.config.schema import ModelConfig
from transformer.pretrained.families.family import ACTIVATIONS, Family, Key, Link, Values, linear, norm
from transformer.pretrained.tensors import Tensors

_POSITIONS, _TYPES = "embeddings.position_embeddings.weight", "embeddings.token_type_embeddings.weight"
_MAPS = {
    **{f"attention.self.{name}": f"self_attention.{name}" for name in ("query", "key", "value")},
    "attention.output.dense": "self_attention.output",
    "intermediate.dense": "feed_forward.inner",
    "output.dense": "feed_forward.outer",
}
# The first checkpoints' names for a norm's parameters, and BERT's names for the head, which RoBERTa's stand for here.
_RENAMED = {
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
    r"^cls\.predictions\.(transform\.)?": "lm_head.",
    r"^lm_head\.LayerNorm": "lm_head.layer_norm",
    r"^lm_head\.decoder\.bias$": "lm_head.bias",
}


def _links(config: ModelConfig) -> Iterator[Link]:
    yield Link(_POSITIONS, ("embedding.positions",))
    yield from norm("embeddings.LayerNorm", "embedding.norms.source")
    for index in range(config.num_encoder_layers):
        theirs, ours = f"encoder.layer.{index}", f"encoder.layers.{index}"
        yield from norm(f"{theirs}.attention.output.LayerNorm", f"{ours}.self_attention_residual.norm")
        yield from norm(f"{theirs}.output.LayerNorm", f"{ours}.feed_forward_residual.norm")
        for their_map, our_map in _MAPS.items():
            yield from linear(f"{theirs}.{their_map}", f"{ours}.{our_map}")
    if config.output_transform:
        yield from linear("lm_head.dense", "embedding.transform.linear")
        yield from norm("lm_head.layer_norm", "embedding.transform.norm")


def _tidy(tensors: Tensors) -> Values:
    """Every token here is of the first segment, so that segment's embedding joins the positions'."""
    tensors.rename(_renamed)
    if _POSITIONS in tensors and _TYPES in tensors:
        tensors.put(_POSITIONS, tensors[_POSITIONS].astype(np.float32) + tensors[_TYPES][0].astype(np.float32))
        tensors.drop(_TYPES)
    return dict.fromkeys(("output_transform", "output_bias"), "lm_head.dense.weight" in tensors)


def _renamed(name: str) -> str:
    for old, new in _RENAMED.items():
        name = re.sub(old, new, name)
    return name


def _after_the_padding(theirs: Values) -> Values:
    offset = theirs["pad_token_id"] + 1
    return {"position_offset": offset, "max_positions": theirs["max_position_embeddings"] - offset}


_KEYS = [
    Key("num_encoder_layers", "num_hidden_layers"),
    Key("d_model", "hidden_size"),
    Key("d_ff", "intermediate_size"),
    Key("num_heads", "num_attention_heads"),
    Key("dropout", "hidden_dropout_prob"),
    Key("attention_dropout", "attention_probs_dropout_prob"),
    Key("max_positions", "max_position_embeddings"),
    Key("norm_epsilon", "layer_norm_eps"),
]
BERT = Family(
    name="BERT",
    model_type="bert",
    architecture="BertForMaskedLM",
    keys=[*_KEYS, Key("activation", "hidden_act", ACTIVATIONS)],
    fixed={
        "num_decoder_layers": 0,
        "norm": "post",
        "positions": "learned",
        "attention": "scaled_dot",
        "attention_bias": True,
        "scale_embeddings": False,
        "embedding_norm": True,
    },
    required={"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False},
    links=_links,
    tidy=_tidy,
    prefix="bert.",
    tables={"target": "embeddings.word_embeddings.weight"},
    head="lm_head.decoder.weight",
    bias="lm_head.bias",
    ignored=r"^(pooler|cls\.seq_relationship|classifier|qa_outputs)\.|^embeddings\.\w+_ids$",
)
ROBERTA = dataclasses.replace(
    BERT,
    name="RoBERTa",
    model_type="roberta",
    architecture="RobertaForMaskedLM",
    keys=[*_KEYS, Key("activation", "hidden_act", {"gelu": "gelu_exact"})],  # Its head has no other.
    derived=_after_the_padding,
    prefix="roberta.",
)
XLM_ROBERTA = dataclasses.replace(ROBERTA, name="XLM-R", model_type="xlm-roberta", architecture="XLMRobertaForMaskedLM")
