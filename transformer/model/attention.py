"""Section 3.2: attention."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from transformer import plugins
from transformer.config.schema import ModelConfig
from transformer.kernels.attention import attend, masked_softmax
from transformer.kernels.fused_attention import Kernel, attend_fused
from transformer.kernels.matmul import products_in
from transformer.model.blocks import Dropout, Linear, RMSNorm
from transformer.model.masks import Mask
from transformer.model.positions import rotate
from transformer.sharding.rules import constrain

Role = Literal["encoder", "decoder", "cross"]  # Section 3.2.3: the three places where the model attends.
Queries = Float[Array, "batch heads queries d_k"]
Keys = Float[Array, "batch kv_heads keys d_k"]
Values = Float[Array, "batch kv_heads keys d_v"]
OutputAndWeights = tuple[Float[Array, "batch heads queries d_v"], Float[Array, "batch heads queries keys"]]


def scaled_dot_product_attention(
    q: Any, k: Any, v: Any, mask: Any = None, bias: Any = None
) -> tuple[Float[Array, "*batch queries d_v"], Float[Array, "*weights_batch queries keys"]]:
    """Equation 1: Attention(Q, K, V) = softmax(QKᵀ / √d_k) V. It gives the softmax's weights too.

    Takes arrays or nested lists: q [..., queries, d_k], k [..., keys, d_k], v [..., keys, d_v], and a mask that
    broadcasts to [..., queries, keys] and is True where a query attends. A query with no key gets zeros.
    """
    q, k, v = jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)
    attends = jnp.asarray(True if mask is None else mask, bool)
    with products_in(q.dtype):
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        if bias is not None:
            scores += jnp.asarray(bias, scores.dtype)
        weights = jax.nn.softmax(jnp.where(attends, scores, jnp.finfo(scores.dtype).min)) * attends
        return weights @ v, weights


class MultiHeadAttention(nnx.Module):
    """Section 3.2.2: Concat(head_1, ..., head_h) W^O, where head_i = Attention(x W_i^Q, memory W_i^K, memory W_i^V).

    In self-attention, `memory` is x. One matrix holds the W_i of all heads, side by side.
    """

    def __init__(self, config: ModelConfig, role: Role, *, rngs: nnx.Rngs) -> None:
        self.config, self.role = config, role

        def projection(name: str, width: int) -> Linear:
            options = {"bias": bool(config.attention_bias), "gain": config.qkv_gain, **config.lora(name)}
            return Linear(config.d_model, width, ("embed", "heads"), **options, rngs=rngs)

        self.query = projection("query", config.num_heads * config.d_k)
        self.key = projection("key", config.kv_heads * config.d_k)
        self.value = projection("value", config.kv_heads * config.d_v)
        options = {"bias": config.attention_bias is True, **config.lora("output")}
        self.output = Linear(config.num_heads * config.d_v, config.d_model, ("heads", "embed"), **options, rngs=rngs)
        if config.qk_norm:
            self.query_norm, self.key_norm = (RMSNorm(config.d_k, config.norm_epsilon) for _ in range(2))
        if plugins.is_plugin(config.attention):
            self.attention = plugins.load("model.attention", config.attention)(config, role, rngs=rngs)
        elif config.attention == "additive":
            self.attention = AdditiveAttention(config, rngs=rngs)
        else:
            self.attention = DotProductAttention(config, rngs=rngs)
        self.sow_weights = False

    @jax.named_scope("attention")
    def __call__(
        self, x: Float[Array, "batch queries d_model"], memory: Float[Array, "batch length d_model"], mask: Mask
    ) -> Float[Array, "batch queries d_model"]:
        config = self.config
        q = _split_heads(self.query(x), config.d_k)
        k = _split_heads(self.key(memory), config.d_k)
        v = _split_heads(self.value(memory), config.d_v)
        if config.qk_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        if config.has_rotary and self.role != "cross":
            # These keys are of the queries' own tokens. Those in the cache were turned when they were written.
            q, k = (rotate(one, mask.query_positions, config) for one in (q, k))
        if config.own_window and self.role != "cross":  # A decoder's window counts the token itself.
            mask = mask.replace(window=config.own_window + (self.role == "encoder"))
        if mask.cache is not None:  # In decoding, k and v are of the new tokens, and the KV cache has the earlier ones.
            k, v = mask.cache.update(k, v)
        if config.kv_heads < config.num_heads and config.attention not in ("scaled_dot", "dot"):
            k, v = (jnp.repeat(one, config.num_heads // config.kv_heads, axis=1) for one in (k, v))
        heads, weights = self.attention(q, k, v, mask, mask.query_positions, mask.key_positions)
        if self.sow_weights:
            self.sow(nnx.Intermediate, "attention_weights", weights)
        return self.output(_concatenate(heads).astype(x.dtype))


class DotProductAttention(nnx.Module):
    """Equation 1, on a kernel that is tested to give the same. `dot` leaves out the division by √d_k."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.scale = config.score_scale
        self.cap = config.attention_cap
        self.is_plain = config.attention == "plain"
        self.dropout = Dropout(config.attention_dropout, rngs=rngs)
        self.fused_kernel: Kernel | None = None  # The training step sets it on an accelerator.

    def __call__(self, q: Queries, k: Keys, v: Values, mask: Mask, *positions: Any) -> OutputAndWeights:
        if self.is_plain:
            _, weights = scaled_dot_product_attention(q, k, v, mask.dense(), mask.bias)
            return self.dropout(weights) @ v, weights
        output, weights = attend(q, k, v, mask.dense(), mask.bias, self.scale, self.dropout, self.cap)
        if self.fused_kernel:  # The compiler then drops the line above, unless the weights are used.
            output = attend_fused(self.fused_kernel, q, k, v, mask, self.scale, self.cap)
        return output, weights


class AdditiveAttention(nnx.Module):
    """Scores of w · tanh(q + k) (Bahdanau et al. 2015), which section 3.2.1 sets against the dot product."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.w = nnx.Param(rngs.params.normal((config.num_heads, config.d_k)) * config.d_k**-0.5, axes=("heads", None))
        self.dropout = Dropout(config.attention_dropout, rngs=rngs)

    def __call__(self, q: Queries, k: Keys, v: Values, mask: Mask, *positions: Any) -> OutputAndWeights:
        hidden = jnp.tanh(q[:, :, :, None] + k[:, :, None, :])
        scores = jnp.einsum("bhqkd,hd->bhqk", hidden, self.w[...].astype(q.dtype))
        weights = masked_softmax(scores, mask.dense(), mask.bias)
        return self.dropout(weights.astype(v.dtype)) @ v, weights


def _split_heads(x: Float[Array, "batch length width"], depth: int) -> Float[Array, "batch heads length depth"]:
    heads = x.reshape(*x.shape[:2], -1, depth).swapaxes(1, 2)
    return constrain(heads, "batch", "heads", "length", None)


def _concatenate(heads: Float[Array, "batch heads length depth"]) -> Float[Array, "batch length width"]:
    batch, _, length, _ = heads.shape
    return heads.swapaxes(1, 2).reshape(batch, length, -1)
