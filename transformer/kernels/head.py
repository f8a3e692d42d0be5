"""The linear map from the decoder's output to logits."""

from flax import struct
from jaxtyping import Array, Float

from transformer.kernels.matmul import product, thin_product


class Head(struct.PyTreeNode):
    """logits = (scale · x) tableᵀ + bias, in float32. The loss takes it apart, so as never to hold all the logits."""

    table: Float[Array, "vocab d_model"]
    bias: Float[Array, " vocab"] | None = None
    scale: float = struct.field(pytree_node=False, default=1.0)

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
        return logits if self.bias is None else logits + self.bias
