"""`train.diagnostics`: each layer's sizes and its attention's entropy, under names such as activation/decoder.0."""

import collections
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Scalar

from transformer.data.batch import Batch
from transformer.model.attention import MultiHeadAttention
from transformer.model.sown import ignoring_sown
from transformer.model.stacked import unstacked
from transformer.model.state import Arrays
from transformer.model.transformer import Transformer

_LAYER = re.compile(r"(\w+coder)\.layers\.(\d+)\.")


class _Tap(nnx.Module):
    """Shows a module's output and its mask to `listen`."""

    def __init__(self, module: Any, listen: Callable[[Any, Any], None], mask_at: int) -> None:
        self.module, self.listen, self.mask_at = module, listen, mask_at

    def __call__(self, *arguments: Any) -> Any:
        output = self.module(*arguments)
        self.listen(output, arguments[self.mask_at].query_segments > 0)
        return output


def of_activations(model: Transformer, batch: Batch) -> dict[str, Scalar]:
    """From a pass of their own, without dropout, as means over the real tokens. It changes `model`."""
    found: dict[str, Scalar] = {}

    def of_layer(name: str, output: Array, is_real: Array) -> None:
        found[f"activation/{name}"] = jnp.sqrt(jnp.square(output.astype(jnp.float32)).mean(-1).mean(where=is_real))

    def of_attention(name: str, output: tuple[Array, Array | None], is_real: Array) -> None:
        if output[1] is not None:
            entropy = jax.scipy.special.entr(output[1].astype(jnp.float32)).sum(-1)
            found[f"entropy/{name}"] = entropy.mean(1).mean(where=is_real)

    for stack in ("encoder", "decoder"):
        for index, layer in enumerate(layers := getattr(model, stack).layers if hasattr(model, stack) else []):
            for _, module in list(nnx.iter_modules(layer)):
                if isinstance(module, MultiHeadAttention) and module.role != "cross":
                    module.attention = _Tap(module.attention, functools.partial(of_attention, f"{stack}.{index}"), 3)
            layers[index] = _Tap(layer, functools.partial(of_layer, f"{stack}.{index}"), 1)
    ignoring_sown(lambda model: model(batch.source, batch.target), model)
    return found


def of_updates(gradients: Arrays, changes: Arrays, weights: Arrays) -> dict[str, Scalar]:
    """The norm of each layer's gradient, and that of its update as a share of its weights' norm."""

    def norms(arrays: Arrays) -> dict[str, Scalar]:
        squares = collections.defaultdict[str, Any](float)
        for name, array in unstacked(arrays).items():
            if layer := _LAYER.match(name):
                squares[".".join(layer.groups())] += jnp.square(array).sum()
        return jax.tree.map(jnp.sqrt, dict(squares))

    sizes = norms(weights)
    relative = {f"update/{layer}": norm / sizes[layer] for layer, norm in norms(changes).items()}
    return relative | {f"gradient/{layer}": norm for layer, norm in norms(gradients).items()}
