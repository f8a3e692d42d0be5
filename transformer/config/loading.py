"""Finds a config file, runs it, and applies overrides."""

import ast
import dataclasses
import inspect
import os
import runpy
import traceback
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from transformer import imports
from transformer.config import fields
from transformer.config.schema import RUNNING_TEXT, Config, SweepConfig
from transformer.errors import UserError, suggest

_WITH_OPTIONS = ("model", "data", "train", "optimizer")


def blank_config() -> ConfigDict:
    """Every key, at its default or None. It is locked, so a misspelt key fails where it is set."""

    def blank(cls: Any) -> ConfigDict:
        values = ConfigDict(type_safe=False)
        for name, hint in fields.field_types(cls).items():
            values[name] = blank(hint) if dataclasses.is_dataclass(hint) else fields.defaults(cls).get(name)
        return values

    config = blank(Config)
    config.sweep = blank(SweepConfig)
    config.sweep.trials = []
    config.lock()
    for group in _WITH_OPTIONS:
        config[group].options = ConfigDict(type_safe=False)
    return config


def shipped_configs() -> dict[str, Path]:
    files = sorted(Path(str(file)) for file in resources.files("transformer.configs").iterdir())
    return {file.stem: file for file in files if file.suffix == ".py" and file.stem != "__init__"}


def run_config_file(name: str) -> ConfigDict:
    """The config with a shipped name or at a path, with an optional `:variant`."""
    path, variant = find_config(name)
    try:
        with imports.allowing(imports.neighbours(path)):
            get_config = runpy.run_path(str(path)).get("get_config")
            if get_config is None:
                raise UserError(f"{path} is not a config: it must define get_config(), which returns a ConfigDict.")
            if variant and not inspect.signature(get_config).parameters:
                raise UserError(f"The config {path.stem} has no variants. Leave out ':{variant}'.")
            config = get_config(variant) if variant else get_config()
    except UserError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{place}: {type(error).__name__}: {error}") from error
    if not isinstance(config, ConfigDict):
        raise UserError(f"get_config() in {path} returned {type(config).__name__}. It must return a ConfigDict.")
    return config


def config_flags(name: str, overrides: Mapping[str, str], trust_code: bool) -> list[str]:
    """The flags that give another process the same config."""
    flags = [f"--config={name}", *(f"--config.{key}={value}" for key, value in overrides.items())]
    return [*flags, "--trust_code"] if trust_code else flags


def choose_variant(variant: str, *known: str) -> str:
    """For config files: the variant if it is known, and the first known one if none was asked for."""
    if variant and variant not in known:
        raise UserError(f"This config has no variant {variant!r}. {suggest(variant, known)}")
    return variant or known[0]


def find_config(name: str) -> tuple[Path, str]:
    """The file and the variant."""
    shipped = shipped_configs()
    stem, _, variant = name.rpartition(":")
    for candidate, chosen in ((name, ""), (stem, variant)):
        path = shipped.get(candidate, Path(os.path.expanduser(candidate)))
        if path.is_file():
            return path, chosen
    raise UserError(
        f"{stem or name!r} is neither a file, a workdir nor a shipped config. {suggest(stem or name, shipped)}"
    )


def override(config: ConfigDict, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        _set(config, key, value)
    if values.get("data.source_language") and (task := str(config.data.get("task")).lower()) in RUNNING_TEXT:
        raise UserError(
            f"data.task={task} reads no source, so data.source_language would be ignored. "
            "To train on pairs, set data.task=seq2seq."
        )


def _set(config: ConfigDict, key: str, value: Any) -> None:
    group, _, option = key.partition(".options.")
    if option and group in _WITH_OPTIONS:
        config[group].options = dict(config[group].get("options", {})) | {option: _literal(value)}
        return
    groups = fields.field_types(Config) | {"sweep": SweepConfig}
    hints = {"seed": groups.pop("seed")}
    hints |= {f"{name}.{field}": hint for name in groups for field, hint in fields.field_types(groups[name]).items()}
    if key == "sweep.trials":
        raise UserError("sweep.trials can be set only in a config file. To run some of them, use --trial.")
    if key not in hints:
        elsewhere = [known for known in hints if known.split(".")[-1] == key.split(".")[-1]]
        siblings = [known for known in hints if known.split(".")[0] == key.split(".")[0]]
        advice = f"Did you mean {' or '.join(elsewhere)}?" if elsewhere else suggest(key, siblings or hints)
        raise UserError(f"Unknown key {key}. {advice}")
    group, _, name = key.rpartition(".")
    unsets = value is None or (value == "None" and hints[key] is not str)
    (config[group] if group else config)[name] = None if unsets else fields.convert(hints[key], value, key)


def _literal(value: Any) -> Any:
    """An option has no declared type, so its text means what it would mean in Python, or else itself."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (SyntaxError, TypeError, ValueError):
        return value
