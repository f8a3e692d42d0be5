"""Linear maps, norms and dropout. Each block computes in its input's type."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from transformer.config.schema import ModelConfig
from transformer.kernels.dropout import dropout
from transformer.kernels.matmul import plain_linear
from transformer.sharding.rules import as_matrix

Activations = Float[Array, "batch length d_model"]
Sublayer = Callable[[Array], Array]

ACTIVATIONS: dict[str, Sublayer] = {
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
}


@functools.partial(jax.jit, static_argnums=(1, 2))  # Traced once for each shape.
def xavier(key: PRNGKeyArray, shape: tuple[int, int], gain: float) -> Float[Array, "inputs outputs"]:
    return nnx.initializers.variance_scaling(gain**2, "fan_avg", "uniform")(key, shape)


class Linear(nnx.Module):
    """xW, or xW + b. `axes` names the two axes of W for the sharding rules, and `gain` scales its initial values.

    With LoRA (Hu et al. 2021) it is x(W + sAB) + b, where s is α over the rank. B starts at zero.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        axes: tuple[str | None, str | None],
        *,
        bias: bool = False,
        gain: float = 1.0,
        lora_rank: int = 0,
        lora_scale: float = 1.0,
        rngs: nnx.Rngs,
    ) -> None:
        self.kernel = nnx.Param(xavier(rngs.params(), (inputs, outputs), gain), axes=axes)
        self.bias = nnx.Param(jnp.zeros(outputs), axes=axes[1:]) if bias else None
        self.lora_rank, self.lora_scale = lora_rank, lora_scale
        if lora_rank:
            self.lora_a = nnx.Param(rngs.params.normal((inputs, lora_rank)) * inputs**-0.5, axes=(axes[0], None))
            self.lora_b = nnx.Param(jnp.zeros((lora_rank, outputs)), axes=(None, axes[1]))
        self.multiply = plain_linear  # On a CPU, training and decoding put quicker forms in its place.

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        rows = as_matrix(x)  # With a plain matrix, XLA finds W's gradient without a transposed copy.
        y = self.multiply(rows, self.kernel[...])
        if self.bias is not None:
            y += self.bias[...].astype(x.dtype)
        if self.lora_rank:
            y += self.multiply(self.multiply(rows, self.lora_a[...]), self.lora_scale * self.lora_b[...])
        return y.reshape(*x.shape[:-1], y.shape[-1])


class LayerNorm(nnx.Module):
    def __init__(self, d_model: int, epsilon: float) -> None:
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.ones(d_model))
        self.bias = nnx.Param(jnp.zeros(d_model))

    @jax.named_scope("norm")
    def __call__(self, x: Float[Array, "*batch d_model"]) -> Float[Array, "*batch d_model"]:
        centred = x - x.mean(-1, keepdims=True, dtype=jnp.float32)
        normalised = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + self.epsilon)
        return (normalised * self.scale[...] + self.bias[...]).astype(x.dtype)


class RMSNorm(nnx.Module):
    """x / √mean(x²), with a scale and no bias (Zhang and Sennrich 2019)."""

    def __init__(self, depth: int, epsilon: float) -> None:
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.ones(depth))

    @jax.named_scope("norm")
    def __call__(self, x: Float[Array, "*batch depth"]) -> Float[Array, "*batch depth"]:
        exact = x.astype(jnp.float32)
        normalised = exact * jax.lax.rsqrt(jnp.square(exact).mean(-1, keepdims=True) + self.epsilon)
        return (normalised * self.scale[...]).astype(x.dtype)


def make_norm(config: ModelConfig) -> LayerNorm | RMSNorm:
    return (RMSNorm if config.norm_type == "rms" else LayerNorm)(config.d_model, config.norm_epsilon)


class Dropout(nnx.Module):
    """Like `nnx.Dropout`, on the cheaper kernel, whose mask depends on each row's place in the global batch."""

    def __init__(self, rate: float, *, rngs: nnx.Rngs) -> None:
        self.rate = rate
        self.deterministic = False
        self.rngs = rngs.dropout.fork() if rate else None
        self.first_row: ArrayLike = 0  # The training step sets it for each microbatch.

    def __call__(self, x: Float[Array, "batch *rest"]) -> Float[Array, "batch *rest"]:
        if self.deterministic or self.rngs is None:
            return x
        return dropout(x, self.rate, self.rngs(), self.first_row)
