"""A model as a graph and a state, which is how it crosses `jax.jit` and lies in a checkpoint.

The state is a flat dictionary, by names such as "encoder.layers.0.feed_forward.inner.kernel".
"""

import dataclasses
import functools
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jaxtyping import ArrayLike, PRNGKeyArray

from transformer.config.schema import Config, ModelConfig
from transformer.errors import UserError
from transformer.model.blocks import Dropout
from transformer.model.experts import MixtureOfExperts
from transformer.model.transformer import Transformer
from transformer.sharding.rules import RULES, fitting_partition

Arrays = dict[str, Any]
Path = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Graph:
    """NNX's graphdef, and the place of each array in it. Random streams are not in the state: `merge` seeds them."""

    graphdef: Any = dataclasses.field(hash=False)  # A researcher's module may hold a list.
    paths: tuple[Path, ...]
    parameters: tuple[str, ...]
    buffers: tuple[str, ...]  # Other variables, such as a running mean. They are saved, but get no gradient.
    streams: tuple[tuple[Path, tuple[int, ...], bool], ...]  # With its shape, and whether the built-in dropout has it.
    constants: tuple["_Constant", ...]
    has_own_decoder: bool
    config: ModelConfig
    most_positions: float
    # A model with plugins is built anew for each merge, because their closures and constants belong to one trace.
    built_from: "ModelDef | None" = None

    def merge(self, arrays: Arrays, key: PRNGKeyArray | None = None, microbatch: ArrayLike = 0) -> Transformer:
        """The built-in dropout tells microbatches apart by their rows, and a researcher's streams by `microbatch`."""
        state = {path: arrays[_name(path)] for path in self.paths if _name(path) in arrays}
        state |= {one.path: one.value for one in self.constants}
        keys = jax.random.split(jax.random.key(0) if key is None else key, len(self.streams)) if self.streams else ()
        for (path, shape, is_built_in), own in zip(self.streams, keys, strict=True):
            own = own if is_built_in else jax.random.split(jax.random.fold_in(own, microbatch), math.prod(shape))
            state[*path, "key"] = own if is_built_in else own.reshape(shape)
            state[*path, "count"] = jnp.zeros(shape, jnp.uint32)
        if self.built_from is None:
            return nnx.merge(self.graphdef, traverse_util.unflatten_dict(state))
        nnx.update(model := self.built_from.build(), traverse_util.unflatten_dict(state))
        return model


class _Constant:
    """What is not a JAX array, such as a NumPy mask. It stays outside `jax.jit`, so a module may index with it."""

    def __init__(self, path: Path, value: Any) -> None:
        self.path, self.value = path, value

    def __hash__(self) -> int:
        return hash(self.path)

    def __eq__(self, other: Any) -> bool:
        return self.path == other.path and np.array_equal(self.value, other.value)


def split(model: Transformer) -> tuple[Graph, Arrays]:
    graphdef, state = nnx.split(model)
    modules = dict(nnx.iter_modules(model))
    arrays, parameters, buffers, streams, constants = {}, list[str](), list[str](), [], []
    for path, leaf in nnx.to_flat_state(state):
        value = leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
        if isinstance(leaf, nnx.RngKey):
            streams.append((path[:-1], value.shape, isinstance(modules.get(path[:-2]), Dropout)))
        elif isinstance(leaf, nnx.RngCount):
            continue
        elif isinstance(leaf, nnx.Variable) and isinstance(value, jax.Array | np.ndarray | numbers.Number):
            value = jnp.asarray(value)
            arrays[path] = value.astype(value.dtype) if value.weak_type else value  # A step would change a weak type.
            if not isinstance(leaf, nnx.Intermediate):
                (parameters if isinstance(leaf, nnx.Param) else buffers).append(_name(path))
        elif any(isinstance(one, jax.Array) for one in jax.tree.leaves(value)):
            arrays[path] = value
        else:
            constants.append(_Constant(path, value))
    in_decoder = (type(module) for path, module in modules.items() if path[:1] != ("encoder",))
    is_own = any(
        kind not in (nnx.List, nnx.Dict) and not kind.__module__.startswith("transformer.") for kind in in_decoder
    )
    places = tuple(arrays), tuple(parameters), tuple(buffers), tuple(streams), tuple(constants)
    graph = Graph(graphdef, *places, is_own, model.config, model.most_positions)
    return graph, {_name(path): array for path, array in arrays.items()}


