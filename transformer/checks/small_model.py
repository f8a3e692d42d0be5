"""Whole steps, a resume and a search, by a small model on the toy corpus."""

import functools
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from transformer.checks.kernels import Verdict, relative_error, worst_error
from transformer.config.resolving import resolve
from transformer.data.batch import Example, Examples
from transformer.data.loader import Loader
from transformer.data.prepare import prepare
from transformer.inference import scoring
from transformer.inference.ensemble import Ensemble
from transformer.inference.requests import Request
from transformer.inference.scheduler import search
from transformer.model.state import ModelDef
from transformer.runs.checkpoints import Checkpoints
from transformer.runs.configs import load_config
from transformer.runs.workdir import Workdir
from transformer.sharding import processes
from transformer.sharding.mesh import data_parallel_mesh, make_mesh
from transformer.training.run import train
from transformer.training.step import TrainStep

# Heads of 64 in rows of 128, which the fused kernels accept.
_SETTINGS = {
    "model.num_encoder_layers": 1,
    "model.num_decoder_layers": 1,
    "model.d_model": 128,
    "model.num_heads": 2,
    "model.dropout": 0.1,
    "data.train": "toy:test",
    "data.valid": "",
    "data.test": "",
    "data.vocab_size": 400,
    "data.row_length": 128,
    "train.steps": 6,
    "train.checkpoint_every": 3,
    "optimizer.name": "adam",
    "optimizer.learning_rate": 1e-3,
    "optimizer.schedule": "constant",
    "optimizer.warmup_steps": 0,
    "decode.max_extra_length": 8,
}
_SAME_SUMS_IN_ANOTHER_ORDER = {"float32": 1e-3, "bfloat16": 0.1}


class SmallModel:
    def __init__(self, dtype: str, cache: Path) -> None:
        self.dtype = dtype
        rows = max(8, jax.device_count())
        self._settings = _SETTINGS | {"model.dtype": dtype, "data.cache": cache, "train.batch_tokens": 128 * rows}
        self.config = resolve(self._config_dict())
        self._data = prepare(self.config)
        self._alone = functools.cache(functools.partial(self._step, data_parallel_mesh(jax.local_devices()[:1])))

    @property
    def finest_mesh(self) -> dict[str, int]:
        """With as many of the three axes as these devices allow."""
        tensor = math.gcd(jax.device_count(), 2)
        return {"mesh.tensor": tensor, "mesh.fsdp": math.gcd(jax.device_count() // tensor, 2)}

    def bfloat16_step(self) -> Verdict:
        return Verdict(worst_error(self._alone("bfloat16"), self._alone("float32")), 0.1)

    def sharded_step(self, axes: dict[str, int]) -> Verdict:
        config = resolve(self._config_dict(axes))
        sharded = self._step(make_mesh(config), self.dtype)
        return Verdict(worst_error(sharded, self._alone(self.dtype)), _SAME_SUMS_IN_ANOTHER_ORDER[self.dtype])

    def resume(self, folder: epath.Path) -> Verdict:
        """Trains, loses the last checkpoint, and trains again. The weights must move as they did."""
        workdir, middle, last = Workdir(folder), self.config.train.checkpoint_every, self.config.train.steps
        checkpoints = Checkpoints(workdir, self.config, self._data.tokenizer)
        abstract = {"parameters": self._model_def.abstract_parameters(make_mesh(self.config))}

        def movement() -> Any:
            train(self._config_dict(), folder)
            before, after = (_on_this_host(checkpoints.restore(step, abstract)) for step in (middle, last))
            return jax.tree.map(np.subtract, after, before)

        unbroken = movement()
        processes.wait_for_all()
        if processes.is_leader():
            checkpoints.folder(last).rmtree()
        processes.wait_for_all()
        return Verdict(relative_error(movement(), unbroken), _SAME_SUMS_IN_ANOTHER_ORDER[self.dtype])

    def cached_decoding(self) -> Verdict:
        """What beam search finds with the cache, scored again in one pass without it."""
        tokenizer, model_def, rng = self._data.tokenizer, self._model_def, np.random.default_rng(0)
        weights = jax.jit(lambda: model_def.initial(model_def.graph.parameters))()
        ensemble = Ensemble.of([(model_def.graph, weights)], self.config.data.max_length).in_dtype(self.dtype)
        sources = [[*rng.integers(2, tokenizer.size, length).tolist(), tokenizer.eos] for length in range(2, 14)]
        requests = [Request(source, tokenizer.start, [], len(source) + 8, line) for line, source in enumerate(sources)]
        found = [best for (best,) in search(ensemble, tokenizer, requests, self.config.decode, (), 1, lambda _: None)]
        pairs = Examples.of(list(map(Example, sources, [best.tokens for best in found])), tokenizer.start)
        error = relative_error([best.log_probability for best in found], scoring.log_probabilities(ensemble, pairs))
        return Verdict(error, {"float32": 1e-4, "bfloat16": 2e-2}[self.dtype])

    @property
    def _model_def(self) -> ModelDef:
        return ModelDef.of(self.config, self._data.tokenizer.size)

    def _config_dict(self, changes: dict[str, Any] | None = None) -> ConfigDict:
        return load_config("quickstart", self._settings | (changes or {}))

    def _step(self, mesh: Mesh, dtype: str) -> tuple[Any, Any]:
        """The first step's loss, and Adam's first moment, which is a tenth of the gradient."""
        config, data = resolve(self._config_dict({"model.dtype": dtype})), self._data
        step = TrainStep(config, data.tokenizer.size, mesh)
        loader = Loader.of(data.variants, config)
        state, metrics = step.lower().compile()(step.state.initial(), step.batches.load(loader, 1), np.int32(1))
        return _on_this_host((metrics["loss"], optax.tree.get(state.optimizer, "mu")))


def _on_this_host(arrays: Any) -> Any:
    whole = NamedSharding(jax.tree.leaves(arrays)[0].sharding.mesh, PartitionSpec())
    return jax.tree.map(lambda array: np.asarray(array.addressable_data(0)), jax.device_put(arrays, whole))
