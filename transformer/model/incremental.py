"""Runs the decoder a token at a time, on the same layers as training.

The hypotheses of a sentence share one row of the cache, as a tree, and the mask lets each see its own ancestors. So the
source is projected once a sentence, and when beams change places only the mask moves, never the cache. A slot that no
hypothesis descends from any more is used again. Beams share most of their past, so a row needs few more slots than one
hypothesis has tokens.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from transformer.data.batch import Sequences
from transformer.kernels.mask import Mask
from transformer.model.attention import KeyValueCache, MultiHeadAttention
from transformer.model.transformer import Transformer


class DecoderState(NamedTuple):
    """Every array has one row for each sentence."""

    source: Sequences | None
    memory: Float[Array, "batch source_length d_model"] | None
    branches: Bool[Array, "batch beams slots"]
    key_positions: Int[Array, "batch slots"]
    keys_and_values: list[tuple[Array, Array]]

    @property
    def has_room(self) -> Bool[Array, " batch"]:
        """Whether the next step is sure to find a slot for every beam. Without one, its result is wrong."""
        return (~self.branches.any(axis=1)).sum(axis=1) >= self.branches.shape[1]


def start_decoding(model: Transformer, source: Sequences | None, batch: int, beams: int, slots: int) -> DecoderState:
    memory = None if source is None else model.encode(source)

    def remembered(attention: MultiHeadAttention) -> tuple[Array, Array]:
        if memory is not None and attention.role == "cross":
            return attention.keys_and_values(memory)
        config, dtype = attention.config, model.embedding.dtype
        shape = (batch, config.num_heads, slots)
        return jnp.zeros((*shape, config.d_k), dtype), jnp.zeros((*shape, config.d_v), dtype)

    branches, key_positions = jnp.zeros((batch, beams, slots), bool), jnp.zeros((batch, slots), int)
    return DecoderState(source, memory, branches, key_positions, [remembered(one) for one in _attentions(model)])


def decode_step(
    model: Transformer,
    state: DecoderState,
    tokens: Int[Array, "batch beams"],
    parents: Int[Array, "batch beams"],
    positions: Int[Array, " batch"],
) -> tuple[Float[Array, "batch beams vocab"], DecoderState]:
    """Extends hypothesis `parents[i, j]` by `tokens[i, j]`, and gives the next token's log-probabilities."""
    ancestors = jnp.take_along_axis(state.branches, parents[..., None], axis=1, mode="clip")
    _, slots = jax.lax.top_k((~ancestors.any(axis=1)).astype(jnp.float32), tokens.shape[1])
    own = jnp.arange(ancestors.shape[-1]) == slots[..., None]
    branches, key_positions = ancestors | own, jnp.where(own.any(axis=1), positions[:, None], state.key_positions)
    target = Sequences(tokens, jnp.broadcast_to(positions[:, None], tokens.shape), jnp.ones_like(tokens))
    mask = Mask(target.segments, jnp.ones_like(key_positions), target.positions, key_positions, True, branches)

    attentions = _attentions(model)
    for attention, (keys, values) in zip(attentions, state.keys_and_values, strict=True):
        attention.cache = KeyValueCache(keys, values, slots)
    logits = model.embedding.logits(model.decode(target, mask, state.source, state.memory))
    written = [attention.cache[:2] for attention in attentions if attention.cache]
    return jax.nn.log_softmax(logits), DecoderState(state.source, state.memory, branches, key_positions, written)


def _attentions(model: Transformer) -> list[MultiHeadAttention]:
    modules = (node for _, node in nnx.iter_graph(model.decoder) if isinstance(node, MultiHeadAttention))
    return [attention for attention in modules if attention.role != "encoder"]
