"""`transformer.load_config`: a config from a shipped name, a file, or a run's own config.json."""

import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from transformer import storage
from transformer.config.loading import blank_config, override, run_config_file, shipped_configs
from transformer.config.resolving import resolve
from transformer.config.schema import Config
from transformer.errors import UserError
from transformer.runs import code
from transformer.runs.workdir import Workdir

_WORKED_OUT: tuple[str, ...] = ("model.d_k", "model.d_v", "model.max_positions", "data.row_length")
_WORKED_OUT += ("optimizer.learning_rate", "optimizer.decay_steps")


@storage.explaining_denial()
def load_config(
    name: storage.Location, overrides: Mapping[str, Any] | None = None, *, trust_code: bool = False
) -> ConfigDict:
    """`name` may end in `:variant`, and `overrides` go by dotted key. A run that names plugins needs `trust_code`."""
    workdir = run_named(os.fspath(name))
    if workdir is None:
        config = run_config_file(os.fspath(name))
    else:
        saved = workdir.read_config()
        named = " ".join(map(str, (overrides or {}).values()))
        code.require_trust(workdir, [one for one in saved.plugins if one not in named], trust_code)
        config = _as_it_was_stated(saved)
        if str((overrides or {}).get("train.init_from", saved.train.init_from)) != saved.train.init_from:
            config.data.add_pieces = 0  # They were for its own parent's vocabulary.
            override(config, {"train.frozen_dtype": None, "train.base_model": None})
    override(config, overrides or {})
    return config


def run_named(name: str) -> Workdir | None:
    """The run, if `--config` names its folder or its config.json."""
    if name in shipped_configs():
        return None
    path = storage.locate(name)
    if path.name == "config.json":
        return Workdir(path.parent)
    return Workdir(path) if storage.is_remote(name) or path.is_dir() else None


def _as_it_was_stated(saved: Config) -> ConfigDict:
    """Values that follow from others are unset again, so that a change to `train.steps` also moves the schedule."""
    config, values = blank_config(), saved.flat()
    override(config, values)
    for key in _WORKED_OUT + ("data.task",) * saved.data.is_running_text:
        override(config, {key: 0 if key == "model.max_positions" else None})
        try:
            follows = resolve(config).flat()[key] == values[key]
        except UserError:
            follows = False
        if not follows:
            override(config, {key: values[key]})
    return config
