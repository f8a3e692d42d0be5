import dataclasses
import functools
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.configs import tiny
from transformer import Mask, scaled_dot_product_attention
from transformer.kernels.fused_attention import attend_fused, blockwise, choose_kernel, cudnn, splash
from transformer.sharding.mesh import data_parallel_mesh

TPU = SimpleNamespace(platform="tpu", device_kind="TPU v5 lite")
CPU = SimpleNamespace(platform="cpu")
T4, A100, H100, B200 = (
    SimpleNamespace(platform="gpu", compute_capability=version) for version in ("7.5", "8.0", "9.0", "10.0")
)


def packed(*rows):
    segments = [np.repeat([*range(1, len(row) + 1), 0], [*row, 128 - sum(row)]) for row in rows]
    positions = [np.concatenate([*map(np.arange, row), np.zeros(128 - sum(row), int)]) for row in rows]
    return jnp.array(segments), jnp.array(positions)


@pytest.mark.parametrize(
    "role", ["decoder", "cross", "window and prefix", pytest.param("encoder", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("kernel", "d_v"),
    # With no GPU, JAX's reference for cuDNN stands in, which checks the layout, the scale and the mask.
    [
        (functools.partial(splash, interpret=True), 4),
        (functools.partial(cudnn, implementation="xla"), 8),
        (blockwise, 4),
    ],
    ids=["splash", "cudnn", "blockwise"],
)
def test_a_kernel_equals_the_plain_function_with_its_gradients(kernel, d_v, role, monkeypatch):
    monkeypatch.setattr("transformer.kernels.fused_attention.BLOCK", 32)
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(2, 2, 128, depth)).astype(np.float32) for depth in (8, 8, d_v))
    queries = packed([50, 3, 60], [])
    keys = queries if role != "cross" else packed([28, 90, 10], [])
    mask = Mask(queries[0], keys[0], queries[1], keys[1], causal=role not in ("cross", "encoder"))
    if role == "window and prefix":
        mask = mask.replace(window=20, prefix=(keys[1] < 30) & (keys[0] > 0))
    mask = mask.replace(window=9) if role == "encoder" else mask

    def with_gradients(function):
        return jax.jit(lambda *qkv: (function(*qkv), jax.grad(lambda x: jnp.sin(function(*x)).sum())(qkv)))(q, k, v)

    with jax.set_mesh(data_parallel_mesh(jax.devices()[:1])):
        fused = with_gradients(lambda *qkv: attend_fused(kernel, *qkv, mask, 8**-0.5))
    plain = with_gradients(lambda *qkv: scaled_dot_product_attention(*qkv, mask.dense())[0])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), fused, plain)


@pytest.mark.parametrize(
    ("device", "row_length", "changes", "expected"),
    [
        (CPU, 256, {}, None),
        (TPU, 256, {"d_k": 16}, splash),
        (CPU, 4096, {}, blockwise),
        (TPU, 256, {"window": 8, "prefix_attention": True}, splash),
        (B200, 64, {"d_k": 256, "d_v": 256}, None),
        (TPU, 64, {}, None),
        (TPU, 256, {"attention_dropout": 0.1}, None),
        (TPU, 256, {"decoder_layer": "mine:Layer"}, None),
        (H100, 64, {"attention": "dot"}, cudnn),
        (H100, 64, {"attention": "additive"}, None),
        (H100, 63, {}, None),
        (H100, 64, {"dtype": "float32"}, None),
        (H100, 64, {"d_k": 16}, None),
        (H100, 64, {"d_k": 12, "d_v": 12}, None),
        (H100, 64, {"d_k": 256, "d_v": 256}, cudnn),
        (A100, 64, {"d_k": 256, "d_v": 256}, None),
        (T4, 64, {}, None),
    ],
)
def test_a_kernel_is_chosen_only_where_it_applies(device, row_length, changes, expected, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 1))
    config = dataclasses.replace(tiny(model__dtype="bfloat16").model, **changes)
    assert choose_kernel(config, row_length, device) is expected


def test_cudnn_is_chosen_only_if_this_jax_spares_it_the_masks_gradient(monkeypatch):
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000)
    segments, positions = packed([50, 3, 60], [128], [])
    mask, q = Mask(segments, segments, positions, positions), jnp.zeros((3, 2, 128, 8), jnp.bfloat16)
    gradient = jax.jit(jax.grad(lambda q: cudnn(q, q, q, mask).sum()))
    program = str(gradient.trace(q).jaxpr)
    (results,) = re.findall(r"((?:\w+:\w+\[[\d,]+\]\s+)+)=\s+dot_product_attention_bwd", program)
    assert results.count("[3,128,2,8]") == 3
    is_spared = "[3,1,128,128]" not in results
    assert (choose_kernel(tiny(model__dtype="bfloat16").model, 128, H100) is cudnn) == is_spared


def test_cudnn_gets_no_query_without_a_key(monkeypatch):
    masks = []
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda q, k, v, mask, **_: masks.append(mask) or q)
    segments, positions = packed([50, 3, 60], [])
    q = jnp.zeros((2, 2, 128, 8), jnp.bfloat16)
    cudnn(q, q, q, Mask(segments, segments, positions, positions, causal=True))
    assert masks[0].any(axis=-1).all()
