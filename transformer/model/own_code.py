"""Imports a researcher's attention or layer, named in the config as module:name."""

import importlib.util
import os
import sys
from pathlib import Path

from flax import nnx

from transformer.errors import UserError

_WHERE = "The module must be in the current directory or on PYTHONPATH."


def require_module(reference: str) -> Path:
    """The file or folder of the module's top-level package, found without running it."""
    # An installed command, unlike `python -m`, does not look in the current directory.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    top = reference.partition(":")[0].partition(".")[0]
    if top in sys.modules and getattr(sys.modules[top], "__spec__", None) is None:  # Such as a notebook's __main__.
        return Path(top)
    if (spec := importlib.util.find_spec(top) if top else None) is None:
        raise UserError(f"Cannot import {reference}: No module named {top!r}. {_WHERE}")
    return Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))


def import_module_class(reference: str) -> type:
    require_module(reference)
    module_name, _, name = reference.partition(":")
    try:
        found = getattr(importlib.import_module(module_name), name, None)
    except ImportError as error:
        raise UserError(f"Cannot import {reference}: {error}. {_WHERE}") from error
    if not (isinstance(found, type) and issubclass(found, nnx.Module)):
        raise UserError(f"Cannot use {reference}: {module_name} must define {name} as a subclass of flax.nnx.Module.")
    return found
