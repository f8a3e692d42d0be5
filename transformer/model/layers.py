"""Sections 3.1 and 3.3: the layers of the encoder and the decoder."""

from collections.abc import Callable

import jax
from flax import nnx
from jaxtyping import Array, Float

from transformer.config.schema import ModelConfig
from transformer.kernels.mask import Mask
from transformer.model.attention import MultiHeadAttention
from transformer.model.blocks import Dropout, LayerNorm, Linear
from transformer.sharding.rules import constrain

Activations = Float[Array, "batch length d_model"]
Memory = Float[Array, "batch source_length d_model"]


class FeedForward(nnx.Module):
    """Section 3.3: max(0, x W_1 + b_1) W_2 + b_2."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.inner = Linear(config.d_model, config.d_ff, ("embed", "mlp"), bias=True, rngs=rngs)
        self.outer = Linear(config.d_ff, config.d_model, ("mlp", "embed"), bias=True, rngs=rngs)
        self.activation = jax.nn.relu if config.activation == "relu" else jax.nn.gelu

    def __call__(self, x: Activations) -> Activations:
        return self.outer(constrain(self.activation(self.inner(x)), "batch", None, "mlp"))


class Residual(nnx.Module):
    """LayerNorm(x + Dropout(Sublayer(x))), or with pre-norm, x + Dropout(Sublayer(LayerNorm(x)))."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.norm_first = config.norm == "pre"
        self.norm = LayerNorm(config.d_model)
        self.dropout = Dropout(config.dropout, rngs=rngs)

    def __call__(self, x: Activations, sublayer: Callable[[Array], Array]) -> Activations:
        x = constrain(x, "batch", None, None)
        if self.norm_first:
            return x + self.dropout(sublayer(self.norm(x)))
        return self.norm(x + self.dropout(sublayer(x)))


class EncoderLayer(nnx.Module):
    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.self_attention = MultiHeadAttention(config, "encoder", rngs=rngs)
        self.self_attention_residual = Residual(config, rngs=rngs)
        self.feed_forward = FeedForward(config, rngs=rngs)
        self.feed_forward_residual = Residual(config, rngs=rngs)

    def __call__(self, x: Activations, mask: Mask) -> Activations:
        x = self.self_attention_residual(x, lambda h: self.self_attention(h, h, mask))
        return self.feed_forward_residual(x, self.feed_forward)


class DecoderLayer(nnx.Module):
    """In a decoder-only model there is no memory, and no cross-attention."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.self_attention = MultiHeadAttention(config, "decoder", rngs=rngs)
        self.self_attention_residual = Residual(config, rngs=rngs)
        if config.num_encoder_layers:
            self.cross_attention = MultiHeadAttention(config, "cross", rngs=rngs)
            self.cross_attention_residual = Residual(config, rngs=rngs)
        self.feed_forward = FeedForward(config, rngs=rngs)
        self.feed_forward_residual = Residual(config, rngs=rngs)

    def __call__(self, x: Activations, mask: Mask, memory: Memory | None, memory_mask: Mask | None) -> Activations:
        x = self.self_attention_residual(x, lambda h: self.self_attention(h, h, mask))
        if memory is not None and memory_mask is not None:
            x = self.cross_attention_residual(x, lambda h: self.cross_attention(h, memory, memory_mask))
        return self.feed_forward_residual(x, self.feed_forward)
