"""The accelerators that `plan` knows by name, and devices to compile for when they are not here."""

import functools
import importlib.util
import math
import os
import re
from typing import Any, Literal, NamedTuple

import jax

from transformer.errors import UserError
from transformer.sharding.devices import memory_bytes

_GIB, _MOST_CHIPS = 2**30, 16384


class Chip(NamedTuple):
    """It has the attributes of a JAX device that tuning reads. The rates are the makers'."""

    platform: str
    device_kind: str
    memory: int  # A TPU's is less what the runtime keeps, and a GPU's is the 75% that JAX reserves.
    link: float  # The bytes that it can send to its neighbours in a second, over all its links.
    compute_capability: str = ""


CHIPS = {
    "v4": Chip("tpu", "TPU v4", int(30.75 * _GIB), 300e9),
    "v5e": Chip("tpu", "TPU v5 lite", int(15.75 * _GIB), 200e9),
    "v5p": Chip("tpu", "TPU v5p", int(95.73 * _GIB), 600e9),
    "v6e": Chip("tpu", "TPU v6 lite", int(31.24 * _GIB), 400e9),
    "a100": Chip("gpu", "NVIDIA A100", 60 * _GIB, 300e9, "8.0"),
    "h100": Chip("gpu", "NVIDIA H100", 60 * _GIB, 450e9, "9.0"),
    "h200": Chip("gpu", "NVIDIA H200", 105 * _GIB, 450e9, "9.0"),
    "b200": Chip("gpu", "NVIDIA B200", 135 * _GIB, 900e9, "10.0"),
}


class Target(NamedTuple):
    """What a step is planned for. With no `compiler`, memory is estimated."""

    devices: list[Any]
    device: Any  # What to tune for.
    memory: int
    compiler: Literal["local", "tpu", "simulated"] | None
    link: float | None = None


def find_target(topology: str | None) -> Target:
    """`topology` is `local`, or a chip with a count or a shape, as in h100:64 or v5e:4x4."""
    if topology in (None, "local"):
        return Target(devices := jax.devices(), devices[0], memory_bytes(devices[0]), "local" if topology else None)
    named = re.fullmatch(r"(\w+):([1-9]\d*(?:x[1-9]\d*){0,2})", str(topology).lower())
    if not named or named[1] not in CHIPS:
        raise UserError(
            f"--topology is {topology!r}. Give `local`, or one of {', '.join(CHIPS)} with a count or a shape, "
            "as in h100:64 or v5e:4x4."
        )
    chip, shape = CHIPS[named[1]], list(map(int, named[2].split("x")))
    if (count := math.prod(shape)) > _MOST_CHIPS:
        raise UserError(f"--topology has {count:,} chips, and at most {_MOST_CHIPS:,} can be planned for.")
    if chip.platform != "tpu" or not importlib.util.find_spec("libtpu"):
        return Target(_simulated_devices(count), chip, chip.memory, "simulated", chip.link)
    shape = shape if len(shape) > 1 else _squarest(count, 3 if named[1] in ("v4", "v5p") else 2)
    devices = _tpu_devices(f"{named[1]}:{'x'.join(map(str, shape))}")
    return Target(devices, devices[0], chip.memory, "tpu", chip.link)


@functools.cache
def _simulated_devices(count: int) -> list[Any]:
    """A client of their own, so that JAX's devices stay as they are."""
    from jaxlib import xla_client

    client: Any = xla_client.make_cpu_client(num_devices=count)
    return client.devices()


def _squarest(count: int, dimensions: int) -> list[int]:
    if dimensions == 1:
        return [count]
    side = max(n for n in range(1, count + 1) if count % n == 0 and n**dimensions <= count)
    return [side, *_squarest(count // side, dimensions - 1)]


def _tpu_devices(topology: str) -> list[Any]:
    from jax.experimental import topologies

    # This is no TPU VM, so there is no metadata server to ask.
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    os.environ.setdefault("ENABLE_RUNTIME_UPTIME_TELEMETRY", "0")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    try:
        return topologies.get_topology_desc(topology, "tpu").devices
    except RuntimeError as error:
        raise UserError(f"The TPU compiler does not know {topology}: {str(error).splitlines()[0]}") from None
