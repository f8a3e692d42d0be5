"""What a device is good at, and how much it holds."""

import contextlib
import re
from pathlib import Path
from typing import Any, Literal

import psutil

# The makers' figures for dense matrices. The first pattern that is found in the device's kind counts.
_PEAK_TERAFLOPS = {
    "TPU v4$": 275,
    "TPU v5( lite|e)": 197,
    "TPU v5p?$": 459,
    "TPU v6( lite|e)": 918,
    r"\bA100\b": 312,
    r"\bL4$": 121,
    "H100 PCIe": 756,
    "H[12]00 NVL": 835,
    r"\bH[12]00\b": 989,
}


def compute_dtype(setting: str, device: Any) -> Literal["float32", "bfloat16"]:
    """Settles `auto`: bfloat16 on TPUs and on NVIDIA GPUs from Ampere on, where it is native and faster."""
    if setting != "auto":
        return "bfloat16" if setting == "bfloat16" else "float32"
    return "bfloat16" if device.platform == "tpu" or cuda_generation(device) >= 8 else "float32"


def cuda_generation(device: Any) -> int:
    """8 for Ampere, 9 for Hopper, and 0 for anything but an NVIDIA GPU."""
    major_version = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(major_version) if major_version.isdigit() else 0


def peak_flops(device: Any) -> float | None:
    """The most that a known accelerator can do in a second, in bfloat16."""
    return next((1e12 * peak for kind, peak in _PEAK_TERAFLOPS.items() if re.search(kind, device.device_kind)), None)


def loss_chunk(device: Any) -> int:
    """How many tokens' logits to hold at once: few enough for a CPU's cache, or enough to keep an accelerator busy."""
    return 512 if device.platform == "cpu" else 4096


def memory_bytes(device: Any) -> int:
    """The memory that one device can use. The CPU devices of a process share the machine's, or its container's."""
    if device.platform != "cpu":
        return device.memory_stats()["bytes_limit"]
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # No container, or no limit on it.
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total // len(device.client.local_devices())
