"""LoRA's parameters, which `Linear` adds to its kernel, and how they are merged into it."""

import jax

from transformer.kernels.matmul import product
from transformer.model.state import Arrays


def is_lora(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))


def without_lora(parameters: Arrays, scale: float = 1.0) -> Arrays:
    """The parameters of the same function with no LoRA: each scaled AB is added to its W, in float32."""
    plain = {name: array for name, array in parameters.items() if not is_lora(name)}
    for linear in (name.removesuffix(".lora_a") for name in parameters if name.endswith(".lora_a")):
        w, a, b = (parameters[f"{linear}.{name}"] for name in ("kernel", "lora_a", "lora_b"))
        plain[f"{linear}.kernel"] = jax.jit(_merged, out_shardings=w.sharding)(w, a, scale * b)
    return plain


def _merged(w: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return w + product("ir,ro->io", a, b)
