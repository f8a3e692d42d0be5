"""Section 3.4: embeddings and softmax."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from transformer.config.schema import ModelConfig
from transformer.data.batch import Sequences
from transformer.kernels.head import Head
from transformer.kernels.matmul import products_in
from transformer.model.blocks import ACTIVATIONS, Activations, Dropout, Linear, make_norm
from transformer.model.positions import FIXED_POSITIONS
from transformer.sharding.rules import constrain
from transformer.tokenizers.protocol import Side

_UNTIED = {"all": (), "target": ("source",), "inputs": ("output",), "none": ("source", "output")}


class Embedding(nnx.Module):
    """One table embeds source and target tokens, and turns the decoder's output into logits."""

    def __init__(self, config: ModelConfig, vocab_size: int, max_length: int, *, rngs: nnx.Rngs) -> None:
        def table(rows: int, axis: str | None) -> nnx.Param:
            initialise = nnx.initializers.normal(config.d_model**-0.5)
            return nnx.Param(initialise(rngs.params(), (rows, config.d_model)), axes=(axis, "embed"))

        self.config = config
        self.dtype = jnp.bfloat16 if config.dtype == "bfloat16" else jnp.float32  # Of all the model's activations.
        self.table = table(vocab_size, "vocab")
        self.dropout = Dropout(config.dropout, rngs=rngs)

        # The paper has none of these.
        sides = ("source",) * config.has_encoder + ("target",) * config.has_decoder
        uses = [use for use in _UNTIED[config.tie] if use == "output" or len(sides) == 2]
        self.untied = nnx.Dict({use: table(vocab_size, "vocab") for use in uses})
        if config.positions == "learned":
            rows = config.position_offset + (config.max_positions or max_length)
            self.positions = table(rows, None)
            if len(sides) == 2 and not config.tie_positions:
                self.source_positions = table(rows, None)
        self.token_dropout = Dropout(config.token_dropout, rngs=rngs)
        self.norms = nnx.Dict({side: make_norm(config) for side in sides if config.embedding_norm})
        self.transform = OutputTransform(config, rngs=rngs) if config.output_transform else None
        self.output_bias = nnx.Param(jnp.zeros(vocab_size), axes=("vocab",)) if config.output_bias else None

    @jax.named_scope("embedding")
    def __call__(self, sequences: Sequences, side: Side) -> Activations:
        config, positions = self.config, sequences.positions + self.config.position_offset
        x = constrain(self.untied.get(side, self.table)[...], "vocab", None)[sequences.tokens].astype(jnp.float32)
        x *= config.input_scale  # The paper's is √d_model.
        if config.token_dropout:  # A dropped token keeps its position, and the others are not scaled up.
            x *= self.token_dropout(jnp.ones((*x.shape[:2], 1))) > 0

        # Section 3.5. Rotary and relative positions add nothing here, because they act in attention.
        if config.positions in FIXED_POSITIONS:
            x += FIXED_POSITIONS[config.positions](positions, config.d_model)
        elif config.positions == "learned":
            x += getattr(self, f"{side}_positions", self.positions)[...][positions] * config.widening**0.5
        if config.embedding_norm:
            x = self.norms[side](x)
        # Section 5.4: dropout applies to the sum of the embeddings and the positional encodings.
        return self.dropout(constrain(x.astype(self.dtype), "batch", "length", None))

    def head(self) -> Head:
        bias = None if self.output_bias is None else self.output_bias[...]
        table = self.untied.get("output", self.table)[...]
        return Head(table, bias, self.config.output_scale, self.config.logit_cap, self.transform)


class OutputTransform(nnx.Module):
    """BERT's, before the logits."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.activation = config.activation
        self.linear = Linear(config.d_model, config.d_model, ("embed", None), bias=True, rngs=rngs)
        self.norm = make_norm(config)

    def __call__(self, x: Float[Array, "*batch d_model"]) -> Float[Array, "*batch d_model"]:
        with products_in(x.dtype):
            return self.norm(ACTIVATIONS[self.activation](self.linear(x)))
