"""GPT-2 (Radford et al. 2019)."""

from collections.abc import Iterator

from transformer.config.schema import ModelConfig
from transformer.pretrained.families.family import ACTIVATIONS, Family, Key, Link, linear, norm

# Its linear maps have their inputs first, as ours do.
_MAPS = {
    "attn.c_attn": ("self_attention.query", "self_attention.key", "self_attention.value"),
    "attn.c_proj": ("self_attention.output",),
    "mlp.c_fc": ("feed_forward.inner",),
    "mlp.c_proj": ("feed_forward.outer",),
}


def _links(config: ModelConfig) -> Iterator[Link]:
    yield Link("wpe.weight", ("embedding.positions",))
    yield from norm("ln_f", "decoder.norm")
    for index in range(config.num_decoder_layers):
        theirs, ours = f"h.{index}", f"decoder.layers.{index}"
        yield from norm(f"{theirs}.ln_1", f"{ours}.self_attention_residual.norm")
        yield from norm(f"{theirs}.ln_2", f"{ours}.feed_forward_residual.norm")
        for their_map, our_maps in _MAPS.items():
            yield from linear(f"{theirs}.{their_map}", *(f"{ours}.{name}" for name in our_maps), is_transposed=False)


GPT2 = Family(
    name="GPT-2",
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    keys=[
        Key("num_decoder_layers", "n_layer"),
        Key("d_model", "n_embd"),
        Key("d_ff", "n_inner"),
        Key("num_heads", "n_head"),
        Key("dropout", "resid_pdrop"),
        Key("attention_dropout", "attn_pdrop"),
        Key("max_positions", "n_positions"),
        Key("norm_epsilon", "layer_norm_epsilon"),
        Key("activation", "activation_function", ACTIVATIONS),
        Key("attention", "scale_attn_weights", {True: "scaled_dot", False: "dot"}),
    ],
    fixed={
        "num_encoder_layers": 0,
        "norm": "pre",
        "positions": "learned",
        "attention_bias": True,
        "scale_embeddings": False,
    },
    required={"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    derived=lambda theirs: {"d_ff": theirs["n_inner"] or 4 * theirs["n_embd"]},
    links=_links,
    prefix="transformer.",
    tables={"target": "wte.weight"},
    ignored=r"\.attn\.(masked_)?bias",
)
