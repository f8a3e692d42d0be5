"""TPU devices that are not there, for the real TPU compiler to target."""

import importlib.util
import os
import re
from typing import Any

from transformer.errors import UserError

# A JAX device's memory: the chip's, less what the runtime keeps.
MEMORY_BYTES = {
    "v4": int(30.75 * 2**30),
    "v5e": int(15.75 * 2**30),
    "v5p": int(95.73 * 2**30),
    "v6e": int(31.24 * 2**30),
}


def tpu_devices(topology: str) -> tuple[list[Any], int]:
    """The devices of a slice such as v5e:4x4, and the memory of each."""
    named = re.fullmatch(r"(\w+):\d+x\d+(x\d+)?", topology.lower())
    if not named or named[1] not in MEMORY_BYTES:
        generations = ", ".join(MEMORY_BYTES)
        raise UserError(
            f"--topology is {topology!r}. Give `local`, or one of {generations} and a shape, as in v5e:4x4."
        )
    if not importlib.util.find_spec("libtpu"):
        raise UserError("--topology needs the TPU compiler. In the checkout, run: pip install '.[tpu]'")
    from jax.experimental import topologies

    # This is no TPU VM, so there is no metadata server to ask.
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    os.environ.setdefault("ENABLE_RUNTIME_UPTIME_TELEMETRY", "0")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    try:
        return topologies.get_topology_desc(named[0], "tpu").devices, MEMORY_BYTES[named[1]]
    except RuntimeError as error:
        raise UserError(f"The TPU compiler does not know {topology}: {str(error).splitlines()[0]}") from None
