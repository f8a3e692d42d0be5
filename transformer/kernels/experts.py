"""Sends each token to its chosen experts, and computes only those. No expert has a capacity, so none drops a token."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from transformer.kernels.matmul import product
from transformer.sharding.rules import current_mesh, fitting_partition, mesh_axes

Rows = Float[Array, "rows _"]
Kernels = Float[Array, "experts _ _"]
Sizes = Int[Array, " experts"]
# The experts' function, of a product that gives each row its own expert's matrix, the rows, and the matrices.
Network = Callable[..., Rows]

_LARGEST_TILE = 512


def plain_mixture(
    network: Network,
    kernels: list[Kernels],
    x: Float[Array, "batch length d_model"],
    chosen: Int[Array, "batch length k"],
    gates: Float[Array, "batch length k"],
) -> Float[Array, "batch length d_model"]:
    """The sum of the chosen experts' outputs, each times its gate. It runs every expert on every token."""
    outputs = jax.vmap(functools.partial(network, jnp.matmul, x))(*kernels)
    return jnp.einsum("ebld,blke,blk->bld", outputs, jax.nn.one_hot(chosen, len(outputs)), gates)


def mixture(
    network: Network,
    kernels: list[Kernels],
    x: Float[Array, "batch length d_model"],
    chosen: Int[Array, "batch length k"],
    gates: Float[Array, "batch length k"],
) -> Float[Array, "batch length d_model"]:
    """Equals `plain_mixture`. The last of `kernels` maps back to d_model.

    The devices along mesh.expert share their tokens, and each gives its own experts' part of the sum.
    """
    if (mesh := current_mesh()) is None:
        return _of_own_experts(network, kernels, x, chosen, gates)
    experts = mesh_axes("experts", mesh)

    def on_a_device(kernels: list[Array], x: Array, chosen: Array, gates: Array) -> Array:
        first = len(kernels[0]) * jax.lax.axis_index(experts) if experts else 0
        return _of_own_experts(network, kernels, x, chosen - first, gates)[None]

    rows, length = fitting_partition(("batch", "length"), x.shape, mesh)
    tokens = PartitionSpec(tuple(axis for axis in jax.tree.leaves(rows) if axis not in experts) or None, length)
    specs = [PartitionSpec(experts or None, None, "tensor")] * (len(kernels) - 1)
    specs.append(PartitionSpec(experts or None, "tensor", None))
    parts = PartitionSpec((*experts, "tensor"), *tokens)
    on_devices = jax.shard_map(on_a_device, in_specs=(specs, *[tokens] * 3), out_specs=parts, check_vma=False)
    return on_devices(kernels, x, chosen, gates).sum(axis=0)


def _of_own_experts(network: Network, kernels: list[Array], x: Array, chosen: Array, gates: Array) -> Array:
    """A choice outside these kernels gives zeros, and costs nothing."""
    count, k = len(kernels[0]), chosen.shape[-1]
    experts = jnp.where((chosen >= 0) & (chosen < count), chosen, count).ravel()
    order, sizes = jnp.argsort(experts), jnp.bincount(experts, length=count)
    is_ours = (experts[order] < count)[:, None]
    rows = jnp.where(is_ours, x.reshape(-1, x.shape[-1])[order // k], 0)
    outputs = jnp.where(is_ours, network(functools.partial(grouped_product, sizes), rows, *kernels), 0)
    by_token = outputs.at[jnp.argsort(order)].get(unique_indices=True).reshape(*chosen.shape, -1)
    return (by_token * gates[..., None]).sum(axis=-2).astype(x.dtype)


def grouped_product(sizes: Sizes, rows: Rows, kernels: Kernels) -> Rows:
    """The first `sizes[0]` rows times the first matrix, and so on. Off a TPU, XLA would do all the products."""
    return jax.lax.platform_dependent(rows, kernels, sizes, tpu=jax.lax.ragged_dot, default=_in_tiles)


@jax.custom_vjp
def _in_tiles(rows: Rows, kernels: Kernels, sizes: Sizes) -> Rows:
    def write(outputs: Array, expert: Array, start: Array, is_own: Array) -> Array:
        tile, before = (jax.lax.dynamic_slice_in_dim(x, start, len(is_own)) for x in (rows, outputs))
        made = product("ri,io->ro", tile, kernels[expert]).astype(rows.dtype)
        return jax.lax.dynamic_update_slice_in_dim(outputs, jnp.where(is_own, made, before), start, 0)

    return _over_tiles(write, jnp.zeros((len(rows), kernels.shape[-1]), rows.dtype), sizes, len(rows))


def _backward(inputs: tuple[Rows, Kernels, Sizes], cotangent: Rows) -> tuple[Rows, Kernels, None]:
    rows, kernels, sizes = inputs

    def add(sums: Array, expert: Array, start: Array, is_own: Array) -> Array:
        tile, of_tile = (jax.lax.dynamic_slice_in_dim(x, start, len(is_own)) for x in (rows, cotangent))
        summed = sums[expert] + product("ri,ro->io", jnp.where(is_own, tile, 0), of_tile)
        return jax.lax.dynamic_update_index_in_dim(sums, summed, expert, 0)

    for_kernels = _over_tiles(add, jnp.zeros(kernels.shape), sizes, len(rows))
    return _in_tiles(cotangent, kernels.mT, sizes), for_kernels.astype(kernels.dtype), None


_in_tiles.defvjp(lambda *inputs: (_in_tiles(*inputs), inputs), _backward)


def _over_tiles(
    update: Callable[[Any, Array, Array, Bool[Array, "tile 1"]], Any], first: Any, sizes: Sizes, rows: int
) -> Any:
    """A tile has one expert. It is a quarter of the mean group, so the last tiles waste about an eighth."""
    tile = min(max(rows // (4 * len(sizes)), 8), _LARGEST_TILE, rows)
    ends, tiles = jnp.cumsum(sizes), jnp.cumsum(-(-sizes // tile))

    def of_tile(index: Array, carried: Any) -> Any:
        expert = (tiles <= index).sum()
        end = ends[expert] - (tiles[expert] - 1 - index) * tile
        start = jnp.maximum(end - tile, 0)
        places = start + jnp.arange(tile)[:, None]
        return update(carried, expert, start, (places >= ends[expert] - sizes[expert]) & (places < end))

    return jax.lax.fori_loop(0, tiles[-1], of_tile, first)
