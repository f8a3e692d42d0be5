"""Attention kernels for training, which never hold all the weights. Each equals `attend`'s output.

They take a causal mask and a window to follow the order of the row, as it does in a packed batch.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from transformer.config.schema import ModelConfig
from transformer.kernels.attention import attend
from transformer.sharding.devices import cuda_generation
from transformer.sharding.rules import constrain, mesh_axes, partition, shards

Mask = Any  # The model's, whose package imports this one.
Heads = Float[Array, "batch heads length depth"]
Kernel = Callable[..., Heads]  # Of q, k, v and the mask, and any cap on the scores. q is already scaled.

_TPU_TILE = 128
BLOCK = 256  # Queries, in `blockwise`.
_LONG_ROW = 2048
# Before this JAX, cuDNN's backward pass also forms the mask's gradient, a [queries, keys] array that nothing uses.
_FIRST_JAX_FOR_CUDNN = (0, 11, 1)


def choose_kernel(config: ModelConfig, row_length: int, device: Any) -> Kernel | None:
    if not _is_fusable(config):
        return None
    if device.platform == "tpu" and device.device_kind not in ("TPU v2", "TPU v3") and row_length % _TPU_TILE == 0:
        return splash
    if cuda_generation(device) >= 8 and config.dtype == "bfloat16" and jax.__version_info__ >= _FIRST_JAX_FOR_CUDNN:
        deepest = 256 if cuda_generation(device) == 9 else 128  # Only Hopper has the backward pass for deeper heads.
        if (
            config.d_k == config.d_v <= deepest
            and config.d_k % 8 == 0
            and row_length % 2 == 0
            and not config.attention_cap
        ):
            return cudnn
    return blockwise if wants_blockwise(config, row_length) else None


def wants_blockwise(config: ModelConfig, row_length: int) -> bool:
    return _is_fusable(config) and row_length >= _LONG_ROW and row_length % BLOCK == 0


def _is_fusable(config: ModelConfig) -> bool:
    """No kernel has dropout or a bias, and a researcher's layer may make masks of its own."""
    is_built_in = config.attention in ("scaled_dot", "dot") and not config.plugins
    return is_built_in and not config.attention_dropout and config.positions != "relative"


def attend_fused(kernel: Kernel, q: Heads, k: Heads, v: Heads, mask: Mask, scale: float, cap: float = 0.0) -> Heads:
    """The compiler cannot split a kernel, so each device runs it on its own rows and heads.

    Devices that split the length trade it for heads here (Jacobs et al. 2023), if there are enough.
    """
    mesh = jax.sharding.get_abstract_mesh()
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    kernel = functools.partial(kernel, cap=cap) if cap else kernel
    if mesh.empty:
        return kernel(q * scale, k, v, mask) * (mask.query_segments[:, None, :, None] > 0)
    trades = q.shape[1] % (shards("heads", mesh) * shards("length", mesh)) == 0
    rows = partition(["batch"], mesh)
    heads = PartitionSpec(*rows, mesh_axes("heads", mesh) + mesh_axes("length" if trades else None, mesh))
    on_devices = jax.shard_map(kernel, in_specs=(heads, heads, heads, rows), out_specs=heads, check_vma=False)
    output = constrain(on_devices(q * scale, k, v, mask), "batch", "heads", "length", None)
    # The kernels give padding a mean of the values, where the plain function gives zeros.
    return jnp.where(mask.query_segments[:, None, :, None] > 0, output, 0)


def splash(q: Heads, k: Heads, v: Heads, mask: Mask, cap: float | None = None, interpret: bool = False) -> Heads:
    """Its mask is fixed when it compiles. So a prompt, whose length is not, attends to itself in a second pass."""
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    shape = (q.shape[2], k.shape[2])
    block = math.gcd(*shape, 4 * _TPU_TILE)
    blocks = library.BlockSizes(block, block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True)

    def within(query_segments: Array, key_segments: Array, is_causal: bool) -> Heads:
        of_a_head: Any = library.CausalMask(shape) if is_causal else library.FullMask(shape)
        if mask.window:
            of_a_head = library.LocalMask(shape, (mask.window - 1, 0 if is_causal else mask.window - 1), offset=0)
        of_heads = library.MultiHeadMask([of_a_head] * q.shape[1])
        kernel = library.make_splash_mha_single_device(
            of_heads, block_sizes=blocks, attn_logits_soft_cap=cap, interpret=interpret
        )
        return jax.vmap(kernel)(q, k, v, library.SegmentIds(query_segments, key_segments))

    output = within(mask.query_segments, mask.key_segments, mask.causal)
    if mask.prefix is None:
        return output
    prompts = mask.key_segments * mask.prefix
    return jnp.where(mask.prefix[:, None, :, None], within(prompts, prompts, is_causal=False), output)


def blockwise(q: Heads, k: Heads, v: Heads, mask: Mask, cap: float = 0.0) -> Heads:
    """For long rows on any device. It holds one block's weights at a time, and skips the keys beyond a window."""
    block, reach = math.gcd(q.shape[2], BLOCK), mask.window - 1 if mask.window else k.shape[2]
    keys = min(reach + block + (0 if mask.causal and mask.prefix is None else reach), k.shape[2])

    @jax.checkpoint
    def of_block(start: Array) -> Heads:
        of_queries = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=block)
        first = jnp.maximum(start - reach, 0)
        of_keys = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=first, slice_size=keys)
        own = mask.replace(
            query_segments=of_queries(mask.query_segments, axis=1),
            query_positions=of_queries(mask.query_positions, axis=1),
            key_segments=of_keys(mask.key_segments, axis=1),
            key_positions=of_keys(mask.key_positions, axis=1),
            prefix=None if mask.prefix is None else of_keys(mask.prefix, axis=1),
        )
        return attend(
            of_queries(q, axis=2), of_keys(k, axis=2), of_keys(v, axis=2), own.dense(), None, 1.0, lambda x: x, cap
        )[0]

    outputs = jax.lax.map(of_block, jnp.arange(0, q.shape[2], block))
    return jnp.moveaxis(outputs, 0, 2).reshape(*q.shape[:3], -1)


def cudnn(q: Heads, k: Heads, v: Heads, mask: Mask, implementation: Any = "cudnn") -> Heads:
    """cuDNN knows no segments, so it gets the whole mask. It wants the length before the heads."""
    swap = functools.partial(jnp.swapaxes, axis1=1, axis2=2)
    attention = functools.partial(jax.nn.dot_product_attention, scale=1.0, implementation=implementation)
    # cuDNN's softmax can give NaN when every score is masked, so padding sees all keys. Its output is discarded.
    is_padding = mask.query_segments[:, None, :, None] == 0
    return swap(attention(swap(q), swap(k), swap(v), mask=mask.dense() | is_padding))
