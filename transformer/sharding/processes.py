"""Several processes that run one job. With a single process, everything here is trivial."""

import itertools
import json
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from transformer.console import log

T = TypeVar("T")

HEARTBEAT_SECONDS = 30
_WEEK_IN_MILLISECONDS = 7 * 24 * 3600 * 1000
_barriers = itertools.count()


def join(coordinator_address: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Joins the job. Without an address, JAX asks the cluster (a TPU pod, Slurm, Kubernetes) for all three."""
    is_loopback = (coordinator_address or "").startswith(("127.", "localhost:", "[::1]"))
    jax.distributed.initialize(
        coordinator_address,
        num_processes,
        process_id,
        cluster_detection_method="deactivate" if coordinator_address else None,
        coordinator_bind_address=coordinator_address if is_loopback else None,
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
    )
    if not is_leader():
        log.setLevel(logging.ERROR)


def is_leader() -> bool:
    """Whether this is the process that writes logs and the workdir's small files."""
    return jax.process_index() == 0


def wait_for_all() -> None:
    """Waits as long as the others take, as a collective would not. The heartbeat ends the wait if one of them dies."""
    if jax.process_count() > 1:
        from orbax.checkpoint import multihost

        multihost.get_barrier_sync_fn()(key=f"transformer_{next(_barriers)}", timeout_ms=_WEEK_IN_MILLISECONDS)


def gather(value: T) -> list[T]:
    """Every process's value, which must be JSON, in the order of the processes."""
    if jax.process_count() == 1:
        return [value]
    wait_for_all()
    encoded = np.frombuffer(json.dumps(value).encode(), np.uint8)
    with jax.set_mesh(None):
        sizes = multihost_utils.process_allgather(np.int32(len(encoded)))
        padded = multihost_utils.process_allgather(np.pad(encoded, (0, sizes.max() - len(encoded))))
    return [json.loads(row[:size].tobytes()) for row, size in zip(padded, sizes, strict=True)]


def share_out(work: Callable[[range], Sequence[Any]], count: int) -> list[Any]:
    """Each process does `work` on its share of range(count). All get every result, once and in order."""
    processes = jax.process_count()
    shares = gather(list(work(range(jax.process_index(), count, processes))))
    return [shares[index % processes][index // processes] for index in range(count)]
