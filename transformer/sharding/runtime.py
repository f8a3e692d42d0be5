"""Settings of the whole process that make JAX fast, so that a user needs no environment variable."""

import ctypes
import importlib.util
import os
import platform
import threading

import jax
from jax.experimental.compilation_cache import compilation_cache

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # From glibc's malloc.h.
_COMPILED = "~/.cache/transformer/compiled"
_COMPILED_BYTES = 2 * 2**30
_is_tuned = threading.Event()


def tune_process() -> None:
    """What every command does first, and the library leaves to its caller. Call it before JAX computes anything.

    It keeps compiled programs on disk, and has a CPU reuse a step's memory.
    """
    reuse_freed_memory()
    keep_compiled_programs()


def keep_compiled_programs() -> None:
    """Turns on JAX's compilation cache, unless the user has set it up or the home folder cannot be written.

    A job goes without. Only its first process writes the cache, and GPUs hang if one host skips a compilation that the
    others tune together.
    """
    if jax.distributed.is_initialized():
        return
    if jax.config.values["jax_compilation_cache_dir"] is None and os.access(os.path.expanduser("~"), os.W_OK):
        jax.config.update("jax_compilation_cache_dir", os.path.expanduser(_COMPILED))
        jax.config.update("jax_compilation_cache_max_size", _COMPILED_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        compilation_cache.reset_cache()  # JAX looks at these settings once, when it first compiles.


def reuse_freed_memory() -> None:
    """Call it before JAX starts its threads. With an accelerator, or without glibc, it does nothing.

    XLA allocates a step's temporaries as one block. By default glibc maps that block afresh at every step, and the
    page faults take a sixth of the time. Only the main arena can hold a block so large, so all threads must share it.
    """
    has_accelerator = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    if platform.libc_ver()[0] == "glibc" and (os.environ.get("JAX_PLATFORMS") == "cpu" or not has_accelerator):
        for option, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_MMAP_THRESHOLD, 2**25), (_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)
        _is_tuned.set()


def reuse_large_blocks(has_room: bool) -> None:
    """After `reuse_freed_memory`. The heap fragments, so that reusing one block may hold the pages of four."""
    if _is_tuned.is_set():
        ctypes.CDLL(None).mallopt(_MMAP_MAX, 0 if has_room else 2**16)


def return_freed_memory() -> None:
    """Compiling leaves much of it, in pieces that a step cannot use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
