"""Everything that a step holds on the devices: its shapes and shardings, its start, and its names in a checkpoint."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from transformer.config.schema import Config
from transformer.errors import UserError
from transformer.model.lora import is_lora
from transformer.model.stacked import stack_name, stacked, unstacked
from transformer.model.state import Arrays, ModelDef
from transformer.runs.new_rows import is_by_token
from transformer.training.hyperparameters import hyperparameters_of

Path = tuple[Any, ...]


class TrainState(NamedTuple):
    trained: Arrays
    frozen: Arrays
    buffers: Arrays
    optimizer: optax.OptState
    ema: Arrays | None  # Of those that are trained.
    teachers: tuple[Arrays, ...] = ()
    hyperparameters: Arrays | None = None  # From the config, and not saved.
    reference: Arrays | None = None  # Those that are trained, as they began, if the objective asks.

    @property
    def parameters(self) -> Arrays:
        """With the layers apart."""
        return unstacked(self.trained | self.frozen)


class StateLayout:
    def __init__(
        self,
        config: Config,
        model_def: ModelDef,
        optimizer: optax.GradientTransformation,
        teachers: Sequence[ModelDef],
        mesh: Mesh,
        scans: bool,
        keeps_reference: bool,
    ) -> None:
        self._keeps_reference = keeps_reference
        self._config, self._model_def, self._optimizer, self._mesh = config, model_def, optimizer, mesh
        parameters = model_def.abstract_parameters(mesh)
        chosen = _trained_names(config, list(parameters))
        is_grown = bool(config.data.new_tokens)
        self._grown_names = [name for name in parameters if is_grown and is_by_token(name) and name not in chosen]
        self._trained_names = {*chosen, *self._grown_names}
        self.frozen_names = parameters.keys() - self._trained_names
        self._stacks = self._stackable() if scans else set()
        for name in (name for name in self.frozen_names if parameters[name].ndim > 1):
            parameters[name] = parameters[name].update(dtype=jnp.dtype(config.train.frozen_dtype))
        self._weights = parameters | model_def.abstract_buffers(mesh)
        self._held = stacked(self._weights, self._stacks)
        of_teachers = tuple(one.abstract_parameters(mesh) | one.abstract_buffers(mesh) for one in teachers)
        own = jax.tree.map_with_path(self._placed, jax.eval_shape(self._around, self._weights))
        self._own_shardings = jax.tree.map(lambda array: array.sharding, own)
        numbers = jax.tree.map_with_path(self._placed, hyperparameters_of(config))
        self.abstract: TrainState = own._replace(teachers=of_teachers, hyperparameters=numbers)
        self.shardings: TrainState = jax.tree.map(lambda array: array.sharding, self.abstract)

    def initial(self, inherited: Arrays | None = None) -> TrainState:
        """No device ever holds more than its shard. What is not inherited, such as LoRA, starts fresh."""
        inherited = {name: jax.device_put(x, self._weights[name].sharding) for name, x in (inherited or {}).items()}
        missing = {name: array.sharding for name, array in self._weights.items() if name not in inherited}

        make_missing = functools.partial(self._model_def.initial, list(missing))
        made: Arrays = {}
        if self._mesh.size == 1 and not inherited and not self._config.model.plugins:
            # One operation at a time compiles once for each shape, and not once for each parameter.
            made = jax.device_put(make_missing(), missing)
        elif missing:
            made = jax.jit(make_missing, out_shardings=missing)()
        donated = () if self._stacks or self._config.train.frozen_dtype != "float32" else 0
        state = jax.jit(self._around, out_shardings=self._own_shardings, donate_argnums=donated)(inherited | made)
        return state._replace(hyperparameters=self._hyperparameters())

    def without_frozen_rows(self, arrays: Any) -> Arrays:
        """Of gradients or updates. A frozen table still trains the rows that its vocabulary has gained."""
        new = self._config.data.new_tokens
        return arrays | {name: arrays[name].at[:-new].set(0) for name in self._grown_names}

    def with_quick_new_rows(self, changes: Any, trained: Arrays) -> Arrays:
        """New rows move as far, for their table's size, as in a new model. T5's entries are 500 times a new model's."""
        new = self._config.data.new_tokens

        def quickened(name: str) -> jax.Array:
            scale = jnp.sqrt(jnp.square(trained[name]).sum(axis=1).mean())
            return changes[name].at[-new:].multiply(jnp.maximum(scale, 1))

        return changes | {
            name: quickened(name) for name in trained if new and is_by_token(name) and trained[name].ndim > 1
        }

    def items(self, state: TrainState) -> dict[str, Arrays]:
        """What a checkpoint holds: flat dictionaries of arrays."""
        optimizer = {_name(path): _stored(leaf) for path, leaf in jax.tree.leaves_with_path(state.optimizer)}
        parameters = state.parameters
        items = {
            "parameters": parameters,
            "buffers": state.buffers,
            "optimizer": unstacked({name: array for name, array in optimizer.items() if array.size}),
            "ema": state.ema and parameters | unstacked(state.ema),
            "reference": state.reference and unstacked(state.reference),
        }
        return {item: arrays for item, arrays in items.items() if arrays}

    def filled_from(self, items: dict[str, Arrays]) -> TrainState:
        def of_optimizer(path: Path, abstract: jax.ShapeDtypeStruct) -> jax.Array:
            if not abstract.size:
                return jnp.zeros(abstract.shape, abstract.dtype, device=abstract.sharding)
            array = items["optimizer"][_name(path)]
            if _is_key(abstract):
                return jax.random.wrap_key_data(array)
            return array if array.ndim else jnp.copy(array)  # Two counts may share a name, and both are donated.

        def among(names: Arrays, item: str) -> Arrays:
            return {name: items[item][name] for name in names}

        abstract = self.abstract
        stacks = self._stacks | {_name(path) for path, _ in jax.tree.leaves_with_path(abstract.optimizer)}
        items = {item: stacked(arrays, stacks) for item, arrays in items.items()}
        if "buffers" not in items and abstract.buffers:
            fresh = functools.partial(self._model_def.initial, list(abstract.buffers))
            items = items | {"buffers": jax.jit(fresh, out_shardings=self.shardings.buffers)()}
        return TrainState(
            among(abstract.trained, "parameters"),
            among(abstract.frozen, "parameters"),
            among(abstract.buffers, "buffers"),
            jax.tree.map_with_path(of_optimizer, abstract.optimizer),
            abstract.ema and among(abstract.ema, "ema"),
            hyperparameters=self._hyperparameters(),
            reference=abstract.reference and among(abstract.reference, "reference"),
        )

    def _hyperparameters(self) -> Arrays:
        whole = NamedSharding(self._mesh, PartitionSpec())
        return {
            name: jax.make_array_from_callback(value.shape, whole, value.__getitem__)
            for name, value in hyperparameters_of(self._config).items()
        }

    def _stackable(self) -> set[str]:
        """The others are stacked anew in each step: where only some layers train, or the optimizer knows no stacks."""
        trained, frozen = ({*map(stack_name, names)} for names in (self._trained_names, self.frozen_names))
        return trained ^ frozen if self._config.optimizer.name in ("adam", "muon") else frozen - trained

    def _around(self, weights: Arrays) -> TrainState:
        trained, frozen, buffers = (
            stacked(
                {name: weights[name].astype(like.dtype) for name, like in self._weights.items() if name in names},
                self._stacks,
            )
            for names in (self._trained_names, self.frozen_names, self._model_def.graph.buffers)
        )
        ema = optax.tree.zeros_like(trained) if self._config.optimizer.ema_decay else None
        reference = jax.tree.map(jnp.copy, trained) if self._keeps_reference else None
        return TrainState(trained, frozen, buffers, self._optimizer.init(trained), ema, reference=reference)

    def _placed(self, path: Path, array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        """What is kept under a parameter's name, in its shape, is sharded like it. Adafactor's sums are not."""
        twins = [self._held.get(getattr(key, "key", None)) for key in path]  # type: ignore[arg-type]
        shardings = [twin.sharding for twin in twins if twin is not None and twin.shape == array.shape]
        sharding = shardings[0] if shardings else NamedSharding(self._mesh, PartitionSpec())
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def _name(path: Path) -> str:
    """Such as "direction.mu.embedding.table"."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _trained_names(config: Config, names: list[str]) -> list[str]:
    pattern = config.train.trainable
    usual = [name for name in names if is_lora(name) or not config.model.lora_rank]
    if not (matching := config.train.trained_among(names, usual)):
        advice = " LoRA's need model.lora_rank." if "lora" in pattern and not config.model.lora_rank else ""
        raise UserError(
            f"train.trainable is {pattern!r}, which is found in no parameter's name. "
            f"They are such as {names[0]} and {names[-1]}.{advice}"
        )
    return matching


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _stored(array: Any) -> Any:
    """An optimizer's random key is saved as its bits."""
    if not _is_key(array):
        return array
    if isinstance(array, jax.Array):
        return jax.random.key_data(array)
    bits = jax.eval_shape(jax.random.key_data, array)
    return jax.ShapeDtypeStruct(bits.shape, bits.dtype, sharding=array.sharding)
