"""The one table that says how arrays are split over the mesh."""

import math
from collections.abc import Sequence

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

Axes = Sequence[str | None]
AnyMesh = Mesh | AbstractMesh

MESH_AXES = ("data", "fsdp", "expert", "sequence", "tensor")
USUAL_AXES = ("data", "fsdp", "tensor")  # A mesh has the others only if they split something.
# Logical axis -> mesh axes.
RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp", "expert"),  # Rows of the batch.
    "length": ("sequence",),  # Tokens of a row.
    "tokens": MESH_AXES,  # In a loss whose vocabulary is not split.
    "embed": ("fsdp", "expert", "sequence"),  # d_model in a weight matrix.
    "experts": ("expert",),
    "heads": ("tensor",),
    "mlp": ("tensor",),  # d_ff.
    "vocab": ("tensor",),
}


def mesh_axes(axis: str | None, mesh: AnyMesh) -> tuple[str, ...]:
    return tuple(name for name in RULES[axis] if name in mesh.shape) if axis else ()


def shards(axis: str, mesh: AnyMesh) -> int:
    """Among how many devices a logical axis is split."""
    return math.prod(mesh.shape[name] for name in mesh_axes(axis, mesh))


def partition(axes: Axes, mesh: AnyMesh) -> PartitionSpec:
    return PartitionSpec(*(mesh_axes(axis, mesh) or None for axis in axes))


def fitting_partition(axes: Axes, shape: Sequence[int], mesh: AnyMesh) -> PartitionSpec:
    """A mesh axis is left out where it cannot divide evenly, as for a single key head, or has split another axis."""
    used, spec = set[str](), []
    for axis, size in zip(axes, shape, strict=False):
        chosen = []
        for name in mesh_axes(axis, mesh):
            if name not in used and size % mesh.shape[name] == 0:
                chosen.append(name)
                size //= mesh.shape[name]
        used.update(chosen)
        spec.append(tuple(chosen) or None)
    return PartitionSpec(*spec)


def current_mesh() -> AbstractMesh | None:
    """None on one device, and on a researcher's mesh with other axes than ours."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if mesh.size > 1 and set(USUAL_AXES) <= set(mesh.auto_axes) <= set(MESH_AXES) else None


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Tells the compiler how an activation is split. Without a mesh, does nothing."""
    mesh = current_mesh()
    return jax.lax.with_sharding_constraint(x, fitting_partition(axes, x.shape, mesh)) if mesh else x


def as_matrix(x: jax.Array) -> jax.Array:
    """[tokens, width], unless devices split the length: they would have to exchange tokens to make that."""
    mesh = current_mesh()
    return x if mesh and shards("length", mesh) > 1 else x.reshape(-1, x.shape[-1])
