"""Figure 1: the encoder-decoder. With no encoder layers, it is a decoder-only language model."""

from typing import Any

from flax import nnx
from jaxtyping import Array, Float

from transformer.config.schema import ModelConfig
from transformer.data.batch import Sequences
from transformer.kernels.mask import Mask
from transformer.model.blocks import LayerNorm
from transformer.model.embedding import Embedding
from transformer.model.layers import Activations, DecoderLayer, EncoderLayer, Memory
from transformer.model.own_code import import_module_class


def mask_between(queries: Sequences, keys: Sequences, causal: bool = False) -> Mask:
    return Mask(queries.segments, keys.segments, queries.positions, keys.positions, causal)


class Stack(nnx.Module):
    """N layers. With `remat`, the backward pass computes each one again instead of storing its activations."""

    def __init__(self, config: ModelConfig, layer: type, count: int, *, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([layer(config, rngs=rngs) for _ in range(count)])
        self.norm = LayerNorm(config.d_model) if config.norm == "pre" else None
        self.remat = False

    def __call__(self, x: Activations, *context: Any) -> Activations:
        for layer in self.layers:
            x = nnx.remat(type(layer).__call__)(layer, x, *context) if self.remat else layer(x, *context)
        return x if self.norm is None else self.norm(x)


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig, vocab_size: int, max_length: int, *, rngs: nnx.Rngs) -> None:
        self.embedding = Embedding(config, vocab_size, max_length, rngs=rngs)
        if config.num_encoder_layers:
            layer = import_module_class(config.encoder_layer) if config.encoder_layer else EncoderLayer
            self.encoder = Stack(config, layer, config.num_encoder_layers, rngs=rngs)
        layer = import_module_class(config.decoder_layer) if config.decoder_layer else DecoderLayer
        self.decoder = Stack(config, layer, config.num_decoder_layers, rngs=rngs)

    def __call__(self, source: Sequences | None, target: Sequences) -> Float[Array, "batch length d_model"]:
        """The decoder's output at each target position. `embedding.logits` turns it into the next token's logits."""
        memory = None if source is None else self.encode(source)
        return self.decode(target, mask_between(target, target, causal=True), source, memory)

    def encode(self, source: Sequences) -> Memory:
        return self.encoder(self.embedding(source.tokens, source.positions), mask_between(source, source))

    def decode(self, target: Sequences, mask: Mask, source: Sequences | None, memory: Memory | None) -> Activations:
        memory_mask = None if source is None else mask_between(target, source)
        return self.decoder(self.embedding(target.tokens, target.positions), mask, memory, memory_mask)
