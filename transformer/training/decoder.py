"""The model that is training, as one that decodes."""

import dataclasses

import jax

from transformer.config.schema import Config
from transformer.inference.ensemble import Ensemble
from transformer.inference.live import LiveModel
from transformer.inference.translator import Translator
from transformer.model.lora import without_lora
from transformer.model.state import ModelDef
from transformer.runs.weights import in_float32
from transformer.sharding.devices import compute_dtype
from transformer.sharding.mesh import local_mesh, splits_weights
from transformer.tokenizers.protocol import Tokenizer
from transformer.training.state import TrainState


class Decoder:
    """Keeps one graph of the model, so that decoding is compiled once. The weights stay where they lie on the mesh.

    Merging LoRA makes decoding quicker, but takes a copy of the weights.
    """

    def __init__(self, config: Config, tokenizer: Tokenizer, merges_lora: bool) -> None:
        model_def = ModelDef.of(
            config, tokenizer.size, dtype=compute_dtype(config.decode.dtype, jax.local_devices()[0])
        )
        self._config = dataclasses.replace(config, decode=dataclasses.replace(config.decode, draft=""))
        self._tokenizer = tokenizer
        self._model_def = model_def.without_lora() if merges_lora else model_def

    def __call__(self, state: TrainState) -> Translator:
        weights, model = state.parameters, self._model_def.config
        weights = (weights if model.lora_rank else without_lora(weights, self._config.model.lora_scale)) | state.buffers
        weights = in_float32(weights) if model.dtype == "float32" else weights
        mesh = next(iter(weights.values())).sharding.mesh
        if not splits_weights(mesh):  # Each process then decodes its share, at its own pace.
            mesh, weights = local_mesh(), {name: array.addressable_data(0) for name, array in weights.items()}
        ensemble = Ensemble.of([(self._model_def.graph, weights)], self._config.data.max_length, mesh)
        return Translator(self._config, self._tokenizer, LiveModel(ensemble))
