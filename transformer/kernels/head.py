"""The linear map from the decoder's output to logits."""

from typing import Any

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from transformer.kernels.matmul import product, thin_product


def capped(x: Array, cap: float) -> Array:
    """Gemma 2's soft cap, which keeps x within ±cap. 0 is none."""
    return cap * jnp.tanh(x / cap) if cap else x


class Head(struct.PyTreeNode):
    """logits = (scale · x) tableᵀ + bias, in float32 and under any cap. The loss takes it apart, to hold few logits."""

    table: Float[Array, "vocab d_model"]
    bias: Float[Array, " vocab"] | None = None
    scale: float = struct.field(pytree_node=False, default=1.0)
    cap: float = struct.field(pytree_node=False, default=0.0)
    transform: Any = None  # A module that x goes through first.

    @property
    def vocab_size(self) -> int:
        return len(self.table)

    def __call__(self, x: Float[Array, "*batch d_model"]) -> Float[Array, "*batch vocab"]:
        return self._biased(product("...d,vd->...v", self.transformed(x)[0] * self.scale, self.table))

    def transformed(self, x: Float[Array, "*batch d_model"]) -> tuple[Float[Array, "*batch d_model"], "Head"]:
        """With the linear map that is left to apply."""
        return (x, self) if self.transform is None else (self.transform(x), self.replace(transform=None))

    def at_temperature(self, temperature: float) -> "Head":
        bias = None if self.bias is None else self.bias / temperature
        return self.replace(bias=bias, scale=self.scale / temperature, cap=self.cap / temperature)

    def of_few(self, x: Float[Array, "*batch d_model"]) -> Float[Array, "*batch vocab"]:
        """The same, and on a CPU quicker for a few rows."""
        logits = thin_product(self.transformed(x)[0].reshape(-1, x.shape[-1]) * self.scale, self.table)
        return self._biased(logits.reshape(*x.shape[:-1], -1))

    def _biased(self, logits: Array) -> Array:
        return capped(logits if self.bias is None else logits + self.bias, self.cap)
