import transformer
from transformer.config.resolving import resolve

TINY = {
    "model.num_encoder_layers": 1,
    "model.num_decoder_layers": 1,
    "model.d_model": 16,
    "model.d_ff": 32,
    "model.num_heads": 2,
    "model.dropout": 0.1,
    "data.valid": "",
    "data.test": "",
    "train.steps": 6,
    "train.batch_tokens": 224,
    "train.log_every": 1,
    "train.checkpoint_every": 2,
    "optimizer.name": "adam",
    "optimizer.schedule": "inverse_sqrt",
    "optimizer.warmup_steps": 10,
    "decode.max_extra_length": 12,
}


def tiny_overrides(**overrides):
    """model__d_ff=8 means model.d_ff=8."""
    return TINY | {key.replace("__", "."): value for key, value in overrides.items()}


def tiny_config(**overrides):
    return transformer.load_config("quickstart", tiny_overrides(**overrides))


def tiny(**overrides):
    return resolve(tiny_config(**overrides))


def tiny_flags(**overrides):
    return ["--config=quickstart", *(f"--config.{key}={value}" for key, value in tiny_overrides(**overrides).items())]


def sweep_file(path, trials, **overrides):
    """A config file with a tiny model. `trials` is Python text."""
    lines = [
        "from transformer import grid, load_config, trial",
        "def get_config():",
        f"    config = load_config('quickstart', {tiny_overrides(**overrides)!r})",
        f"    config.sweep.trials = {trials}",
        "    return config",
    ]
    path.write_text("\n".join(lines))
    return path
