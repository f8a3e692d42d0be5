"""Section 3.4: one matrix embeds source and target tokens, and turns the decoder's output into logits."""

import math

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from transformer.config.schema import ModelConfig
from transformer.kernels.chunked import product
from transformer.model.blocks import Dropout
from transformer.model.positions import sinusoids
from transformer.sharding.rules import constrain


class Embedding(nnx.Module):
    def __init__(self, config: ModelConfig, vocab_size: int, max_length: int, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.dtype = jnp.bfloat16 if config.dtype == "bfloat16" else jnp.float32
        initialise = nnx.initializers.normal(config.d_model**-0.5)
        self.table = nnx.Param(initialise(rngs.params(), (vocab_size, config.d_model)), axes=("vocab", "embed"))
        if config.positions == "learned":
            self.positions = nnx.Param(initialise(rngs.params(), (max_length, config.d_model)), axes=(None, "embed"))
        self.dropout = Dropout(config.dropout, rngs=rngs)
        self.token_dropout = Dropout(config.token_dropout, rngs=rngs)

    def __call__(
        self, tokens: Int[Array, "batch length"], positions: Int[Array, "batch length"]
    ) -> Float[Array, "batch length d_model"]:
        x = constrain(self.table[...], None, None)[tokens] * math.sqrt(self.config.d_model)
        if self.config.token_dropout:  # A dropped token keeps its position, and the others are not scaled up.
            x *= self.token_dropout(jnp.ones((*tokens.shape, 1))) > 0
        if self.config.positions == "sinusoidal":
            x += sinusoids(positions, self.config.d_model)
        elif self.config.positions == "learned":
            x += self.positions[...][positions]
        return self.dropout(constrain(x.astype(self.dtype), "batch", None, None))

    def logits(self, x: Float[Array, "*batch d_model"]) -> Float[Array, "*batch vocab"]:
        return product("...d,vd->...v", x, self.table[...])
