"""Keeps a CPU step's scratch memory mapped between steps."""

import ctypes
import importlib.util
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def reuse_freed_memory() -> None:
    """Call it before JAX starts its threads. With an accelerator, or without glibc, it does nothing.

    XLA allocates a step's temporaries as one block. By default glibc maps that block afresh at every step, and the
    page faults take a sixth of the time. Only the main arena can hold a block so large, so all threads must share it.
    """
    has_accelerator = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    if platform.libc_ver()[0] == "glibc" and (os.environ.get("JAX_PLATFORMS") == "cpu" or not has_accelerator):
        for option, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)
