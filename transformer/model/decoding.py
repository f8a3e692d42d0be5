"""Runs the decoder a token at a time, on the same layers as training: first `prefill`, then one `step` for each token.

The beams of a sentence share one row of the KV cache, as a tree, and the mask lets each see its own ancestors. So the
source is projected once a sentence, and when beams change places only the mask moves, never the cache. A slot that no
beam descends from any more is used again. Beams share most of their past, so a row needs few more slots than one
hypothesis has tokens.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer.data.batch import Sequences
from transformer.model.blocks import Activations
from transformer.model.kv_cache import KVCache, LayerCache
from transformer.model.masks import Mask, mask_between
from transformer.model.sown import ignoring_sown
from transformer.model.transformer import Transformer

Beams = Int[Array, "batch beams"]
Output = Float[Array, "batch beams d_model"]


class Cached(NamedTuple):
    """What the decoder has read so far, as keys and values. Every array has one row for each sentence."""

    source: Sequences | None
    memory: Float[Array, "batch source_length d_model"] | None
    of_source: list[LayerCache]
    of_target: list[LayerCache]
    branches: Bool[Array, "batch beams slots"]
    key_positions: Int[Array, "batch slots"]

    def step(
        self, model: Transformer, tokens: Beams, parents: Beams, positions: Int[Array, " batch"]
    ) -> tuple[Output, "Cached"]:
        """Extends beam `parents[i, j]` by `tokens[i, j]`, and gives the decoder's output for that token."""
        ancestors = jnp.take_along_axis(self.branches, parents[..., None], axis=1, mode="clip")
        return self._read(model, tokens, jnp.broadcast_to(positions[:, None], tokens.shape), ancestors, False)

    def extend(self, model: Transformer, tokens: Beams, positions: Int[Array, " batch"]) -> tuple[Output, "Cached"]:
        """Extends a row's one hypothesis by all its `tokens` in turn, and gives the output for each."""
        return self._read(model, tokens, positions[:, None] + jnp.arange(tokens.shape[1]), self.branches, True)

    def before(self, positions: Int[Array, " batch"]) -> "Cached":
        """Forgets the tokens at these positions and after them."""
        return self._replace(branches=self.branches & (self.key_positions < positions[:, None])[:, None])

    def _read(
        self, model: Transformer, tokens: Beams, positions: Beams, ancestors: Array, are_in_turn: bool
    ) -> tuple[Output, "Cached"]:
        is_free = ~ancestors.any(axis=1)
        _, slots = jax.lax.top_k(is_free.astype(jnp.float32), tokens.shape[1])  # The first that are free.
        own = jnp.arange(self.slots) == slots[..., None]
        branches = ancestors | (own.any(axis=1, keepdims=True) if are_in_turn else own)
        key_positions = jnp.where(own.any(axis=1), (own * positions[..., None]).max(axis=1), self.key_positions)

        target = Sequences(tokens, positions, jnp.ones_like(tokens))
        cache, key_segments = KVCache(self.of_target, slots), jnp.ones_like(key_positions)
        mask = Mask(target.segments, key_segments, positions, key_positions, True, branches, cache=cache)
        memory_mask = self.source and mask_between(target, self.source).replace(cache=KVCache(self.of_source))
        output = ignoring_sown(lambda model: model.decode(target, mask, self.memory, memory_mask), model)
        return output, self._replace(of_target=cache.layers, branches=branches, key_positions=key_positions)

    @property
    def slots(self) -> int:
        return self.branches.shape[-1]

    @property
    def slots_needed(self) -> Int[Array, " batch"]:
        """With so many, nothing is lost and the next step finds a slot for every beam."""
        _, beams, slots = self.branches.shape
        return (self.branches.any(axis=1) * jnp.arange(1, slots + 1)).max(axis=1, initial=0) + beams

    def with_source_length(self, length: int) -> "Cached":
        source, memory = _resized((self.source, self.memory), length, axis=1)
        return self._replace(source=source, memory=memory, of_source=_resized_layers(self.of_source, length))

    def with_slots(self, slots: int) -> "Cached":
        branches, key_positions = _resized((self.branches, self.key_positions), slots, axis=-1)
        of_target = _resized_layers(self.of_target, slots)
        return self._replace(of_target=of_target, branches=branches, key_positions=key_positions)


