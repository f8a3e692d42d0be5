"""The model from its equations, in the type of the weights it is given. It shares no code with the package."""

import math

import jax
import jax.numpy as jnp

ACTIVATIONS = {
    "relu": lambda x: jnp.maximum(0, x),
    "silu": lambda x: x / (1 + jnp.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu_exact": lambda x: x / 2 * (1 + jax.lax.erf(x / math.sqrt(2))),
}


def t5_bucket(offset, is_causal, buckets, reach):
    """Raffel et al. 2020, for a key that is `offset` places after its query."""
    if not is_causal:
        return t5_bucket(-abs(offset), True, buckets // 2, reach) + (buckets // 2 if offset > 0 else 0)
    distance, exact = max(-offset, 0), buckets // 2
    if distance < exact:
        return distance
    return min(exact + int(math.log(distance / exact) / math.log(reach / exact) * (buckets - exact)), buckets - 1)


def rms_norm(x, scale):
    return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * scale


def attention(q, k, v, allowed, bias=0):
    scores = jnp.where(allowed, q @ k.mT / q.shape[-1] ** 0.5 + bias, -1e9)
    return (jax.nn.softmax(scores) * allowed) @ v


def cross_entropy(logits, labels, weights, smoothing):
    log_p = jax.nn.log_softmax(logits)
    of_label = jnp.take_along_axis(log_p, labels[..., None], -1)[..., 0]
    return -(weights * ((1 - smoothing) * of_label + smoothing * log_p.mean(-1))).sum()


def r_drop(first, second, labels, weights, smoothing, alpha):
    log_p, log_q = jax.nn.log_softmax(first), jax.nn.log_softmax(second)
    divergences = (jnp.exp(log_p) * (log_p - log_q) + jnp.exp(log_q) * (log_q - log_p)).sum(-1)
    both = cross_entropy(first, labels, weights, smoothing) + cross_entropy(second, labels, weights, smoothing)
    return both / 2 + alpha / 4 * (weights * divergences).sum()


def allowed(queries, keys, causal=False):
    same = (queries.segments[:, :, None] == keys.segments[:, None]) & (keys.segments[:, None] > 0)
    is_past = keys.positions[:, None] <= queries.positions[:, :, None]
    return (same & (is_past | (not causal)))[:, None]


class Model:
    def __init__(self, config, weights):
        self.config, self.weights = config, weights

    def logits(self, batch):
        return self.hidden(batch) @ self.table("output").T

    def table(self, use):
        untied = {"source": ("target", "none"), "output": ("inputs", "none"), "target": ()}
        return self.weights[f"embedding.untied.{use}" if self.config.tie in untied[use] else "embedding.table"]

    def hidden(self, batch):
        memory = self.stack("encoder", self.config.num_encoder_layers, batch.source)
        return self.stack("decoder", self.config.num_decoder_layers, batch.target, batch.source, memory)

    def stack(self, name, layers, own, source=None, memory=None):
        x = self.embed(own, "source" if name == "encoder" else "target")
        for layer in (f"{name}.layers.{index}" for index in range(layers)):
            x = self.residual(self.multi_head, f"{layer}.self_attention", x, None, own, own)
            if memory is not None:
                x = self.residual(self.multi_head, f"{layer}.cross_attention", x, memory, own, source)
            x = self.residual(self.feed_forward, f"{layer}.feed_forward", x)
        return self.norm(name, x) if self.config.norm == "pre" else x

    def embed(self, sequences, side="target"):
        table = self.table(side)
        if self.config.positions == "relative":
            return table[sequences.tokens] * table.shape[1] ** 0.5
        dimensions = jnp.arange(table.shape[1])
        angles = sequences.positions[..., None] / 10000 ** (dimensions // 2 * 2 / table.shape[1])
        return table[sequences.tokens] * table.shape[1] ** 0.5 + jnp.where(
            dimensions % 2, jnp.cos(angles), jnp.sin(angles)
        )

    def residual(self, sublayer, name, x, *context):
        if self.config.norm == "pre":
            return x + sublayer(name, self.norm(f"{name}_residual", x), *context)
        return self.norm(f"{name}_residual", x + sublayer(name, x, *context))

    def multi_head(self, name, x, memory, queries, keys):
        q, k, v = self.heads(name, x, x if memory is None else memory)
        is_causal, bias = name.startswith("decoder") and memory is None, 0
        if self.config.qk_norm:
            q = rms_norm(q, self.weights[f"{name}.query_norm.scale"])
            k = rms_norm(k, self.weights[f"{name}.key_norm.scale"])
        if self.config.positions == "relative" and memory is None:
            settings, places = (
                (is_causal, self.config.relative_buckets, self.config.relative_distance),
                range(x.shape[1]),
            )
            buckets = jnp.array([[t5_bucket(key - query, *settings) for key in places] for query in places])
            bias = self.weights[f"{name.split('.')[0]}.relative_positions.table"][buckets].transpose(2, 0, 1)
        shared = jnp.arange(q.shape[1]) * k.shape[1] // q.shape[1]
        distances = abs(queries.positions[:, None, :, None] - keys.positions[:, None, None])
        is_near = distances + is_causal <= ((memory is None and self.config.window) or math.inf)
        heads = attention(q, k[:, shared], v[:, shared], allowed(queries, keys, is_causal) & is_near, bias)
        return self.linear(f"{name}.output", heads.swapaxes(1, 2).reshape(*x.shape[:2], -1))

    def heads(self, name, x, memory):
        inputs = {"query": x, "key": memory, "value": memory}
        projected = [self.linear(f"{name}.{part}", value) for part, value in inputs.items()]
        return [y.reshape(*y.shape[:2], -1, self.config.d_k).swapaxes(1, 2) for y in projected]

    def feed_forward(self, name, x):
        activation = ACTIVATIONS[self.config.activation]
        if self.config.experts:
            return self.experts(name, x, activation)
        if self.config.gated:
            hidden = activation(self.linear(f"{name}.inner.gate", x)) * self.linear(f"{name}.inner.value", x)
        else:
            hidden = activation(self.linear(f"{name}.inner", x))
        return self.linear(f"{name}.outer", hidden)

    def experts(self, name, x, activation):
        scores = x @ self.weights[f"{name}.router.kernel"]
        least = jnp.sort(scores)[..., -self.config.experts_per_token, None]
        gates = jax.nn.softmax(jnp.where(scores >= least, scores, -jnp.inf))
        kernels = (self.weights[f"{name}.experts.{part}.kernel"] for part in ("gate", "value", "outer"))
        outputs = [(activation(x @ gate) * (x @ value)) @ outer for gate, value, outer in zip(*kernels, strict=True)]
        return (jnp.stack(outputs, -1) * gates[..., None, :]).sum(-1)

    def norm(self, name, x):
        if self.config.norm_type == "rms":
            return rms_norm(x, self.weights[f"{name}.norm.scale"])
        standard = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return standard * self.weights[f"{name}.norm.scale"] + self.weights[f"{name}.norm.bias"]

    def linear(self, name, x):
        kernel = self.weights[f"{name}.kernel"]
        if self.config.lora_rank:
            kernel += self.weights[f"{name}.lora_a"] @ self.weights[f"{name}.lora_b"]
        return x @ kernel + self.weights.get(f"{name}.bias", 0)
