"""One or more models that predict by the mean of their probabilities, as the compiled functions take them."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from transformer.config.schema import ModelConfig
from transformer.kernels.matmul import thin_linear
from transformer.model.blocks import Linear
from transformer.model.kv_cache import LayerCache
from transformer.model.state import Arrays, Graph
from transformer.model.transformer import Transformer
from transformer.sharding.devices import compute_dtype
from transformer.sharding.mesh import local_mesh, splits_weights
from transformer.sharding.rules import fitting_partition, shards

_LEAST_THIN_D_MODEL = 256  # A narrower model's weights stay in the processor's cache, where layout does not matter.
_MULTIPLIED = re.compile(r"(?<!router)\.kernel$|^embedding\.(table|untied\.output)$")


class Ensemble(struct.PyTreeNode):
    """`mesh` is this process's devices, which each have all the weights, or one that splits them as in training."""

    stored: tuple[Arrays, ...]  # With the kernels transposed, where thin products are used.
    graphs: tuple[Graph, ...] = struct.field(pytree_node=False)
    max_length: int = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)
    dtype: str = struct.field(pytree_node=False, default="float32")
    has_draft: bool = struct.field(pytree_node=False, default=False)  # Then the last member only guesses tokens.

    @classmethod
    def of(cls, members: Sequence[tuple[Graph, Arrays]], max_length: int, mesh: Mesh | None = None) -> "Ensemble":
        """In the layout that decodes fastest here. It takes over the dictionaries, so that no weight is held twice.

        With a `mesh`, the weights must lie on it already.
        """
        ensemble = cls(
            tuple(arrays for _, arrays in members),
            tuple(_interned(graph) for graph, _ in members),
            max_length,
            mesh or local_mesh(),
        )
        for graph, arrays in () if ensemble.is_split else members:
            arrays.update(jax.device_put(arrays, NamedSharding(ensemble.mesh, PartitionSpec())))
            ensemble._transpose_kernels(graph, arrays)
        return ensemble

    @property
    def states(self) -> list[Arrays]:
        """As a checkpoint has them. Under `jax.jit` this copies nothing."""
        return list(map(self._transpose_kernels, self.graphs, map(dict, self.stored)))

    @property
    def has_encoder(self) -> bool:
        return self.graphs[0].config.has_encoder

    @property
    def is_split(self) -> bool:
        return splits_weights(self.mesh)

    @property
    def row_shards(self) -> int:
        return shards("batch", self.mesh)

    @property
    def is_on_one_cpu(self) -> bool:
        return self.mesh.size == 1 and self.mesh.devices.flat[0].platform == "cpu"

    def in_dtype(self, setting: str) -> "Ensemble":
        return self.replace(dtype=compute_dtype(setting, self.mesh.devices.flat[0]))

    def rounded(self) -> "Ensemble":
        """For a search in bfloat16 on a CPU, where each step would otherwise read and round the float32 matrices."""

        def of_member(graph: Graph, arrays: Arrays) -> Arrays:
            names = [name for name in arrays if _MULTIPLIED.search(name)] if self.is_thin(graph.config) else []
            return arrays | {name: arrays[name].astype(jnp.bfloat16) for name in names}

        return (
            self.replace(stored=tuple(map(of_member, self.graphs, self.stored))) if self.dtype == "bfloat16" else self
        )

    def with_draft(self, draft: "Ensemble") -> "Ensemble":
        return self.replace(stored=self.stored + draft.stored, graphs=self.graphs + draft.graphs, has_draft=True)

    def models(self) -> list[Transformer]:
        """Call it under `jax.jit`."""
        models = list(map(Graph.merge, self.graphs, self.states))
        for graph, model in zip(self.graphs, models, strict=True):
            model.embedding.dtype = jnp.bfloat16 if self.dtype == "bfloat16" else jnp.float32
            if not model.embedding.dropout.deterministic:  # A researcher has left it in training mode.
                model.eval()
            if self.is_thin(graph.config):
                model.set_attributes(Linear, multiply=thin_linear, raise_if_not_found=False)
        return models

    def is_thin(self, config: ModelConfig) -> bool:
        return (
            not self.is_split and self.mesh.devices.flat[0].platform == "cpu" and config.d_model >= _LEAST_THIN_D_MODEL
        )

    def split_rows(self, arrays: Any) -> Any:
        """And the heads of a KV cache. A program takes NumPy's arrays to one device far sooner than `device_put`."""
        if self.mesh.size == 1:
            return arrays

        def placed(one: Any) -> Any:
            axes = ("batch", "heads") if isinstance(one, LayerCache) else ("batch",)
            spec = fitting_partition(axes, np.shape(jax.tree.leaves(one)[0]), self.mesh)
            sharding = NamedSharding(self.mesh, spec)
            is_traced = self.is_split and isinstance(jax.tree.leaves(one)[0], jax.core.Tracer)
            return jax.lax.with_sharding_constraint(one, sharding) if is_traced else jax.device_put(one, sharding)

        return jax.tree.map(placed, arrays, is_leaf=lambda one: isinstance(one, LayerCache))

    def whole(self, arrays: Any) -> Any:
        """Under `jax.jit`, for results that every process must read."""
        return (
            jax.lax.with_sharding_constraint(arrays, NamedSharding(self.mesh, PartitionSpec()))
            if self.is_split
            else arrays
        )

    def whole_rows(self, rows: int) -> int:
        """The next number of rows that the devices share evenly."""
        return -(-rows // self.row_shards) * self.row_shards

    def _transpose_kernels(self, graph: Graph, arrays: Arrays) -> Arrays:
        """In place."""
        for name in graph.parameters if self.is_thin(graph.config) else ():
            if name.endswith(".kernel") and arrays[name].ndim == 2:
                arrays[name] = arrays[name].T
        return arrays


@functools.lru_cache(16)
def _interned(graph: Graph) -> Graph:
    """`jax.jit` compares graphs at every call, which is instant if they are the same object."""
    return graph


def mean_probability(log_probabilities: Sequence[Float[Array, "*shape"]]) -> Float[Array, "*shape"]:
    if len(log_probabilities) == 1:
        return log_probabilities[0]
    stacked = jnp.stack(log_probabilities)
    peak = stacked.max(axis=0)
    return peak + jnp.log(jnp.exp(stacked - peak).mean(axis=0))


def round_up(size: int, least: int) -> int:
    """To a power of two, so that few shapes are compiled."""
    return max(least, 1 << (size - 1).bit_length())


def round_up_finely(size: int, least: int) -> int:
    """Also to 48, 96, 192 and so on, for what every step must read whole."""
    power = round_up(size, least)
    return 3 * power // 4 if 32 < size <= 3 * power // 4 else power
