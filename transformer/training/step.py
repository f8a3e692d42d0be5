"""The training step: one donated `jax.jit` over the mesh, compiled once."""

import collections
import contextlib
import dataclasses
import functools
import importlib
import math
from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Int

from transformer import plugins
from transformer.config.fields import values_of
from transformer.config.schema import Config
from transformer.data.batch import Batch, RowLengths
from transformer.errors import UserError
from transformer.kernels.fused_attention import Kernel, blockwise, choose_kernel
from transformer.kernels.matmul import cpu_linear, products_in
from transformer.kernels.targets import Targets
from transformer.model import behaviour
from transformer.model.attention import DotProductAttention
from transformer.model.blocks import Dropout, Linear
from transformer.model.sown import ignoring_sown, with_sown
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
from transformer.training.objectives.log_probabilities import log_probabilities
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


Batches = tuple[Batch, ...]  # The model's, and then the same examples for each teacher, or with their rejected targets.
REWARD_FIELDS = ("reward", "group_mean", "group_deviation")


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
        self.config, self.mesh, self.device = config, mesh, device or mesh.devices.flat[0]
        self.fields = fields = REWARD_FIELDS if config.train.reward else fields
        self._is_simulated = is_simulated
        dtype, teachers = compute_dtype(config.model.dtype, self.device), teachers_of(config)
        self.model_def = ModelDef.of(config, vocab_size, dtype=dtype)
        self.teachers = [ModelDef.of(one.config, vocab_size, dtype=dtype, lora_rank=0) for one in teachers]
        self.companion_rows = [one.row_lengths(config) for one in teachers]
        self.companion_rows += [config.row_lengths] * (config.data.task == "preference")
        self.fused_kernel = self._fused_kernel(self.model_def, config.row_lengths)
        self._objective = _objective_of(config)
        self._extras = plugins.extras_of(self._objective) if self._objective else []
        self.scans = _scans(config, self.device)
        optimizer, keeps_reference = self._optimizer(None)[0], "reference" in self._extras
        self.state = StateLayout(config, self.model_def, optimizer, self.teachers, mesh, self.scans, keeps_reference)
        self.batches = BatchLayout(config, mesh, self.companion_rows, fields or ())
        self.traced: jax.stages.Traced | None = None  # By `lower`.

    def gradients(self, state: TrainState, batches: Batches, step: Int[Array, ""]) -> tuple[Arrays, Metrics, Arrays]:
        """With the metrics, and the buffers as the passes leave them."""
        weight = None if self._objective else batches[0].weights.sum()
        forward = functools.partial(self._forward, state, batches, step)
        return accumulate(forward, state.trained, state.buffers, self._microbatches(batches), weight)

    def measure(self, state: TrainState, batches: Batches) -> Loss:
        """The objective's sums over a batch, without dropout."""

        def of_microbatch(index: Array) -> Any:
            model = self._with_kernel(self._model(state.trained | state.frozen | state.buffers), self.fused_kernel)
            own = jax.tree.map(lambda x: x[index], batches)
            total, weight, metrics = ignoring_sown(functools.partial(self._loss, state, own), model)
            return total, weight, dict(metrics)

        with self._tracing():
            return Loss(*jax.tree.map(jnp.sum, jax.lax.map(of_microbatch, jnp.arange(self.batches.shape[0]))))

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
        if self.config.train.reward:
            metrics["microbatches"] = jnp.asarray(self._microbatches(batches))
        if self.config.train.diagnostics:
            model, batch = self.model_def.merge(state.parameters | state.buffers), batches[0]
            metrics |= diagnostics.of_activations(model, jax.tree.map(lambda x: x[0], batch))
            metrics |= diagnostics.of_updates(gradients, changes, state.trained)
        return state._replace(trained=trained, buffers=buffers, optimizer=optimizer, ema=ema), metrics

    def lower(self, platform: str | None = None) -> jax.stages.Lowered:
        """Needs only shapes, so it also serves devices that are not there."""
        self.require_right_shapes()
        with self._tracing():
            self.traced = self._trace(platform)
            return self.traced.lower(lowering_platforms=(platform,) if platform else None)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh), products_in(self.model_def.config.dtype):
            yield

    def _microbatches(self, batches: Batches) -> int | Array:
        """Samples fill only the first ones."""
        if self.config.train.reward:
            return batches[0].target.segments.any(axis=(1, 2)).sum()
        return self.config.train.microbatches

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
        model = self._model(trained | state.frozen | buffers, key, index)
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

    def _model(self, arrays: Arrays, key: Array | None = None, microbatch: ArrayLike = 0) -> Transformer:
        if self.scans:
            model = merge_stacked(self.model_def, arrays, jax.random.key(0) if key is None else key)
        else:
            model = self.model_def.merge(arrays, key, microbatch)
        # A researcher's code may differentiate in forward mode, which this form cannot.
        if self.device.platform == "cpu" and self.mesh.size == 1 and not self.config.training_plugins:
            model.set_attributes(Linear, multiply=cpu_linear)
        return model

    def _reference(self, state: TrainState, batch: Batch, temperature: float = 1.0) -> Array:
        """The log-probabilities that the model gave when training began."""
        model = self._model(state.frozen | state.buffers | (state.reference or {}))
        measure = functools.partial(log_probabilities, batch=batch, temperature=temperature)
        return ignoring_sown(measure, self._with_kernel(model, self.fused_kernel))

    def _loss(self, state: TrainState, batches: Batches, model: Transformer) -> Loss:
        train, (batch, *companions) = self.config.train, batches
        if self._objective:
            if self.fields is None:
                batch = batch._replace(fields=collections.defaultdict(lambda: batches[0].weights))
            options = train.options | (values_of(train.sampling) if train.reward else {})
            rejected = companions and companions[0]._replace(source=batch.source)  # So that it is encoded once.
            extras = {"reference": functools.partial(self._reference, state), "rejected": rejected}
            asked = {name: extras[name] for name in self._extras}
            return checked(self._objective(model, batch, MappingProxyType(options), **asked), train.objective)
        targets = Targets(batch.labels.ravel(), train.label_smoothing)
        if self.teachers:
            kernels = map(self._fused_kernel, self.teachers, self.companion_rows)
            teachers = map(self._with_kernel, map(ModelDef.merge, self.teachers, state.teachers), kernels)
            targets = distillation.taught(
                targets, batch, list(zip(teachers, companions, strict=True)), train.teacher_weight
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


def _objective_of(config: Config) -> Any:
    """None for the built-in cross-entropy."""
    if not plugins.is_plugin(name := config.train.objective):
        return name and importlib.import_module(f"transformer.training.objectives.{name}").objective
    objective = plugins.load("train.objective", name)
    if ("rejected" in plugins.extras_of(objective)) != (config.data.task == "preference"):
        raise UserError(
            f"data.task=preference goes with an objective that has a parameter `rejected`. {name} has only one of them."
        )
    return objective


def _scans(config: Config, device: Any) -> bool:
    """A researcher's module or objective may tell the layers apart. On a CPU, the loop makes a step slower."""
    model = config.model
    if model.scan != "auto":
        return model.scan
    depth = max(model.num_encoder_layers, model.num_decoder_layers)
    is_deep = depth >= (_DEEP_FOR_A_CPU if device.platform == "cpu" else _DEEP)
    return is_deep and model.has_identical_layers and not plugins.is_plugin(config.train.objective)
