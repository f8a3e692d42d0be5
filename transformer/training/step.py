"""The training step: one donated `jax.jit` over the mesh, compiled once."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Int

from transformer import plugins
from transformer.config.schema import Config
from transformer.data.batch import Batch, RowLengths
from transformer.kernels.fused_attention import Kernel, blockwise, choose_kernel
from transformer.kernels.matmul import products_in
from transformer.kernels.targets import Targets
from transformer.model import behaviour
from transformer.model.attention import DotProductAttention
from transformer.model.blocks import Dropout
from transformer.model.sown import with_sown
from transformer.model.stacked import merge_stacked
from transformer.model.state import Arrays, ModelDef, buffers_like
from transformer.model.transformer import Stack, Transformer
from transformer.runs.teachers import teachers_of
from transformer.sharding.devices import compute_dtype, loss_chunk
from transformer.training import diagnostics
from transformer.training.batches import BatchLayout
from transformer.training.gradients import Metrics, Pass, accumulate
from transformer.training.hyperparameters import hyperparameters_of, set_dropout_rates
from transformer.training.objectives import cross_entropy, distillation
from transformer.training.objectives.loss import Loss, checked
from transformer.training.optimizer import make_optimizer, make_schedule, moving_average
from transformer.training.state import StateLayout, TrainState

_DROPOUT_STREAM = 0x7FFFFFFF  # Apart from the keys that NNX derives from the same seed for initial weights.
# A CPU's default order is 5% quicker, but holds all layers' scores or recomputed activations at once.
_FRUGAL_ORDER = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
_LONG_ROW = 256
NOT_THE_MODEL = "optimizer"  # The scope whose arithmetic is not counted.
# What the forward pass stores, for each value of train.remat.
_POLICIES = {
    False: None,
    "dots": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    True: jax.checkpoint_policies.nothing_saveable,
}
_DEEP, _DEEP_FOR_A_CPU = 8, 16  # Layers in a stack.


Batches = tuple[Batch, ...]  # The model's, and then the same examples for each teacher.


class TrainStep:
    """An abstract mesh has no devices, so it comes with a `device` to tune for. So does one of simulated devices.

    `fields` are those that the task adds to a batch. Without the data they are not known, and any name is served.
    """

    def __init__(
        self,
        config: Config,
        vocab_size: int,
        mesh: Mesh,
        device: Any = None,
        fields: Sequence[str] | None = None,
        is_simulated: bool = False,
    ) -> None:
        self.config, self.mesh, self.device, self.fields = config, mesh, device or mesh.devices.flat[0], fields
        self._is_simulated = is_simulated
        dtype, teachers = compute_dtype(config.model.dtype, self.device), teachers_of(config)
        self.model_def = ModelDef.of(config, vocab_size, dtype=dtype)
        self.teachers = [ModelDef.of(one.config, vocab_size, dtype=dtype, lora_rank=0) for one in teachers]
        self.teacher_rows = [one.row_lengths(config) for one in teachers]
        self.fused_kernel = self._fused_kernel(self.model_def, config.row_lengths)
        self._own_objective = config.train.objective and plugins.load("train.objective", config.train.objective)
        self.scans = _scans(config, self.device)
        self.state = StateLayout(config, self.model_def, self._optimizer(None)[0], self.teachers, mesh, self.scans)
        self.batches = BatchLayout(config, mesh, self.teacher_rows, fields or ())
        self.traced: jax.stages.Traced | None = None  # By `lower`.

    def gradients(self, state: TrainState, batches: Batches, step: Int[Array, ""]) -> tuple[Arrays, Metrics, Arrays]:
        """With the metrics, and the buffers as the passes leave them."""
        weight = None if self._own_objective else batches[0].weights.sum()
        forward = functools.partial(self._forward, state, batches, step)
        return accumulate(forward, state.trained, state.buffers, self.config.train.microbatches, weight)

    def update(self, state: TrainState, batches: Batches, step: Int[Array, ""]) -> tuple[TrainState, Metrics]:
        """`step` counts from 1."""
        gradients, metrics, buffers = self.gradients(state, batches, step)
        gradients = self.state.without_frozen_rows(gradients)
        rule, schedule = self._optimizer(state.hyperparameters)
        with jax.named_scope(NOT_THE_MODEL):
            changes, optimizer = rule.update(gradients, state.optimizer, state.trained, value=metrics["loss"])
        changes = self.state.with_quick_new_rows(self.state.without_frozen_rows(changes), state.trained)
        trained: Any = optax.apply_updates(state.trained, changes)
        ema = state.ema and moving_average(state.ema, trained, self.config.optimizer.ema_decay, step)
        metrics |= {
            "learning_rate": jnp.asarray(schedule(step - 1)),
            "gradient_norm": optax.tree.norm(gradients),
            "parameter_norm": optax.tree.norm(trained),
            "tokens": batches[0].target.is_target.sum(),
        }
        if self.config.train.diagnostics:
            model, batch = self.model_def.merge(state.parameters | state.buffers), batches[0]
            metrics |= diagnostics.of_activations(model, jax.tree.map(lambda x: x[0], batch))
            metrics |= diagnostics.of_updates(gradients, changes, state.trained)
        return state._replace(trained=trained, buffers=buffers, optimizer=optimizer, ema=ema), metrics

    def lower(self, platform: str | None = None) -> jax.stages.Lowered:
        """Needs only shapes, so it also serves devices that are not there."""
        self.require_right_shapes()
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh), products_in(self.model_def.config.dtype):
            self.traced = self._trace(platform)
            return self.traced.lower(lowering_platforms=(platform,) if platform else None)

    def _trace(self, platform: str | None) -> jax.stages.Traced:
        whole = NamedSharding(self.mesh, PartitionSpec())
        state, step = self.state.abstract, jax.ShapeDtypeStruct((), jnp.int32, sharding=whole)
        is_large = self.config.train.remat or max(self.config.row_lengths) >= _LONG_ROW
        is_frugal = self._is_simulated or (is_large and (platform or self.device.platform) == "cpu")
        shardings, options = (self.state.shardings, whole), _FRUGAL_ORDER if is_frugal else None
        jitted = jax.jit(self.update, out_shardings=shardings, donate_argnums=0, compiler_options=options)
        return jitted.trace(state, self.batches.abstract, step)

    def require_right_shapes(self) -> None:
        if self.config.model.plugins:
            abstract, row_lengths = self.state.abstract, self.config.row_lengths
            shapes = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), abstract.parameters | abstract.buffers
            )
            jax.eval_shape(
                lambda arrays: behaviour.require_right_shapes(self.model_def.merge(arrays), row_lengths), shapes
            )

    def _optimizer(self, given: Arrays | None) -> tuple[optax.GradientTransformationExtraArgs, optax.Schedule]:
        """With the step's arguments in the place of the config's numbers, where our own code reads those."""
        config: Any = self.config.optimizer
        if given and not any(map(plugins.is_plugin, (config.name, config.schedule))):
            decay = config.weight_decay if config.name == "adafactor" else given["weight_decay"]
            config = dataclasses.replace(config, learning_rate=given["learning_rate"], weight_decay=decay)
        schedule = make_schedule(config)
        return make_optimizer(config, schedule, self.config.model.widening), schedule

    def _forward(
        self, state: TrainState, batches: Batches, step: Array, trained: Arrays, buffers: Arrays, index: ArrayLike
    ) -> Pass:
        numbers = state.hyperparameters or hyperparameters_of(self.config)
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(numbers["seed"]), _DROPOUT_STREAM), step)
        arrays = trained | state.frozen | buffers
        model = merge_stacked(self.model_def, arrays, key) if self.scans else self.model_def.merge(arrays, key, index)
        model.train()
        if not self.config.model.plugins:  # A researcher's module may compute with a rate in Python.
            set_dropout_rates(model, self.config, numbers)
        first_row = self.batches.first_row(index) * self.config.train.passes
        model.set_attributes(Dropout, first_row=nnx.data(first_row))
        model.set_attributes(Stack, remat=_POLICIES[self.config.train.remat])
        microbatches = jax.tree.map(lambda x: x[index], batches)
        loss, sown = with_sown(
            functools.partial(self._loss, state, microbatches), self._with_kernel(model, self.fused_kernel)
        )
        return Pass(loss, sown, buffers_like(buffers, model))

    def _loss(self, state: TrainState, batches: Batches, model: Transformer) -> Loss:
        train, (batch, *for_teachers) = self.config.train, batches
        if self._own_objective:
            if self.fields is None:
                batch = batch._replace(fields=collections.defaultdict(lambda: batches[0].weights))
            return checked(self._own_objective(model, batch, MappingProxyType(train.options)), train.objective)
        targets = Targets(batch.labels.ravel(), train.label_smoothing)
        if self.teachers:
            kernels = map(self._fused_kernel, self.teachers, self.teacher_rows)
            teachers = map(self._with_kernel, map(ModelDef.merge, self.teachers, state.teachers), kernels)
            targets = distillation.taught(
                targets, batch, list(zip(teachers, for_teachers, strict=True)), train.teacher_weight
            )
        return cross_entropy.objective(model, batch, targets, train, loss_chunk(self.device, model.head.vocab_size))

    def _fused_kernel(self, model_def: ModelDef, row_lengths: RowLengths) -> Kernel | None:
        kernel = choose_kernel(model_def.config, math.gcd(*row_lengths), self.device)
        return kernel if self.config.train.fused_attention else None

    def _with_kernel(self, model: Transformer, kernel: Kernel | None) -> Transformer:
        """On simulated devices, a kernel that a CPU can compile stands in, and needs about as little memory."""
        if kernel:
            model.set_attributes(DotProductAttention, fused_kernel=blockwise if self._is_simulated else kernel)
        return model


def _scans(config: Config, device: Any) -> bool:
    """A researcher's module or objective may tell the layers apart. On a CPU, the loop makes a step slower."""
    model = config.model
    if model.scan != "auto":
        return model.scan
    depth = max(model.num_encoder_layers, model.num_decoder_layers)
    is_deep = depth >= (_DEEP_FOR_A_CPU if device.platform == "cpu" else _DEEP)
    return is_deep and model.has_identical_layers and not config.train.objective
