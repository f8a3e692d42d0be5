"""Imports a researcher's attention or layer, named in the config as module:name."""

import importlib
import os
import sys

from flax import nnx

from transformer.errors import UserError


def import_module_class(reference: str) -> type:
    module_name, _, name = reference.partition(":")
    # An installed command, unlike `python -m`, does not look in the current directory.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    try:
        found = getattr(importlib.import_module(module_name), name, None)
    except ImportError as error:
        raise UserError(
            f"Cannot import {reference}: {error}. The module must be in the current directory or on PYTHONPATH."
        ) from error
    if not (isinstance(found, type) and issubclass(found, nnx.Module)):
        raise UserError(f"Cannot use {reference}: {module_name} must define {name} as a subclass of flax.nnx.Module.")
    return found
