"""Section 3.2: attention."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from transformer.config.schema import ModelConfig
from transformer.kernels.attention import attend, masked_softmax
from transformer.kernels.fused_attention import Kernel, attend_fused
from transformer.kernels.mask import Mask
from transformer.model.blocks import Dropout, Linear
from transformer.model.own_code import import_module_class
from transformer.model.positions import rotate
from transformer.sharding.rules import constrain

# Section 3.2.3: the three places where the model attends.
Role = Literal["encoder", "decoder", "cross"]
Queries = Float[Array, "batch heads queries d_k"]
Keys = Float[Array, "batch heads keys d_k"]
Values = Float[Array, "batch heads keys d_v"]
OutputAndWeights = tuple[Float[Array, "batch heads queries d_v"], Float[Array, "batch heads queries keys"]]


class DotProductAttention(nnx.Module):
    """Section 3.2.1: softmax(QKᵀ / √d_k) V, or the same without the scale."""

    def __init__(self, config: ModelConfig, role: Role, *, rngs: nnx.Rngs) -> None:
        self.scale = config.d_k**-0.5 if config.attention == "scaled_dot" else 1.0
        self.fused_kernel: Kernel | None = None
        self.dropout = Dropout(config.attention_dropout, rngs=rngs)

    def __call__(
        self, q: Queries, k: Keys, v: Values, mask: Mask, query_positions: Array, key_positions: Array
    ) -> OutputAndWeights:
        output, weights = attend(q, k, v, mask, self.scale, self.dropout)
        # The compiler drops whichever results go unused.
        return attend_fused(self.fused_kernel, q, k, v, mask, self.scale) if self.fused_kernel else output, weights


class AdditiveAttention(nnx.Module):
    """Scores of w · tanh(q + k) (Bahdanau et al. 2015), which section 3.2.1 sets against the dot product."""

    def __init__(self, config: ModelConfig, role: Role, *, rngs: nnx.Rngs) -> None:
        self.w = nnx.Param(rngs.params.normal((config.num_heads, config.d_k)) * config.d_k**-0.5, axes=("heads", None))
        self.dropout = Dropout(config.attention_dropout, rngs=rngs)

    def __call__(
        self, q: Queries, k: Keys, v: Values, mask: Mask, query_positions: Array, key_positions: Array
    ) -> OutputAndWeights:
        hidden = jnp.tanh(q[:, :, :, None] + k[:, :, None, :])
        weights = masked_softmax(jnp.einsum("bhqkd,hd->bhqk", hidden, self.w[...].astype(q.dtype)), mask)
        return self.dropout(weights.astype(v.dtype)) @ v, weights


_SCORES = {"scaled_dot": DotProductAttention, "dot": DotProductAttention, "additive": AdditiveAttention}


class KeyValueCache(NamedTuple):
    """What attention remembers between the steps of decoding, and the slots that this step's tokens take."""

    keys: Keys
    values: Values
    slots: Int[Array, "batch beams"]

    def written(self, keys: Array, values: Array) -> "KeyValueCache":
        write = jax.vmap(lambda stored, slots, new: stored.at[:, slots].set(new, unique_indices=True))
        return self._replace(keys=write(self.keys, self.slots, keys), values=write(self.values, self.slots, values))


class MultiHeadAttention(nnx.Module):
    """Section 3.2.2: Concat(head_1, ..., head_h) W^O, where head_i = Attention(x W_i^Q, memory W_i^K, memory W_i^V)."""

    def __init__(self, config: ModelConfig, role: Role, *, rngs: nnx.Rngs) -> None:
        self.config, self.role = config, role
        d_model, heads, bias, gain = config.d_model, config.num_heads, config.attention_bias, config.qkv_gain
        self.query = Linear(d_model, heads * config.d_k, ("embed", "heads"), bias=bias, gain=gain, rngs=rngs)
        self.key = Linear(d_model, heads * config.d_k, ("embed", "heads"), bias=bias, gain=gain, rngs=rngs)
        self.value = Linear(d_model, heads * config.d_v, ("embed", "heads"), bias=bias, gain=gain, rngs=rngs)
        self.output = Linear(heads * config.d_v, d_model, ("heads", "embed"), bias=bias, rngs=rngs)
        attention = _SCORES.get(config.attention) or import_module_class(config.attention)
        self.attention = attention(config, role, rngs=rngs)
        self.cache: KeyValueCache | None = nnx.data(None)
        self.keeps_weights = False  # For pictures.
        self.weights: Array | None = nnx.data(None)

    def __call__(
        self, x: Float[Array, "batch queries d_model"], memory: Float[Array, "batch length d_model"], mask: Mask
    ) -> Float[Array, "batch queries d_model"]:
        q = self._split_heads(self.query(x))
        if self.cache is not None and self.role == "cross":
            k, v, _ = self.cache
        else:
            k, v = self.keys_and_values(memory)
        if self.config.positions == "rotary" and self.role != "cross":
            q, k = rotate(q, mask.query_positions), rotate(k, mask.query_positions)
        if self.cache is not None and self.role == "decoder":
            k, v, _ = self.cache = self.cache.written(k, v)
        heads, weights = self.attention(q, k, v, mask, mask.query_positions, mask.key_positions)
        if self.keeps_weights:
            self.weights = weights
        return self.output(heads.astype(x.dtype).swapaxes(1, 2).reshape(*x.shape[:2], -1))

    def keys_and_values(self, memory: Float[Array, "batch length d_model"]) -> tuple[Keys, Values]:
        return self._split_heads(self.key(memory)), self._split_heads(self.value(memory))

    def _split_heads(self, x: Float[Array, "batch length width"]) -> Float[Array, "batch heads length depth"]:
        heads = x.reshape(*x.shape[:2], self.config.num_heads, -1).swapaxes(1, 2)
        return constrain(heads, "batch", "heads", None, None)
