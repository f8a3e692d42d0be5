"""The numbers that are arguments of the step, so that trials that differ only in them share a compiled program."""

from typing import Any

import numpy as np
from flax import nnx

from transformer.config.schema import Config
from transformer.model.blocks import Dropout
from transformer.model.state import Arrays

_RATES = tuple(f"model.{kind}dropout" for kind in ("", "attention_", "activation_", "output_", "token_"))


def hyperparameters_of(config: Config) -> Arrays:
    return {
        "seed": np.asarray(config.seed, np.uint32),
        "learning_rate": np.asarray(config.optimizer.learning_rate, np.float32),
        "weight_decay": np.asarray(config.optimizer.weight_decay, np.float32),
        "dropout": np.asarray(_rates(config) or [0], np.float32),
    }


def without_hyperparameters(config: Config) -> dict[str, Any]:
    """All else that the program may depend on. That includes which dropout rates are 0, and which are equal."""
    values, rates = config.flat(), [0, *_rates(config)]
    values |= {key: rates.index(values[key]) for key in _RATES}
    values["optimizer.weight_decay"] = config.optimizer.name == "adafactor" and config.optimizer.weight_decay
    return values | {"seed": None, "optimizer.learning_rate": None}


def set_dropout_rates(model: nnx.Module, config: Config, hyperparameters: Arrays) -> None:
    rates = _rates(config)
    for _, module in nnx.iter_modules(model) if rates else ():
        if isinstance(module, Dropout) and module.rate in rates:
            module.rate = nnx.data(hyperparameters["dropout"][rates.index(module.rate)])


def _rates(config: Config) -> list[float]:
    values = config.flat()
    return list(dict.fromkeys(values[key] for key in _RATES if values[key]))
