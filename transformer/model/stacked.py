"""`model.scan`: the layers' arrays stacked along a first axis, so that one compiled layer serves them all.

A stack's name has * for the layer, as in "decoder.layers.*.feed_forward.inner.kernel". Only the training step holds
stacks. A checkpoint, and all that a user names, has the layers apart.
"""

import collections
import dataclasses
import functools
import re
from collections.abc import Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import PRNGKeyArray

from transformer.model.state import Arrays, ModelDef
from transformer.model.transformer import Stack, Transformer

_INDEX, _EVERY = re.compile(r"(?<=coder\.layers)\.(\d+)\."), ".*."


def stack_name(name: str) -> str:
    return _INDEX.sub(_EVERY, name, count=1)


def own_dimensions(name: str, array: Any) -> int:
    """Of one layer's array."""
    return array.ndim - (_EVERY in name)


def stacked(arrays: Arrays, only: Container[str] | None = None) -> Arrays:
    """Of arrays or of their shapes. `only` has the names of the stacks to make."""
    kept, layers = {}, collections.defaultdict[str, Any](dict)
    for name, array in arrays.items():
        if (index := _INDEX.search(name)) and (only is None or stack_name(name) in only):
            layers[stack_name(name)][int(index[1])] = array
        else:
            kept[name] = array
    return kept | {name: _stack([each[index] for index in range(len(each))]) for name, each in layers.items()}


def unstacked(arrays: Arrays) -> Arrays:
    apart: Arrays = {}
    for name, array in arrays.items():
        layers = enumerate(_unstack(array)) if _EVERY in name else [(0, array)]
        apart |= {name.replace(_EVERY, f".{index}."): layer for index, layer in layers}
    return apart


def merge_stacked(model_def: ModelDef, arrays: Arrays, key: PRNGKeyArray) -> Transformer:
    """A model with one layer in each stack, which holds them all. It draws the dropout that the plain model would."""
    model = _one_layer(model_def).merge({name.replace(_EVERY, ".0."): one for name, one in stacked(arrays).items()})
    places = collections.defaultdict(list)
    for place, (path, _, _) in enumerate(model_def.graph.streams):
        places[tuple(0 if isinstance(part, int) else part for part in path)].append(place)
    keys, streams = jax.random.split(key, len(model_def.graph.streams)), dict[Any, Any]()
    for path, own in places.items():
        streams[*path, "key"] = keys[np.array(own) if "layers" in path else own[0]]
        streams[*path, "count"] = jnp.zeros(streams[*path, "key"].shape, jnp.uint32)
    nnx.update(model, traverse_util.unflatten_dict(streams))
    model.set_attributes(Stack, is_scanned=True)
    return model


@functools.lru_cache(4)
def _one_layer(model_def: ModelDef) -> ModelDef:
    config = model_def.config
    counts: Any = {key: min(getattr(config, key), 1) for key in ("num_encoder_layers", "num_decoder_layers")}
    return dataclasses.replace(model_def, config=dataclasses.replace(config, **counts))


def _stack(layers: list[Any]) -> Any:
    first = layers[0]
    if isinstance(first, jax.core.Tracer):
        return jnp.stack(layers)
    sharding = NamedSharding(first.sharding.mesh, PartitionSpec(None, *first.sharding.spec))
    if isinstance(first, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct((len(layers), *first.shape), first.dtype, sharding=sharding)
    return jax.jit(jnp.stack, out_shardings=sharding)(layers)


def _unstack(stack: Any) -> Any:
    if isinstance(stack, jax.core.Tracer):
        return jnp.unstack(stack)
    sharding = NamedSharding(stack.sharding.mesh, PartitionSpec(*stack.sharding.spec[1:]))
    if isinstance(stack, jax.ShapeDtypeStruct):
        return [jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype, sharding=sharding)] * len(stack)
    return jax.jit(jnp.unstack, out_shardings=sharding)(stack)
