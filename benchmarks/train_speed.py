"""Training speed beside PyTorch, in real target tokens a second. It needs torch, and uses a GPU if there is one.

python benchmarks/train_speed.py small|base [eager] [KEY=VALUE ...]

`eager` leaves out `torch.compile`, which takes minutes to warm up.
"""

import functools
import itertools
import sys
from collections.abc import Iterator

from measuring import alternate, matrix_products, report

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


def ours(config: Config, steps: int) -> Iterator[float]:
    """The loader and the step that `transformer train` runs."""
    import numpy as np

    from transformer.data.loader import Loader, prefetch
    from transformer.data.prepare import prepare
    from transformer.runs.run_config import given_tokenizer
    from transformer.runs.weights import parent_weights
    from transformer.sharding.mesh import make_mesh
    from transformer.training.memory import compile_if_it_fits
    from transformer.training.step import TrainStep

    transformer.tune_process()
    data = prepare(config, given_tokenizer(config))
    step = TrainStep(config, data.tokenizer.size, make_mesh(config))
    update = compile_if_it_fits(step)
    state = step.state.initial(parent_weights(config, data.tokenizer, step.mesh) if config.train.init_from else {})
    loader = Loader.of(data.variants, config)
    batches = enumerate(prefetch(functools.partial(step.batches.load, loader), itertools.count(1)), 1)
    while True:
        tokens, late = 0, 0
        for number, batch in itertools.islice(batches, steps):
            state, metrics = update(state, batch, np.int32(number))
            tokens, late = tokens + int(late), metrics["tokens"]  # Read a step late, as the loop does.
        assert np.isfinite(metrics["parameter_norm"])
        yield tokens + int(late)


def pytorch(config: Config, steps: int, compiled: bool = False, t5_folder: str | None = None) -> Iterator[float]:
    from pytorch_peer import train

    return train(config, steps, compiled, t5_folder)


def flops_a_token(config: Config) -> float:
    """Every contender is credited with this much work for a real token."""
    from transformer.sharding.mesh import local_mesh
    from transformer.training.flops import step_flops
    from transformer.training.step import TrainStep

    return step_flops(TrainStep(config, config.data.vocab_size, local_mesh())) / config.padded_tokens


def main(shape: str, *settings: str) -> None:
    import torch

    on_gpu = torch.cuda.is_available()
    overrides = COMMON | {f"model.{key}": value for key, value in SHAPES[shape].items()}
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
