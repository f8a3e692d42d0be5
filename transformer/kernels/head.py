"""The linear map from the decoder's output to logits."""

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

    @property
    def vocab_size(self) -> int:
        return len(self.table)

    def __call__(self, x: Float[Array, "*batch d_model"]) -> Float[Array, "*batch vocab"]:
        return self._biased(product("...d,vd->...v", x * self.scale, self.table))

    def of_few(self, x: Float[Array, "*batch d_model"]) -> Float[Array, "*batch vocab"]:
        """The same, and on a CPU quicker for a few rows."""
        logits = thin_product(x.reshape(-1, x.shape[-1]) * self.scale, self.table)
        return self._biased(logits.reshape(*x.shape[:-1], -1))

    def _biased(self, logits: Array) -> Array:
        return capped(logits if self.bias is None else logits + self.bias, self.cap)
