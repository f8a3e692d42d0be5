"""Matrix products that are as precise as their type says, and their quicker forms for a CPU."""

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


def plain_linear(x: Float[Array, "rows inputs"], w: Float[Array, "inputs outputs"]) -> Float[Array, "rows outputs"]:
    return x @ w.astype(x.dtype)


def thin_linear(x: Float[Array, "rows inputs"], w: Float[Array, "inputs outputs"]) -> Float[Array, "rows outputs"]:
    """For decoding on a CPU, where w lies transposed in memory."""
    return thin_product(x, w.T).astype(x.dtype)


@jax.custom_vjp
def cpu_linear(x: Float[Array, "rows inputs"], w: Float[Array, "inputs outputs"]) -> Float[Array, "rows outputs"]:
    """On a CPU, XLA multiplies bfloat16 as such only into float32, and only if the left side is not transposed."""
    return product("ri,io->ro", x, w).astype(x.dtype)


def _backward(saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    x, w = saved
    return product("ro,io->ri", g, w).astype(x.dtype), summed_over_rows(x, g).astype(w.dtype)


cpu_linear.defvjp(lambda x, w: (cpu_linear(x, w), (x, w)), _backward)


def summed_over_rows(a: Float[Array, "rows left"], b: Float[Array, "rows right"]) -> Float[Array, "left right"]:
    """aᵀb. The narrower side is transposed in memory first. Unless it is flat in between, XLA undoes that."""
    if a.shape[1] > b.shape[1]:
        return jax.lax.optimization_barrier(summed_over_rows(b, a)).T
    return product("lr,rn->ln", jax.lax.optimization_barrier(a.T.ravel()).reshape(a.shape[::-1]), b)


def thin_product(x: Float[Array, "rows inputs"], w: Float[Array, "outputs inputs"]) -> Float[Array, "rows outputs"]:
    """x wᵀ, on a CPU. XLA repacks a product's right side at every call, so the weights go on the left."""
    if len(x) > _MOST_THIN_ROWS or x.dtype == jnp.bfloat16:  # Its kernel for bfloat16 is quicker the usual way round.
        return product("ri,oi->ro", x, w)
    # Without the barrier, XLA would swap the sides back.
    return jax.lax.optimization_barrier(product("oi,ri->or", w.astype(x.dtype), x)).T
