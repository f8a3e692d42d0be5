"""Training speed beside PyTorch, in real target tokens a second. It needs torch, and uses a GPU if there is one.

python benchmarks/train_speed.py small|base [eager] [KEY=VALUE ...]

`eager` leaves out `torch.compile`, which takes minutes to warm up.
"""

import functools
import itertools
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from measuring import alternate, in_a_new_process, matrix_products, report
from ml_collections import ConfigDict

import transformer
from transformer.config.resolving import resolve
from transformer.config.schema import Config

ROUNDS = 9
SHAPES = {
    "small": {"num_encoder_layers": 4, "num_decoder_layers": 4, "d_model": 128, "d_ff": 256, "num_heads": 4},
    "base": {"num_encoder_layers": 6, "num_decoder_layers": 6, "d_model": 512, "d_ff": 2048, "num_heads": 8},
}
COMMON = {
    "data.vocab_size": 8000,
    "model.norm": "post",
    "optimizer.name": "adam",
    "optimizer.weight_decay": 0,
    "optimizer.learning_rate": 1e-4,
}
ON_A_GPU = {"train.batch_tokens": 25_000, "model.dtype": "bfloat16"}


def settings_of(shape: str) -> dict[str, object]:
    return COMMON | {f"model.{key}": value for key, value in SHAPES[shape].items()}


def _fitted(config: ConfigDict) -> Config:
    from transformer.training.fitting import fitted

    return fitted(config)


def _peak_speed(config: Config) -> float | None:
    from transformer.training import flops

    step, _ = _step_and_data(config)
    return flops.peak_speed(step, flops.step_flops(step))


fitted, peak_speed = in_a_new_process(_fitted), in_a_new_process(_peak_speed)


def _step_and_data(config: Config) -> tuple[Any, Any]:
    from transformer.runs.workdir import Workdir
    from transformer.sharding.mesh import make_mesh
    from transformer.training.inputs import training_data
    from transformer.training.step import TrainStep

    with tempfile.TemporaryDirectory() as empty:
        data = training_data(config, Workdir(empty))
    return TrainStep(config, data.tokenizer.size, make_mesh(config), fields=data.fields), data


def ours(config: Config, steps: int) -> Iterator[float]:
    """The loader and the step that `transformer train` runs."""
    import numpy as np

    from transformer.data.loader import prefetch
    from transformer.runs.weights import parent_weights
    from transformer.training.memory import compile_if_it_fits

    transformer.tune_process()
    step, data = _step_and_data(config)
    update = compile_if_it_fits(step)
    state = step.state.initial(parent_weights(config, data.tokenizer, step.mesh) if config.train.init_from else {})
    loader = data.loader(config, ())
    batches = enumerate(prefetch(functools.partial(step.batches.load, loader), itertools.count(1)), 1)
    while True:
        tokens, late = 0, 0
        for number, batch in itertools.islice(batches, steps):
            state, metrics = update(state, batch, np.int32(number))
            tokens, late = tokens + int(late), metrics["tokens"]  # Read a step late, as the loop does.
        assert np.isfinite(metrics["parameter_norm"])
        yield tokens + int(late)


def pytorch(config: Config, steps: int, compiled: bool = False, folder: str = "") -> Iterator[float]:
    from pytorch_peer import train

    return train(config, steps, compiled, folder)


def flops_a_token(config: Config) -> float:
    """Every contender is credited with this much work for a real token."""
    from transformer.sharding.mesh import local_mesh
    from transformer.training.flops import step_flops
    from transformer.training.step import TrainStep

    return step_flops(TrainStep(config, config.data.vocab_size, local_mesh())) / config.padded_tokens


def main(shape: str, *settings: str) -> None:
    import torch

    on_gpu = torch.cuda.is_available()
    overrides = settings_of(shape)
    overrides |= ON_A_GPU if on_gpu else {"model.dtype": "float32"}
    overrides |= dict(one.split("=", 1) for one in settings if one != "eager")
    config = resolve(transformer.load_config("table3:multi30k", overrides))
    steps = 50 if on_gpu else 8 if shape == "small" else 1
    contenders = {
        "ours": functools.partial(ours, config, steps),
        "PyTorch, eager": functools.partial(pytorch, config, steps),
        "PyTorch, compiled": functools.partial(pytorch, config, steps, compiled=True),
        "limit": functools.partial(matrix_products, config.model.dtype),
    }
    if "eager" in settings:
        del contenders["PyTorch, compiled"]
    print(f"{shape} in {config.model.dtype}.", file=sys.stderr)
    report(alternate(contenders, ROUNDS), flops_a_token(config))


if __name__ == "__main__":
    main(*sys.argv[1:])
