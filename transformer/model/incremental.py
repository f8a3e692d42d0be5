"""Runs the decoder a token at a time, on the same layers as training.

The hypotheses of a sentence share one row, as a tree: step t of beam b is cached in slot t × beams + b, and the mask
lets each hypothesis see its own ancestors. So the source is projected once a sentence, and when beams change places
only the mask moves, never the cache.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from transformer.data.batch import Sequences
from transformer.kernels.mask import Mask
from transformer.model.attention import MultiHeadAttention
from transformer.model.transformer import Transformer


class DecoderState(NamedTuple):
    position: Int[Array, ""]
    branches: Bool[Array, "batch beams slots"]
    cache: Any


class IncrementalDecoder:
    def __init__(self, model: Transformer, source: Sequences | None, batch: int, beams: int, length: int) -> None:
        self.source = source
        self.memory = None if source is None else model.encode(source)
        no_tokens = jnp.zeros((batch, 0), int)
        memory = model.embedding(no_tokens, no_tokens) if self.memory is None else self.memory
        for module in [node for _, node in nnx.iter_graph(model.decoder) if isinstance(node, MultiHeadAttention)]:
            module.start_cache(memory, length * beams)
        self.graph, cache, *self.constants = nnx.split(model, nnx.Cache, ...)
        self.initial_state = DecoderState(jnp.int32(0), jnp.zeros((batch, beams, length * beams), bool), cache)

    def step(
        self, state: DecoderState, tokens: Int[Array, "batch beams"], parents: Int[Array, "batch beams"]
    ) -> tuple[Float[Array, "batch beams vocab"], DecoderState]:
        """Extends hypothesis `parents[i, j]` by `tokens[i, j]`, and gives the next token's log-probabilities."""
        batch, beams, slots = state.branches.shape
        own_slots = jnp.arange(slots) == state.position * beams + jnp.arange(beams)[:, None]
        branches = jnp.take_along_axis(state.branches, parents[..., None], axis=1) | own_slots
        target = Sequences(tokens, jnp.full_like(tokens, state.position), jnp.ones_like(tokens))
        key_positions = jnp.broadcast_to(jnp.arange(slots) // beams, (batch, slots))
        mask = Mask(target.segments, jnp.ones_like(key_positions), target.positions, key_positions, True, branches)

        model = nnx.merge(self.graph, state.cache, *self.constants, copy=True)
        logits = model.embedding.logits(model.decode(target, mask, self.source, self.memory))
        return jax.nn.log_softmax(logits), DecoderState(state.position + 1, branches, nnx.state(model, nnx.Cache))