class Uncached(NamedTuple):
    """The same as tokens, for a researcher's layer that the KV cache cannot serve. Each step reads them all again."""

    source: Sequences | None
    memory: Float[Array, "batch source_length d_model"] | None
    tokens: Int[Array, "batch beams slots"]
    is_prompt: Bool[Array, "batch slots"]
    slots_needed: Int[Array, " batch"]

    def step(
        self, model: Transformer, tokens: Beams, parents: Beams, positions: Int[Array, " batch"]
    ) -> tuple[Output, "Uncached"]:
        (batch, beams), places = tokens.shape, jnp.arange(self.slots)
        ancestors = jnp.take_along_axis(self.tokens, parents[..., None], axis=1, mode="clip")
        tokens = jnp.where(places == positions[:, None, None], tokens[..., None], ancestors)
        segments = (places <= positions[:, None]).astype(int)
        source, memory, *of_target = jax.tree.map(
            lambda x: jnp.repeat(x, beams, axis=0),
            (self.source, self.memory, places * segments, segments, self.is_prompt),
        )
        target = Sequences(tokens.reshape(batch * beams, -1), *of_target)
        masks = model.causal_mask(target), source and mask_between(target, source)
        output = ignoring_sown(lambda model: model.decode(target, masks[0], memory, masks[1]), model)
        newest = output.reshape(batch, beams, self.slots, -1)[jnp.arange(batch), :, positions]
        return newest, self._replace(tokens=tokens, slots_needed=positions + 2)

    @property
    def slots(self) -> int:
        return self.tokens.shape[-1]

    def with_source_length(self, length: int) -> "Uncached":
        source, memory = _resized((self.source, self.memory), length, axis=1)
        return self._replace(source=source, memory=memory)

    def with_slots(self, slots: int) -> "Uncached":
        tokens, is_prompt = _resized((self.tokens, self.is_prompt), slots, axis=-1)
        return self._replace(tokens=tokens, is_prompt=is_prompt)


Context = Cached | Uncached


def prefill(
    model: Transformer,
    source: Sequences | None,
    prompt: Sequences,
    beams: int,
    use_cache: bool = True,
    shared: Sequence[LayerCache] = (),
) -> tuple[Activations, Context]:
    """Reads the source and the decoder's given inputs in one pass. Before a step, call `with_slots` to make room.

    `shared` is one row of the cache, for the tokens that come before every row's prompt.
    """
    (rows, length), before = prompt.tokens.shape, shared[0].values.shape[2] if shared else 0
    target = _resized(prompt, max(length, 1), axis=1)  # Cross-attention fills its cache even if there is no prompt.
    own, cross = (KVCache(shared=shared), KVCache()) if use_cache else (None, None)
    key_segments = jnp.pad(target.segments, ((0, 0), (before, 0)), constant_values=1)
    key_positions = jnp.concatenate([jnp.broadcast_to(jnp.arange(before), (rows, before)), target.positions], axis=1)

    def read(model: Transformer) -> tuple[Array | None, Array]:
        memory = source and model.encode(source)
        memory_mask = source and mask_between(target, source).replace(cache=cross)
        mask = model.causal_mask(target).replace(key_segments=key_segments, key_positions=key_positions, cache=own)
        return memory, model.decode(target, mask, memory, memory_mask)

    memory, output = ignoring_sown(read, model)
    is_real, key_positions = key_segments[:, : before + length] > 0, key_positions[:, : before + length]
    if own is None or cross is None:
        is_prompt = jnp.zeros_like(is_real) if prompt.is_prompt is None else prompt.is_prompt
        tokens = jnp.repeat(prompt.tokens[:, None], beams, axis=1)
        return output[:, :length], Uncached(source, memory, tokens, is_prompt, is_real.sum(axis=1) + 1)
    branches, of_target = jnp.repeat(is_real[:, None], beams, axis=1), _resized_layers(own.layers, before + length)
    return output[:, :length], Cached(source, memory, cross.layers, of_target, branches, key_positions)


def _resized_layers(layers: list[LayerCache], slots: int) -> list[LayerCache]:
    return [LayerCache(_resized(keys, slots, axis=3), _resized(values, slots, axis=2)) for keys, values in layers]


def _resized(arrays: Any, size: int, axis: int) -> Any:
    """Cuts off, or adds, padding. NumPy's arrays stay NumPy's."""

    def resized(x: Any) -> Any:
        x = x[(slice(None),) * (axis % x.ndim) + (slice(size),)]
        padding = [(0, (size - x.shape[axis]) * (index == axis % x.ndim)) for index in range(x.ndim)]
        return x if x.shape[axis] == size else x.__array_namespace__().pad(x, padding)

    return jax.tree.map(resized, arrays)
