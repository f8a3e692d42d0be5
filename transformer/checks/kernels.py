"""Each tuned kernel against its plain function, with gradients, on one device."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from transformer.kernels import attention, dropout, loss, r_drop
from transformer.kernels.fused_attention import Kernel, attend_fused
from transformer.kernels.head import Head
from transformer.kernels.matmul import product, products_in
from transformer.kernels.targets import Targets
from transformer.model.attention import scaled_dot_product_attention
from transformer.model.masks import Mask
from transformer.sharding.mesh import data_parallel_mesh

_TOKENS, _DEPTH, _VOCABULARY, _LENGTH = 384, 64, 1000, 128
# Below these, two orders of summation differ by as much as any fault.
_ROUNDING = {"float32": 1e-3, "bfloat16": 2e-2}
_TIMES_THE_PLAIN_ERROR = 1.5


class Verdict(NamedTuple):
    error: float
    tolerance: float

    @property
    def is_ok(self) -> bool:
        return self.error <= self.tolerance


def relative_error(ours: Any, truth: Any) -> float:
    """‖ours - truth‖ / ‖truth‖, with all the arrays of a tree as one vector. Infinite if `ours` is not finite."""
    a, b = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)], dtype=np.float64) for tree in (ours, truth))
    return float(np.linalg.norm(a - b) / np.linalg.norm(b)) if np.isfinite(a).all() else math.inf


def worst_error(ours: Any, truth: Any) -> float:
    """Of several results, such as a value and its gradients, whose sizes do not compare."""
    return max(relative_error(one, other) for one, other in zip(ours, truth, strict=True))


def float32_products() -> Verdict:
    """TF32 would be off by 3e-4, and bfloat16 by 2e-3."""
    a, b = np.random.default_rng(0).normal(size=(2, 256, 256)).astype(np.float32)
    ours = jax.jit(functools.partial(product, "ij,jk->ik"))(a, b)
    return Verdict(relative_error(ours, a.astype(np.float64) @ b), 1e-5)


def cross_entropy(dtype: str) -> Verdict:
    hidden, table, labels = _confident_model(dtype)
    targets, weights = Targets(labels), jnp.ones(_TOKENS)
    return _against_plain(
        lambda hidden, table: loss.cross_entropy(hidden, Head(table), targets, weights, _TOKENS // 3),
        lambda hidden, table: loss.plain_cross_entropy(hidden, Head(table), targets, weights),
        (hidden[:, 0], table),
    )


def r_drop_loss(dtype: str) -> Verdict:
    hidden, table, labels = _confident_model(dtype)
    targets, weights = Targets(labels), jnp.ones(_TOKENS)
    return _against_plain(
        lambda hidden, table: r_drop.r_drop_loss(hidden, Head(table), targets, weights, 5.0, _TOKENS // 3),
        lambda hidden, table: r_drop.plain_r_drop_loss(hidden, Head(table), targets, weights, 5.0),
        (hidden, table),
    )


def tuned_attention(dtype: str) -> Verdict:
    return _attention(
        dtype, lambda q, k, v, mask, scale: attention.attend(q, k, v, mask.dense(), None, scale, lambda x: x)[0]
    )


def fused_attention(dtype: str, kernel: Kernel) -> Verdict:
    with jax.set_mesh(data_parallel_mesh(jax.local_devices()[:1])):
        return _attention(dtype, functools.partial(attend_fused, kernel))


def hashed_dropout(dtype: str) -> Verdict:
    """Against the share that it should keep, their scale, and the share that two keys should both keep."""
    drop = jax.jit(lambda seed: dropout.dropout(jnp.ones((1024, 1024), dtype), 0.2, jax.random.key(seed)))
    first, second = (np.asarray(drop(seed), np.float64) for seed in (0, 1))
    return Verdict(worst_error([(first > 0).mean(), first.mean(), (first * second).mean()], [0.8, 1.0, 1.0]), 0.01)


def _confident_model(dtype: str) -> tuple[Array, Array, Array]:
    """Two passes that each give the label about 99.8%, where the loss's gradient is a small difference."""
    rng = np.random.default_rng(0)
    table, labels = rng.normal(size=(_VOCABULARY, _DEPTH)), rng.integers(_VOCABULARY, size=_TOKENS)
    table /= np.linalg.norm(table, axis=1, keepdims=True)
    hidden = 15 * table[labels, None] + rng.normal(0, 0.3, (_TOKENS, 2, _DEPTH))
    return jnp.asarray(hidden, dtype), jnp.asarray(table, jnp.float32), jnp.asarray(labels)


def _attention(dtype: str, tuned: Callable[..., Array]) -> Verdict:
    """Over packed rows with padding: once causally, and once with keys that are packed otherwise."""
    q, k, v = jnp.asarray(np.random.default_rng(0).normal(size=(3, 2, 2, _LENGTH, _DEPTH)), dtype)
    own, other = _packed([50, 3, 60], [_LENGTH]), _packed([28, 90, 10], [7])
    masks = [Mask(own[0], own[0], own[1], own[1], causal=True), Mask(own[0], other[0], own[1], other[1])]
    return _against_plain(
        lambda *qkv: jnp.stack([tuned(*qkv, mask, _DEPTH**-0.5) for mask in masks]),
        lambda q, k, v: jnp.stack([scaled_dot_product_attention(q, k, v, mask.dense())[0] for mask in masks]),
        (q, k, v),
    )


def _packed(*rows: Sequence[int]) -> tuple[Array, Array]:
    segments, positions = np.zeros((2, len(rows), _LENGTH), np.int32)
    for row, lengths in enumerate(rows):
        segments[row, : sum(lengths)] = np.repeat(np.arange(len(lengths)) + 1, lengths)
        positions[row, : sum(lengths)] = np.concatenate([np.arange(length) for length in lengths])
    return jnp.asarray(segments), jnp.asarray(positions)


def _against_plain(tuned: Callable[..., Array], plain: Callable[..., Array], inputs: Sequence[Array]) -> Verdict:
    """The truth is the plain function in float32."""
    truth = _with_gradients(plain, [x.astype(jnp.float32) for x in inputs])
    error, plain_error = (worst_error(_with_gradients(function, inputs), truth) for function in (tuned, plain))
    return Verdict(error, max(_TIMES_THE_PLAIN_ERROR * plain_error, _ROUNDING[inputs[0].dtype.name]))


def _with_gradients(function: Callable[..., Array], inputs: Sequence[Array]) -> list[Any]:
    def both(*inputs: Array) -> list[Array]:
        value, backward = jax.vjp(function, *inputs)
        cotangent = jnp.cos(jnp.arange(value.size, dtype=jnp.float32)).reshape(value.shape)
        return [x.astype(jnp.float32) for x in (value, *backward(cotangent.astype(value.dtype)))]

    with products_in(inputs[0].dtype):
        return jax.jit(both)(*inputs)
