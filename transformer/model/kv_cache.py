"""The KV cache, as attention sees it. It arrives in the mask, which every layer already hands on."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Keys = Float[Array, "batch kv_heads _ d_k"]
Values = Float[Array, "batch kv_heads _ d_v"]


class LayerCache(NamedTuple):
    """One attention's keys and values. The keys are transposed, which makes their product far quicker on a CPU."""

    keys: Float[Array, "batch kv_heads d_k slots"]
    values: Float[Array, "batch kv_heads slots d_v"]


class KVCache:
    """Serves one pass through the decoder. Each call of an attention takes the next layer cache, in order."""

    def __init__(
        self,
        layers: Sequence[LayerCache] | None = None,
        slots: Int[Array, "batch beams"] | None = None,
        shared: Sequence[LayerCache] = (),
    ) -> None:
        self._before, self._slots, self._shared = layers, slots, shared
        self.layers: list[LayerCache] = []  # As this pass leaves them.

    def update(self, k: Keys, v: Values) -> tuple[Keys, Values]:
        """Takes the new tokens' keys and values, and gives all those to attend to."""
        if self._before is None:  # The prefill starts the cache, after any tokens that all rows begin with.
            if self._shared:
                keys, values = (jnp.repeat(x, len(k), axis=0) for x in self._shared[len(self.layers)])
                k, v = jnp.concatenate([keys.mT, k], axis=2), jnp.concatenate([values, v], axis=2)
            self.layers.append(LayerCache(k.mT, v))
            return k, v
        layer = self._before[len(self.layers)]
        # Self-attention writes to each beam's slot. Cross-attention only reads, so the compiler drops its k and v.
        if self._slots is not None:
            layer = LayerCache(*_write_row(*layer, self._slots, k, v))
        self.layers.append(layer)
        return layer.keys.mT, layer.values


@jax.vmap
def _write_row(keys: Array, values: Array, slots: Array, k: Array, v: Array) -> tuple[Array, Array]:
    return keys.at[..., slots].set(k.mT, unique_indices=True), values.at[:, slots].set(v, unique_indices=True)
