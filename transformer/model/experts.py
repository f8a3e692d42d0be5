"""A sparse mixture of experts (Shazeer et al. 2017), which may stand in for section 3.3's feed-forward network."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from transformer.config.schema import ModelConfig
from transformer.kernels.experts import mixture
from transformer.model.blocks import ACTIVATIONS, Activations, Linear, xavier
from transformer.model.masks import Mask
from transformer.model.sown import AuxiliaryLoss, Metric


class MixtureOfExperts(nnx.Module):
    """Σ gate_i(x) FFN_i(x), over the `experts_per_token` that the router finds likeliest. They have no biases."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        def matrices(shape: tuple[int, int], *axes: str) -> nnx.Dict:
            keys = jax.random.split(rngs.params(), config.experts)
            return nnx.Dict(
                kernel=nnx.Param(jax.vmap(lambda key: xavier(key, shape, 1.0))(keys), axes=("experts", *axes))
            )

        self.config = config
        self.router = Linear(config.d_model, config.experts, ("embed", None), rngs=rngs)
        self.inner_names = ("gate", "value") if config.gated else ("inner",)
        self.experts = nnx.Dict(
            {name: matrices((config.d_model, config.d_ff), "embed", "mlp") for name in self.inner_names}
        )
        self.experts["outer"] = matrices((config.d_ff, config.d_model), "mlp", "embed")

    @jax.named_scope("experts")
    def __call__(self, x: Activations, mask: Mask) -> Activations:
        probabilities = jax.nn.softmax(self.router(x.astype(jnp.float32)))
        gates, chosen = jax.lax.top_k(probabilities, self.config.experts_per_token)
        if self.config.experts_per_token > 1:  # A single gate would be 1, and teach the router nothing.
            gates /= gates.sum(-1, keepdims=True)
        is_real = mask.query_segments > 0
        chosen = jnp.where(is_real[..., None], chosen, -1)
        self._sow_balance(probabilities, chosen, is_real)
        kernels = [self.experts[name].kernel[...].astype(x.dtype) for name in (*self.inner_names, "outer")]
        return mixture(self._network, kernels, x, chosen, gates)

    def _network(self, times: Callable[[Array, Array], Array], x: Array, *kernels: Array) -> Array:
        hidden = ACTIVATIONS[self.config.activation](times(x, kernels[0]))
        return times(hidden * times(x, kernels[1]) if self.config.gated else hidden, kernels[-1])

    def _sow_balance(
        self,
        probabilities: Float[Array, "batch length experts"],
        chosen: Int[Array, "batch length k"],
        is_real: Bool[Array, "batch length"],
    ) -> None:
        """N Σ load_i · probability_i (Fedus et al. 2022), which is 1 when the experts are used alike.

        It is measured in each row, so that it does not depend on the mesh or on the microbatches.
        """
        count, tokens = self.config.experts, is_real.sum(axis=1, keepdims=True)
        load = jax.nn.one_hot(chosen, count).mean(axis=2).sum(axis=1) / jnp.maximum(tokens, 1)
        probability = (probabilities * is_real[..., None]).sum(axis=1) / jnp.maximum(tokens, 1)
        rows = jnp.maximum((tokens > 0).sum(), 1)
        self.sow(AuxiliaryLoss, "balance", self.config.balance_weight * count * (load * probability).sum() / rows)
        self.sow(Metric, "busiest_expert", load.sum(axis=0).max() / rows)
