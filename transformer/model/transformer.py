"""Figure 1: the encoder-decoder. With no layers in one stack, it is a decoder-only or an encoder-only model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from transformer import plugins
from transformer.config.schema import ModelConfig
from transformer.data.batch import Sequences
from transformer.errors import UserError
from transformer.kernels.head import Head
from transformer.kernels.matmul import products_in
from transformer.model.blocks import Activations, Dropout, make_norm
from transformer.model.embedding import Embedding
from transformer.model.layers import DecoderLayer, EncoderLayer, Memory
from transformer.model.masks import Mask, mask_between
from transformer.model.positions import RelativePositions


class Transformer(nnx.Module):
    """`max_length` matters only to learned positions. Like any NNX module, it has dropout until `eval()`."""

    def __init__(self, config: ModelConfig, vocab_size: int, max_length: int, *, rngs: nnx.Rngs) -> None:
        self.config, self.most_positions = config, config.most_positions(max_length)
        self.embedding = Embedding(config, vocab_size, max_length, rngs=rngs)
        if config.has_encoder:
            layer = plugins.load("model.encoder_layer", config.encoder_layer) if config.encoder_layer else EncoderLayer
            self.encoder = Stack(config, layer, config.num_encoder_layers, rngs=rngs)
        if config.has_decoder:
            layer = plugins.load("model.decoder_layer", config.decoder_layer) if config.decoder_layer else DecoderLayer
            self.decoder = Stack(config, layer, config.num_decoder_layers, rngs=rngs)

    def __call__(self, source: Sequences | None, target: Sequences | None = None) -> Activations:
        """The decoder's output at each target position. `head` turns it into the next token's logits.

        An encoder-only model gives the encoder's output at each source position.
        """
        if (source is None) == self.config.has_encoder:
            raise UserError("A model with an encoder needs a source, and a decoder-only model takes None in its place.")
        if source is not None and not self.config.has_decoder:
            return self.encode(source)
        if target is None:
            raise UserError("A model with a decoder needs a target, which is the decoder's input.")
        if source is None:
            return self.decode(target, self.causal_mask(target), None, None)
        return self.decode(target, self.causal_mask(target), self.encode(source), mask_between(target, source))

    @jax.named_scope("encoder")
    def encode(self, source: Sequences) -> Memory:
        return self.encoder(self.embedding(source, "source"), mask_between(source, source))

    @jax.named_scope("decoder")
    def decode(self, target: Sequences, mask: Mask, memory: Memory | None, memory_mask: Mask | None) -> Activations:
        return self.decoder(self.embedding(target, "target"), mask, memory, memory_mask)

    def causal_mask(self, target: Sequences) -> Mask:
        """Section 3.2.3: a position sees nothing after itself. With prefix attention, it also sees the whole prompt."""
        prefix = target.is_prompt if self.config.prefix_attention else None
        return mask_between(target, target).replace(causal=True, prefix=prefix)

    @property
    def head(self) -> Head:
        return self.embedding.head()


class Stack(nnx.Module):
    """Section 3.1: N identical layers."""

    def __init__(self, config: ModelConfig, layer: type, count: int, *, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([layer(dataclasses.replace(config, layer_index=i), rngs=rngs) for i in range(count)])
        self.relative_positions = RelativePositions(config, rngs=rngs) if config.positions == "relative" else None
        self.norm = make_norm(config) if config.norm != "post" else None
        self.dropout = Dropout(config.output_dropout, rngs=rngs)
        # The training step sets these two.
        self.remat: Callable[..., bool] | None = None  # Says what to store. The backward pass computes the rest again.
        self.is_scanned = False  # If set, the one layer holds the arrays of all.

    def __call__(self, x: Activations, mask: Mask, *memory_and_mask: Any) -> Activations:
        if self.relative_positions is not None:
            mask = mask.replace(bias=self.relative_positions(mask))

        def apply(layer: Any, x: Activations) -> Activations:
            return layer(x, mask, *memory_and_mask)

        if self.remat:
            apply = nnx.remat(apply, policy=self.remat, prevent_cse=not self.is_scanned)
        with products_in(x.dtype):
            for index, layer in enumerate(self.layers):
                with jax.named_scope("layers" if self.is_scanned else f"layer_{index}"):
                    x = _scan(apply, layer, x) if self.is_scanned else apply(layer, x)
        return self.dropout(x if self.norm is None else self.norm(x))


def _scan(apply: Callable[[Any, Activations], Activations], layers: nnx.Module, x: Activations) -> Activations:
    graphdef, variables, constants = nnx.split(layers, nnx.Variable, ...)  # type: ignore[misc]

    def of_layer(x: Activations, variables: Any) -> tuple[Activations, Any]:
        layer = nnx.merge(graphdef, variables, constants)
        return apply(layer, x), nnx.state(layer, (nnx.RngCount, nnx.Intermediate))

    x, changed = jax.lax.scan(of_layer, x, variables)
    nnx.update(layers, changed)
    return x
