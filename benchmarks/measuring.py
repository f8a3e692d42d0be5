"""Time and peak memory: of a command, and of contenders that take turns."""

import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple


class Usage(NamedTuple):
    seconds: float
    gigabytes: float


def measure(*arguments: object, environment: dict[str, str] | None = None) -> Usage:
    """Runs Python with these arguments in a new process."""
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {arguments}")
    return Usage(time.monotonic() - start, _gigabytes(usage))


class Turns(NamedTuple):
    """One contender's work a second in each round, and the peak memory of its process."""

    rates: list[float]
    gigabytes: float


Contenders = dict[str, Callable[[], Iterator[float]]]


def alternate(contenders: Contenders, rounds: int, in_one_process: bool = False) -> dict[str, Turns]:
    """Each contender lives in a process of its own, and they take turns, since a machine's speed drifts.

    A contender is a generator. Its first turn warms up and is not timed. Each turn yields how much work it did.
    Two of ours must be `in_one_process`, because only one process can hold a TPU.
    """
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    for group in [contenders] if in_one_process else [{name: one} for name, one in contenders.items()]:
        pipe, theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(group, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        for name in group:
            print(f"Warming up {name}.", file=sys.stderr)
            pipes[name] = pipe
            pipe.send(name)
            pipe.recv()
    turns: dict[str, list[tuple[float, float]]] = {name: [] for name in pipes}
    for _ in range(rounds):
        for name, pipe in pipes.items():
            time.sleep(0.3)  # OpenMP's threads spin for 0.2 s after their last job.
            pipe.send(name)
            turns[name].append(pipe.recv())
        print(*(f"{name}: {timed[-1][0]:,.1f}" for name, timed in turns.items()), sep="   ", file=sys.stderr)
    for pipe in set(pipes.values()):
        pipe.send(None)
    for process in processes:
        process.join()
    return {name: Turns([rate for rate, _ in timed], timed[-1][1]) for name, timed in turns.items()}


def in_a_new_process(function: Callable[..., Any]) -> Callable[..., Any]:
    """So that this one never takes the accelerator."""

    def call(*arguments: Any) -> Any:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()

    return call


def report(results: dict[str, Turns], flops_a_token: float) -> None:
    """Medians over the rounds. `results` has the contenders "ours" and "limit", and the peers.

    The table goes to standard error, and its figures to standard output as one JSON object.
    """
    limit = statistics.median(results.pop("limit").rates)
    print(f"The device multiplies matrices at {limit / 1e9:,.0f} GFLOP/s.", file=sys.stderr)
    figures = {}
    for name, turns in results.items():
        rate = statistics.median(turns.rates)
        ratios = [ours / theirs for ours, theirs in zip(results["ours"].rates, turns.rates, strict=True)]
        share, ratio = rate * flops_a_token / limit, statistics.median(ratios)
        columns = [f"{name:<28}", f"{rate:,.0f} tokens/s", f"{share:.0%} of it", f"{turns.gigabytes:.2f} GB"]
        if name != "ours":
            columns.append(f"ours is {ratio:.2f}× ({min(ratios):.2f} to {max(ratios):.2f})")
        print(*columns, sep="   ", file=sys.stderr)
        figures[name] = {"tokens_per_second": rate, "share": share, "gigabytes": turns.gigabytes, "ours_is": ratio}
    print(json.dumps({"matrix_flops_per_second": limit, "contenders": figures}))


def matrix_products(dtype: str) -> Iterator[float]:
    """A contender that only multiplies large square matrices. Its rate, in FLOPs, is the limit for the others."""
    import jax

    size = 2048 if jax.default_backend() == "cpu" else 16384
    matrix, multiply = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(lambda x: x @ x)
    while True:
        jax.block_until_ready([multiply(matrix) for _ in range(4)])
        yield 4 * 2 * size**3


def _serve(contenders: Contenders, pipe: Connection) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The contenders share a GPU.
    turns = {name: contender() for name, contender in contenders.items()}
    for name in iter(pipe.recv, None):
        start = time.perf_counter()
        rate = next(turns[name]) / (time.perf_counter() - start)
        pipe.send((rate, _gigabytes(resource.getrusage(resource.RUSAGE_SELF))))


def _gigabytes(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
