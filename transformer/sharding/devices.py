"""What a device is good at, and how much it holds."""

import contextlib
from pathlib import Path
from typing import Any, Literal

import psutil


def compute_dtype(setting: str, device: Any) -> Literal["float32", "bfloat16"]:
    """Settles `auto`: bfloat16 on TPUs and on NVIDIA GPUs from Ampere on, where it is native and faster."""
    if setting != "auto":
        return "bfloat16" if setting == "bfloat16" else "float32"
    major_version = str(getattr(device, "compute_capability", "")).partition(".")[0]
    is_native = device.platform == "tpu" or (major_version.isdigit() and int(major_version) >= 8)
    return "bfloat16" if is_native else "float32"


def loss_chunk(device: Any) -> int:
    """How many tokens' logits to hold at once: few enough for a CPU's cache, or enough to keep an accelerator busy."""
    return 256 if device.platform == "cpu" else 4096


def memory_bytes(device: Any) -> int:
    """The memory that one device can use. The CPU devices of a process share the machine's, or its container's."""
    if device.platform != "cpu":
        return device.memory_stats()["bytes_limit"]
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # No container, or no limit on it.
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total // len(device.client.local_devices())
