"""Which keys each query may attend to."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from transformer.data.batch import Sequences
from transformer.model.kv_cache import KVCache


class Mask(struct.PyTreeNode):
    """Segments number the examples packed in a row from 1, and are 0 on padding. Positions restart in each one."""

    query_segments: Int[Array, "batch queries"]
    key_segments: Int[Array, "batch keys"]
    query_positions: Int[Array, "batch queries"]
    key_positions: Int[Array, "batch keys"]
    causal: bool = struct.field(pytree_node=False, default=False)
    # In beam search a row holds a tree of hypotheses, and each may see only its own branch.
    branches: Bool[Array, "batch #queries keys"] | None = None
    # Added to the scores, for relative positions.
    bias: Float[Array, "batch heads queries keys"] | None = None
    # With prefix attention, the keys that a causal mask shows to earlier queries too.
    prefix: Bool[Array, "batch keys"] | None = None
    # With a sliding window, a query sees only the keys that are fewer than so many positions away.
    window: int = struct.field(pytree_node=False, default=0)
    cache: KVCache | None = struct.field(pytree_node=False, default=None)

    def dense(self) -> Bool[Array, "batch 1 queries keys"]:
        """True where a query attends. The axis of size 1 broadcasts over heads."""
        keys = self.key_segments[:, None, :]
        allowed = (self.query_segments[:, :, None] == keys) & (keys > 0)
        if self.causal:
            is_past = self.key_positions[:, None, :] <= self.query_positions[:, :, None]
            allowed &= is_past if self.prefix is None else is_past | self.prefix[:, None, :]
        if self.window:
            allowed &= abs(self.query_positions[:, :, None] - self.key_positions[:, None, :]) < self.window
        if self.branches is not None:
            allowed &= self.branches
        return jnp.expand_dims(allowed, 1)


def mask_between(queries: Sequences, keys: Sequences) -> Mask:
    """A token sees all of its own example, and nothing of the others in its row."""
    return Mask(queries.segments, keys.segments, queries.positions, keys.positions)
