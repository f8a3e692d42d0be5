"""`run.module`: a loaded model as an NNX module, whose edits every method sees."""

import copy
import dataclasses
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from transformer.errors import UserError
from transformer.inference.ensemble import Ensemble
from transformer.model.state import Arrays, split
from transformer.model.transformer import Transformer


class LiveModel:
    """Until someone asks for the module, the weights stay as decoding wants them. From then on, the module has them."""

    def __init__(self, loaded: Ensemble) -> None:
        self._weights: Ensemble | Transformer = loaded
        self._graphs, self.max_length = loaded.graphs, loaded.max_length
        self.most_positions = min(graph.most_positions for graph in loaded.graphs)
        self.mesh = loaded.mesh
        self._shardings = {name: array.sharding for name, array in loaded.stored[0].items()} if loaded.is_split else {}
        self._as_loaded: dict[str, Any] = {}

    @property
    def ensemble(self) -> Ensemble:
        """As the weights are now."""
        if isinstance(self._weights, Ensemble):
            return self._weights
        (graph, arrays), loaded = split(self._weights), self._graphs[0]
        if not self._other_edits():  # Then what has been compiled still serves.
            graph, arrays = loaded, {name: arrays[name] for name in (*loaded.parameters, *loaded.buffers)}
        else:  # A list that is later edited in place must not change the graph that was compiled.
            graph = dataclasses.replace(graph, graphdef=copy.deepcopy(graph.graphdef))
        if self._shardings:
            whole = NamedSharding(self.mesh, PartitionSpec())
            arrays = {name: jax.device_put(array, self._shardings.get(name, whole)) for name, array in arrays.items()}
        return Ensemble.of([(graph, arrays)], self.max_length, self.mesh)

    @property
    def module(self) -> Transformer:
        if len(self._graphs) > 1:
            raise UserError("An ensemble has no one module. Load each workdir by itself.")
        if isinstance(self._weights, Ensemble):
            self._weights = self._graphs[0].merge(jax.device_put(self._weights.states[0], jax.local_devices()[0]))
            self._as_loaded = _all_but_the_weights(self._weights)
        return self._weights

    @module.setter
    def module(self, module: Transformer) -> None:
        if not isinstance(module, type(self.module)):
            raise UserError("`module` takes a transformer.Transformer.")
        self._weights = module

    def parameters(self, library: str) -> Arrays:
        """For an export."""
        self.require_one(library)
        return self.checkpoint_items()["parameters"]

    def require_one(self, library: str) -> None:
        if len(self._graphs) > 1:
            raise UserError(f"{library} has no ensembles. Export one --workdir at a time.")

    def checkpoint_items(self) -> dict[str, Arrays]:
        """A workdir holds a config and weights, so any other edit is refused: it would be lost."""
        graph, arrays = split(self.module)
        if changed := self._other_edits():
            raise UserError(
                f"Only the weights' values can be saved, but the module's {changed[0]} differs from its config. "
                "Set a weight in place, as in kernel[...] = 0. Make any other change in a layer of your own, and name "
                "it in model.encoder_layer or model.decoder_layer."
            )
        arrays = jax.device_put(arrays, jax.local_devices()[0])
        parameters = {name: arrays[name].astype(np.float32) for name in graph.parameters}
        return {"parameters": parameters} | (
            {"buffers": {name: arrays[name] for name in graph.buffers}} if graph.buffers else {}
        )

    def _other_edits(self) -> list[str]:
        """Than to the values of the weights."""
        now, before = _all_but_the_weights(self.module), self._as_loaded
        return [name for name in now | before if _differs(now.get(name), before.get(name))]


def _all_but_the_weights(model: Transformer) -> dict[str, Any]:
    """Each module's class and plain attributes, each weight's shape, and any constant arrays."""
    graph, arrays = split(model)
    weights = {*graph.parameters, *graph.buffers}
    found = {name: np.shape(array) if name in weights else array for name, array in arrays.items()}
    found |= {str(one.path): np.copy(one.value) for one in graph.constants if isinstance(one.value, np.ndarray)}
    for path, module in nnx.iter_modules(model):
        for name, value in {"class": type(module), **vars(module)}.items():
            if (
                not name.startswith(("__", "_pytree__", "_object__"))
                and name not in ("deterministic", "use_running_average")
                and not nnx.is_data(value)
            ):
                found[".".join(map(str, (*path, name)))] = (
                    copy.deepcopy(value) if isinstance(value, list | dict | set) else value
                )
    return found


def _differs(now: Any, before: Any) -> bool:
    return not np.array_equal(now, before) if isinstance(now, jax.Array | np.ndarray) else bool(now != before)
