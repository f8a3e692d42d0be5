"""Attention kernels for training on accelerators, which never hold the weights. Each equals `attend`'s output.

They take a causal mask to follow the order of the row, as it does in a packed batch.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer.config.schema import ModelConfig
from transformer.sharding.devices import cuda_generation
from transformer.sharding.rules import partition


class Mask(Protocol):
    """What these kernels read of the model's."""

    @property
    def query_segments(self) -> Int[Array, "batch queries"]: ...
    @property
    def key_segments(self) -> Int[Array, "batch keys"]: ...
    @property
    def causal(self) -> bool: ...
    def dense(self) -> Bool[Array, "batch 1 queries keys"]: ...


Heads = Float[Array, "batch heads length depth"]
Kernel = Callable[[Heads, Heads, Heads, Mask], Heads]  # Of q, k, v and the mask. q is already scaled.

_TPU_TILE = 128
# Before this JAX, cuDNN's backward pass also forms the mask's gradient, a [queries, keys] array that nothing uses.
_FIRST_JAX_FOR_CUDNN = (0, 11, 1)


def choose_kernel(config: ModelConfig, row_length: int, device: Any) -> Kernel | None:
    """None where neither applies. Neither has dropout or a bias, and a researcher's layer may make masks of its own."""
    if config.attention not in ("scaled_dot", "dot") or config.plugins:
        return None
    if config.attention_dropout or config.positions == "relative":
        return None
    if device.platform == "tpu":
        has_splash = device.device_kind not in ("TPU v2", "TPU v3")
        # Splash reads only the segments and `causal`, so it would ignore a prefix.
        return splash if has_splash and row_length % _TPU_TILE == 0 and not config.prefix_attention else None
    if cuda_generation(device) < 8 or config.dtype != "bfloat16" or jax.__version_info__ < _FIRST_JAX_FOR_CUDNN:
        return None
    deepest = 256 if cuda_generation(device) >= 9 else 128
    has_shape = config.d_k == config.d_v <= deepest and config.d_k % 8 == 0 and row_length % 2 == 0
    return cudnn if has_shape else None


def attend_fused(kernel: Kernel, q: Heads, k: Heads, v: Heads, mask: Mask, scale: float) -> Heads:
    """The compiler cannot split a kernel, so each device runs it on its own rows and heads."""
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    heads, rows = partition(["batch", "heads"]), partition(["batch"])
    on_devices = jax.shard_map(kernel, in_specs=(heads, heads, heads, rows), out_specs=heads, check_vma=False)
    # The kernels give padding a mean of the values, where the plain function gives zeros.
    return jnp.where(mask.query_segments[:, None, :, None] > 0, on_devices(q * scale, k, v, mask), 0)


def splash(q: Heads, k: Heads, v: Heads, mask: Mask, interpret: bool = False) -> Heads:
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    shape = (q.shape[2], k.shape[2])
    of_a_head = library.CausalMask(shape) if mask.causal else library.FullMask(shape)
    block = math.gcd(*shape, 4 * _TPU_TILE)
    kernel = library.make_splash_mha_single_device(
        library.MultiHeadMask([of_a_head] * q.shape[1]),
        block_sizes=library.BlockSizes(block, block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True),
        interpret=interpret,
    )
    return jax.vmap(kernel)(q, k, v, library.SegmentIds(mask.query_segments, mask.key_segments))


def cudnn(q: Heads, k: Heads, v: Heads, mask: Mask, implementation: Any = "cudnn") -> Heads:
    """cuDNN knows no segments, so it gets the whole mask. It wants the length before the heads."""
    swap = functools.partial(jnp.swapaxes, axis1=1, axis2=2)
    attention = functools.partial(jax.nn.dot_product_attention, scale=1.0, implementation=implementation)
    # cuDNN's softmax can give NaN when every score is masked, so padding sees all keys. Its output is discarded.
    is_padding = mask.query_segments[:, None, :, None] == 0
    return swap(attention(swap(q), swap(k), swap(v), mask=mask.dense() | is_padding))