@dataclasses.dataclass(frozen=True)
class ModelDef:
    """The model that a config describes, before it has weights. Its graph is in `eval()` mode."""

    config: ModelConfig
    vocab_size: int
    max_length: int
    seed: int

    @classmethod
    def of(cls, config: Config, vocab_size: int, **changes: Any) -> "ModelDef":
        return cls(dataclasses.replace(config.model, **changes), vocab_size, config.data.max_length, config.seed)

    def without_lora(self) -> "ModelDef":
        """The model that has LoRA merged into its kernels."""
        if not self.config.lora_rank:
            return self
        return dataclasses.replace(self, config=dataclasses.replace(self.config, lora_rank=0))

    @property
    def graph(self) -> Graph:
        return self._traced[0]

    def initial(self, names: Collection[str]) -> Arrays:
        """Under `jax.jit`, only these are computed."""
        arrays = split(self.build())[1] if names else {}
        return {name: arrays[name] for name in names}

    def merge(self, arrays: Arrays, key: PRNGKeyArray | None = None, microbatch: ArrayLike = 0) -> Transformer:
        return self.graph.merge(arrays, key, microbatch)

    def abstract_parameters(self, mesh: Mesh | AbstractMesh) -> Arrays:
        """Each parameter's shape, type and sharding, with nothing allocated. One with no `axes` is replicated."""
        return {name: self._placed(name, mesh) for name in self.graph.parameters}

    def abstract_buffers(self, mesh: Mesh | AbstractMesh) -> Arrays:
        return {name: self._placed(name, mesh) for name in self.graph.buffers}

    def build(self) -> Transformer:
        rngs: Any = nnx.Rngs(self.seed)
        rngs.params, rngs.dropout = _Stream(self.seed, tag="params"), _Stream(0, tag="dropout")
        model = Transformer(self.config, self.vocab_size, self.max_length, rngs=rngs)
        model.eval()
        return model

    @functools.cached_property
    def _traced(self) -> tuple[Graph, Arrays, dict[str, tuple[Any, ...]]]:
        """The graph, and each array's shape and logical axes."""
        found: list[Any] = []

        def trace() -> Arrays:
            graph, arrays = split(model := self.build())
            if self.config.experts and not any(isinstance(one, MixtureOfExperts) for _, one in nnx.iter_modules(model)):
                raise UserError("model.experts would have no effect. Use transformer.MixtureOfExperts in your layer.")
            if self.config.plugins:
                graph = dataclasses.replace(graph, graphdef=None, constants=(), built_from=self)
            variables = nnx.to_flat_state(nnx.state(model, nnx.Variable))
            found.extend([graph, {_name(path): tuple(getattr(one, "axes", ())) for path, one in variables}])
            return arrays

        shapes = jax.eval_shape(trace)
        return found[0], shapes, found[1]

    def _placed(self, name: str, mesh: Mesh | AbstractMesh) -> jax.ShapeDtypeStruct:
        array, axes = self._traced[1][name], self._traced[2][name]
        if len(axes) > array.ndim or not set(axes) <= {None, *RULES}:
            known = ", ".join(RULES)
            raise UserError(f"{name} has axes={axes}. Give it one for each dimension: None, or one of {known}.")
        if len(split_alike := [axis for axis in axes if axis and RULES[axis] == ("tensor",)]) > 1:
            raise UserError(f"{name} has the axes {split_alike}, which mesh.tensor would all split. Keep one of them.")
        sharding = NamedSharding(mesh, fitting_partition(axes, array.shape, mesh))
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def count_parameters(shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    in_layers = sum(size for name, size in sizes.items() if not name.startswith("embedding."))
    return {"parameters": sum(sizes.values()), "non_embedding_parameters": in_layers}


def buffers_like(before: Arrays, model: Transformer) -> Arrays:
    """As a pass has left them, in the types that they had."""
    after = {_name(path): one for path, one in nnx.to_flat_state(nnx.state(model))} if before else {}
    for name, array in before.items():
        if (shape := jnp.shape(after[name].get_value())) != array.shape:
            raise UserError(
                f"A pass changes the shape of {name} from {list(array.shape)} to {list(shape)}. "
                "State that is kept across steps must keep its shape."
            )
    return {name: jnp.asarray(after[name].get_value(), array.dtype) for name, array in before.items()}


class _Stream(nnx.RngStream):
    """Gives the same keys as its parent, whose way of counting makes tracing quadratic in the number of layers."""

    def __call__(self) -> PRNGKeyArray:
        key, count = _next_key(self.key.get_value(), self.count.get_value())
        self.count.set_value(count)
        return key


_next_key = jax.jit(lambda key, count: (jax.random.fold_in(key, count), count + 1))


def _name(path: Path) -> str:
    return ".".join(map(str, path))
