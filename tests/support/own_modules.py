"""A researcher's code, which uses only the public interface."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import transformer


class RelativeAttention(nnx.Module):
    """Shaw et al. 2018: a learned key for each clipped distance."""

    def __init__(self, config, role, *, rngs):
        self.reach = config.options.get("reach", 3)
        self.distance_keys = nnx.Param(rngs.params.normal((2 * self.reach + 1, config.d_k)) * 0.1)

    def __call__(self, q, k, v, mask, query_positions, key_positions):
        distances = key_positions[:, None, :] - query_positions[:, :, None]
        distance_keys = self.distance_keys[...][jnp.clip(distances, -self.reach, self.reach) + self.reach]
        scores = jnp.einsum("bhqd,bhkd->bhqk", q, k) + jnp.einsum("bhqd,bqkd->bhqk", q, distance_keys)
        weights = jax.nn.softmax(jnp.where(mask.dense(), scores / q.shape[-1] ** 0.5, -1e9))
        return weights @ v, weights


class GatedEncoderLayer(transformer.EncoderLayer):
    """Holds a parameter, a constant, a closure and Flax's own dropout."""

    def __init__(self, config, *, rngs):
        super().__init__(config, rngs=rngs)
        self.gate = nnx.Param(jnp.zeros(config.d_model))
        self.ramp = jnp.linspace(0.5, 1.5, config.d_model)
        self.opening = lambda: jax.nn.sigmoid(self.gate[...]) * self.ramp
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x, mask):
        return x + self.dropout(super().__call__(x, mask)) * self.opening()


class ParallelDecoderLayer(nnx.Module):
    def __init__(self, config, *, rngs):
        self.self_attention = transformer.MultiHeadAttention(config, "decoder", rngs=rngs)
        self.cross_attention = transformer.MultiHeadAttention(config, "cross", rngs=rngs)
        self.feed_forward = transformer.FeedForward(config, rngs=rngs)
        self.residual = transformer.Residual(config, rngs=rngs)

    def __call__(self, x, mask, memory, memory_mask):
        def together(h):
            return self.self_attention(h, h, mask) + self.cross_attention(h, memory, memory_mask) + self.feed_forward(h)

        return self.residual(x, together)


class NoisyLayer(transformer.EncoderLayer):
    """Tells `DRAWS` of a constant that it drew once, of a stream of its own, and of Flax's dropout."""

    def __init__(self, config, *, rngs):
        super().__init__(config, rngs=rngs)
        self.constant = jax.random.uniform(rngs.features())
        self.rngs = rngs
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, mask):
        noise, kept = jax.random.uniform(self.rngs.noise()), self.dropout(jnp.ones(x.shape))
        if self.self_attention.config.options.get("tell"):
            jax.debug.callback(lambda *draws: DRAWS.append([d.tobytes() for d in draws]), self.constant, noise, kept)
        return super().__call__(x * kept + noise + self.constant, mask)


DRAWS = []


class Mixing(transformer.DecoderLayer):
    """Adds what `others` takes from other positions, through a gate that starts shut."""

    def __init__(self, config, *, rngs):
        super().__init__(config, rngs=rngs)
        self.gate = nnx.Param(jnp.zeros(config.d_model))
        self.deterministic = False

    def __call__(self, x, mask, memory, memory_mask):
        return super().__call__(x + self.gate[...] * self.others(x, mask), mask, memory, memory_mask)


class TokenShift(Mixing):
    """Causal, and true to each example, but beyond the KV cache."""

    def others(self, x, mask):
        return jnp.roll(x, 1, axis=1) * (mask.query_positions > 0)[..., None]


class SeesTheFuture(Mixing):
    def others(self, x, mask):
        return jnp.roll(x, -1, axis=1)


class SeesTheFutureInTraining(Mixing):
    def others(self, x, mask):
        return 0 if self.deterministic else jnp.roll(x, -1, axis=1)


class SeesTheExampleBefore(Mixing):
    def others(self, x, mask):
        return jnp.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1]


class CountsAlongTheRow(Mixing):
    def others(self, x, mask):
        return jnp.sin(jnp.arange(x.shape[1])[:, None] * jnp.arange(x.shape[2]))


class Gated(transformer.DecoderLayer):
    def __init__(self, config, *, rngs):
        super().__init__(config, rngs=rngs)
        self.gates, self._scale = [1.0], 1.0

    def __call__(self, x, *others):
        return x + self.gates[0] * self._scale * (super().__call__(x, *others) - x)


class PoolsTheRow(transformer.EncoderLayer):
    def __call__(self, x, mask):
        return super().__call__(x * jax.nn.sigmoid(x.mean(axis=1, keepdims=True)), mask)


class AttendsTwice(transformer.DecoderLayer):
    """Shares its weights between two passes, and indexes with a NumPy mask."""

    def __init__(self, config, *, rngs):
        super().__init__(config, rngs=rngs)
        self.is_kept = np.ones(config.d_model, bool)

    def __call__(self, x, *context):
        return super().__call__(super().__call__(x, *context)[..., self.is_kept], *context)
