"""Matrix products in the form that reaches a CPU's bfloat16 instructions.

XLA uses those only if the result is float32 and the left factor is stored row by row. Otherwise it widens both factors,
which is slower than float32 throughout. The gradients that JAX derives meet neither condition, so they are written out.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, DTypeLike, Float


def product(
    a: Float[Array, "*batch rows inner"], b: Float[Array, "*batch inner columns"], dtype: DTypeLike | None = None
) -> Float[Array, "*batch rows columns"]:
    """Equals `a @ b`, in `dtype` or else in that of `a`."""
    plain = functools.partial(jnp.matmul, preferred_element_type=dtype or a.dtype)
    if not a.dtype == b.dtype == jnp.bfloat16:
        return plain(a, b)
    return jax.lax.platform_dependent(a, b, cpu=lambda x, y: _on_cpu(x, y).astype(dtype or a.dtype), default=plain)


def transposed(x: Float[Array, "*batch rows columns"]) -> Float[Array, "*batch columns rows"]:
    """Equals `x.mT`, as the left factor of a product."""
    if x.dtype != jnp.bfloat16:
        return x.mT
    return jax.lax.platform_dependent(x, cpu=_in_halves, default=jnp.matrix_transpose)


def _in_halves(x: Array) -> Array:
    """XLA would fold a single transposition into the product that follows."""
    return jnp.concatenate([half.mT for half in jnp.array_split(x, 2, axis=-1)], axis=-2)


@jax.custom_vjp
def _on_cpu(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


def _gradients(factors: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    (a, b), cotangent = factors, cotangent.astype(jnp.bfloat16)
    return _on_cpu(cotangent, b.mT).astype(a.dtype), _on_cpu(_in_halves(a), cotangent).astype(b.dtype)


_on_cpu.defvjp(lambda a, b: (_on_cpu(a, b), (a, b)), _gradients)
