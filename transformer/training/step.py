"""The training step: one donated `jax.jit` over the mesh, compiled once."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Int, Scalar

from transformer.config.schema import Config
from transformer.data.batch import Batch, Sequences
from transformer.data.loader import Loader
from transformer.kernels.fused_attention import choose_kernel
from transformer.model.blueprint import Blueprint, Parameters
from transformer.sharding.devices import compute_dtype
from transformer.sharding.mesh import batch_shards
from transformer.sharding.rules import partition
from transformer.training.objective import summed_loss
from transformer.training.optimizer import learning_rate, make_optimizer, moving_average
from transformer.training.state import TrainState

Metrics = dict[str, Scalar]
_DROPOUT_STREAM = 0x7FFFFFFF  # Apart from the keys that NNX derives from the same seed for initial weights.


class TrainStep:
    """Batches are [microbatches, rows, row_length]. Empty rows at the end make them divide among the devices.

    An abstract mesh has no devices, so it comes with a `device` to tune for.
    """

    def __init__(self, config: Config, vocab_size: int, mesh: Mesh, device: Any = None) -> None:
        self.config, self.mesh, self.device = config, mesh, device or mesh.devices.flat[0]
        self.blueprint = Blueprint.of(config, vocab_size).in_dtype(compute_dtype(config.model.dtype, self.device))
        kernel = choose_kernel(self.blueprint.config, config.data.row_length, self.device)
        self.kernel = kernel if config.train.fused_attention else None
        self.optimizer = make_optimizer(config.optimizer)
        microbatches, shards = config.train.microbatches, batch_shards(mesh)
        self.batch_shape = (microbatches, -(-config.rows // (microbatches * shards)) * shards, config.data.row_length)
        self.empty_rows = microbatches * self.batch_shape[1] - config.rows
        self._whole, self._by_rows = (NamedSharding(mesh, partition(axes)) for axes in ([], [None, "batch"]))
        self.abstract_state = self._abstract_state()
        self._state_shardings = jax.tree.map(lambda array: array.sharding, self.abstract_state)

    def update(self, state: TrainState, batch: Batch, step: Int[Array, ""]) -> tuple[TrainState, Metrics]:
        config = self.config
        tokens = (batch.target.segments > 0).sum()
        loss, gradients = self._loss_and_gradients(state.parameters, batch, step, jnp.maximum(tokens, 1))
        direction, optimizer = self.optimizer.update(gradients, state.optimizer, state.parameters)
        rate = learning_rate(config.optimizer, step)
        parameters = jax.tree.map(lambda weight, change: weight - rate * change, state.parameters, direction)
        ema = state.ema and moving_average(state.ema, parameters, config.optimizer.ema_decay, step)
        metrics = {
            "loss": loss,
            "learning_rate": rate,
            "gradient_norm": optax.tree.norm(gradients),
            "parameter_norm": optax.tree.norm(parameters),
            "tokens": tokens,
        }
        return TrainState(parameters, optimizer, ema), metrics

    def _loss_and_gradients(
        self, parameters: Parameters, batch: Batch, step: Array, tokens: Array
    ) -> tuple[Scalar, Parameters]:
        """The global sum over the global count, however the tokens fall on devices and microbatches."""
        train = self.config.train
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self.config.seed), _DROPOUT_STREAM), step)

        @jax.value_and_grad
        def of_microbatch(parameters: Parameters, index: Any) -> Scalar:
            first_row, rows = index * self.batch_shape[1] * train.passes, jax.tree.map(lambda x: x[index], batch)
            model = self.blueprint.bind(
                parameters, key, first_row=first_row, remat=train.remat, fused_kernel=self.kernel
            )
            return summed_loss(model, rows, train.label_smoothing, self.mesh, train.r_drop) / tokens

        def accumulate(index: Array, total: Any) -> Any:
            return jax.tree.map(jnp.add, total, of_microbatch(parameters, index))

        if train.microbatches == 1:
            return of_microbatch(parameters, 0)
        zeros = jax.lax.with_sharding_constraint(optax.tree.zeros_like(parameters), self._state_shardings.parameters)
        return jax.lax.fori_loop(0, train.microbatches, accumulate, (jnp.float32(0), zeros))

    def lower(self, platform: str | None = None) -> jax.stages.Lowered:
        """Needs only shapes, so it also serves devices that are not there."""
        tokens = jax.ShapeDtypeStruct(self.batch_shape, jnp.int32, sharding=self._by_rows)
        sequences = Sequences(tokens, tokens, tokens)
        batch = Batch(sequences if self.config.model.num_encoder_layers else None, sequences, tokens)
        step = jax.ShapeDtypeStruct((), jnp.int32, sharding=self._whole)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            jitted = jax.jit(self.update, out_shardings=(self._state_shardings, self._whole), donate_argnums=0)
            return jitted.trace(self.abstract_state, batch, step).lower(
                lowering_platforms=(platform,) if platform else None
            )

    def initial_state(self, parameters: Parameters | None = None) -> TrainState:
        """Born sharded: no device ever holds more than its part."""
        if parameters is None and self.mesh.size == 1:
            # One operation at a time compiles once for each shape, and not once for each parameter.
            parameters = jax.device_put(self.blueprint.initial_parameters(), self._state_shardings.parameters)
        elif parameters is None:
            parameters = jax.jit(self.blueprint.initial_parameters, out_shardings=self._state_shardings.parameters)()
        return jax.jit(self._around, out_shardings=self._state_shardings, donate_argnums=0)(parameters)

    def load_batch(self, loader: Loader, step: int) -> Batch:
        """Reads only the rows that this process's devices hold."""
        rows = np.arange(self.config.rows + self.empty_rows).reshape(self.batch_shape[:2])
        indices = self._by_rows.addressable_devices_indices_map(self.batch_shape).values()
        mine = rows[:, np.unique(np.concatenate([rows[0, index[1]] for index in indices if index]))]

        def place(local: np.ndarray) -> Array:
            return jax.make_array_from_process_local_data(
                self._by_rows, local.reshape(*mine.shape, -1), self.batch_shape
            )

        return jax.tree.map(place, loader.batch(step, mine.ravel()))

    def _around(self, parameters: Parameters) -> TrainState:
        ema = optax.tree.zeros_like(parameters) if self.config.optimizer.ema_decay else None
        return TrainState(parameters, self.optimizer.init(parameters), ema)

    def _abstract_state(self) -> TrainState:
        """Whatever is kept for a parameter is sharded like that parameter."""
        parameters = self.blueprint.abstract_parameters(self.mesh)

        def shard(path: tuple[Any, ...], array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            twin = parameters.get(getattr(path[-1], "key", ""))
            return jax.ShapeDtypeStruct(
                array.shape, array.dtype, sharding=self._whole if twin is None else twin.sharding
            )

        return jax.tree.map_with_path(shard, jax.eval_shape(self._around, parameters))
