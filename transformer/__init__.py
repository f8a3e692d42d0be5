"""The Transformer of "Attention Is All You Need" in JAX and Flax.

The names in `__all__` are the public interface. They load on first use, so importing the package is instant.
"""

import importlib

_HOMES = {
    "Interrupted": "errors",
    "RunError": "errors",
    "UserError": "errors",
    "ModelConfig": "config.schema",
    "load_config": "runs.configs",
    "grid": "config.trials",
    "trial": "config.trials",
    "zipped": "config.trials",
    "random_search": "config.trials",
    "Mask": "model.masks",
    "scaled_dot_product_attention": "model.attention",
    "DecoderLayer": "model.layers",
    "EncoderLayer": "model.layers",
    "FeedForward": "model.layers",
    "MixtureOfExperts": "model.experts",
    "Residual": "model.layers",
    "MultiHeadAttention": "model.attention",
    "Transformer": "model.transformer",
    "Batch": "data.batch",
    "Example": "data.batch",
    "Sequences": "data.batch",
    "AuxiliaryLoss": "model.sown",
    "Metric": "model.sown",
    "Loss": "training.objectives.loss",
    "cross_entropy": "training.objectives.cross_entropy",
    "log_probabilities": "training.objectives.log_probabilities",
    "sum_by_example": "training.objectives.log_probabilities",
    "load_metric": "evaluation.metrics",
    "tune_process": "sharding.runtime",
    "load": "inference.loading",
    "import_model": "pretrained.importing",
    "train": "training.run",
    "sweep": "experiments.sweeping",
    "compare": "experiments.comparing",
    "reproduce": "experiments.reproducing",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'transformer' has no attribute {name!r}")
    return getattr(importlib.import_module(f"transformer.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
