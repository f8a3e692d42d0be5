"""Matrix products that are as precise as their type says, and quick for a few rows."""

import contextlib

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

_MOST_THIN_ROWS = 64  # With more, transposing the result costs what is saved.


def products_in(dtype: DTypeLike) -> contextlib.AbstractContextManager[None]:
    """Left to itself, a TPU multiplies float32 matrices in bfloat16, and a recent GPU in TF32.

    A user who has set JAX's own `jax_default_matmul_precision` keeps that.
    """
    if jnp.dtype(dtype) == jnp.bfloat16 or jax.config.values["jax_default_matmul_precision"]:
        return contextlib.nullcontext()
    return jax.default_matmul_precision("highest")


def product(subscripts: str, a: Array, b: Array) -> Array:
    """Multiplies in a's type, and accumulates in float32."""
    with products_in(a.dtype):
        return jnp.einsum(subscripts, a, b.astype(a.dtype), preferred_element_type=jnp.float32)


def thin_product(x: Float[Array, "rows inputs"], w: Float[Array, "outputs inputs"]) -> Float[Array, "rows outputs"]:
    """x wᵀ, on a CPU. XLA repacks a product's right side at every call, so the weights go on the left."""
    if len(x) > _MOST_THIN_ROWS:
        return product("ri,oi->ro", x, w)
    # Without the barrier, XLA would swap the sides back.
    return jax.lax.optimization_barrier(product("oi,ri->or", w.astype(x.dtype), x)).T
