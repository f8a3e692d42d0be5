"""Sections 3.1 and 3.3: the layers of the encoder and the decoder."""

import functools
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Float

from transformer.config.schema import ModelConfig
from transformer.model.attention import MultiHeadAttention
from transformer.model.blocks import ACTIVATIONS, Activations, Dropout, Linear, Sublayer, make_norm
from transformer.model.experts import MixtureOfExperts
from transformer.model.masks import Mask
from transformer.sharding.rules import constrain

Memory = Float[Array, "batch source_length d_model"]


class FeedForward(nnx.Module):
    """Section 3.3, equation 2: FFN(x) = max(0, x W_1 + b_1) W_2 + b_2."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        def linear(name: str, inputs: int, outputs: int, *axes: Any) -> Linear:
            return Linear(inputs, outputs, axes, bias=config.feed_forward_bias, **config.lora(name), rngs=rngs)

        def inner(name: str) -> Linear:
            return linear(name, config.d_model, config.d_ff, "embed", "mlp")

        self.config = config
        self.inner: Any = nnx.Dict(gate=inner("gate"), value=inner("inner")) if config.gated else inner("inner")
        self.dropout = Dropout(config.activation_dropout, rngs=rngs)
        self.outer = linear("outer", config.d_ff, config.d_model, "mlp", "embed")

    @jax.named_scope("feed_forward")
    def __call__(self, x: Activations) -> Activations:
        activation = ACTIVATIONS[self.config.activation]
        if self.config.gated:  # Shazeer 2020: SwiGLU with silu, GEGLU with gelu.
            hidden = activation(self.inner.gate(x)) * self.inner.value(x)
        else:
            hidden = activation(self.inner(x))
        return self.outer(constrain(self.dropout(hidden), "batch", "length", "mlp"))


class Residual(nnx.Module):
    """Sections 3.1 and 5.4: LayerNorm(x + Dropout(Sublayer(x)))."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.placement = config.norm
        self.norm = make_norm(config)
        if config.norm == "sandwich":
            self.output_norm = make_norm(config)
        self.dropout = Dropout(config.dropout, rngs=rngs)

    def __call__(self, x: Activations, sublayer: Sublayer) -> Activations:
        x = constrain(x, "batch", "length", None)
        if self.placement == "pre":
            return x + self.dropout(sublayer(self.norm(x)))
        if self.placement == "sandwich":
            return x + self.dropout(self.output_norm(sublayer(self.norm(x))))
        return self.norm(x + self.dropout(sublayer(x)))


class EncoderLayer(nnx.Module):
    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.self_attention = MultiHeadAttention(config, "encoder", rngs=rngs)
        self.self_attention_residual = Residual(config, rngs=rngs)
        self.feed_forward = (MixtureOfExperts if config.experts else FeedForward)(config, rngs=rngs)
        self.feed_forward_residual = Residual(config, rngs=rngs)

    def __call__(self, x: Activations, mask: Mask) -> Activations:
        x = self.self_attention_residual(x, lambda h: self.self_attention(h, h, mask))
        return self.feed_forward_residual(x, _of_tokens(self.feed_forward, mask))


class DecoderLayer(nnx.Module):
    """In a decoder-only model there is no memory, and no cross-attention."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.self_attention = MultiHeadAttention(config, "decoder", rngs=rngs)
        self.self_attention_residual = Residual(config, rngs=rngs)
        if config.has_encoder:
            self.cross_attention = MultiHeadAttention(config, "cross", rngs=rngs)
            self.cross_attention_residual = Residual(config, rngs=rngs)
        self.feed_forward = (MixtureOfExperts if config.experts else FeedForward)(config, rngs=rngs)
        self.feed_forward_residual = Residual(config, rngs=rngs)

    def __call__(self, x: Activations, mask: Mask, memory: Memory | None, memory_mask: Mask | None) -> Activations:
        x = self.self_attention_residual(x, lambda h: self.self_attention(h, h, mask))
        if memory is not None and memory_mask is not None:
            x = self.cross_attention_residual(x, lambda h: self.cross_attention(h, memory, memory_mask))
        return self.feed_forward_residual(x, _of_tokens(self.feed_forward, mask))


def _of_tokens(feed_forward: Any, mask: Mask) -> Sublayer:
    """Experts need the mask, to leave out the padding."""
    return functools.partial(feed_forward, mask=mask) if isinstance(feed_forward, MixtureOfExperts) else feed_forward
