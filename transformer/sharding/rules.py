"""The one table that says how arrays are split over the mesh."""

from collections.abc import Sequence

import jax
from jax.sharding import PartitionSpec

Axes = Sequence[str | None]

# Logical axis -> mesh axes.
RULES: dict[str, str | tuple[str, ...] | None] = {
    "batch": ("data", "fsdp"),  # Rows of the batch.
    "tokens": ("data", "fsdp", "tensor"),  # The loss has no heads to split, so every device takes its own tokens.
    "embed": "fsdp",  # d_model in a weight matrix.
    "heads": "tensor",
    "mlp": "tensor",  # d_ff.
    "vocab": None,
}


def partition(axes: Axes) -> PartitionSpec:
    return PartitionSpec(*(axis and RULES[axis] for axis in axes))


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Tells the compiler how an activation is split. Without a mesh, does nothing."""
    if jax.sharding.get_abstract_mesh().size <= 1:
        return x
    return jax.lax.with_sharding_constraint(x, partition(axes))
