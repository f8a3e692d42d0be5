"""TPU VMs. This process stays to watch: it makes a lost slice anew, and deletes the slice at the end."""

import contextlib
import dataclasses
import hashlib
import shlex
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import filelock
from transformer.launch import shipping
from transformer.launch.job import Job
from transformer.launch.tpu_slice import GONE, Slice, call, require_usable_key
from transformer.launch.tpu_watch import ASK, START, STOP, UNPACK, Watch

from transformer import signals
from transformer.console import log
from transformer.errors import RunError, Stopped, UserError

TOOLS = ("gcloud", "ssh-add", "ssh-keygen")

_RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
    "<TPU_TYPE>": "<RUNTIME_VERSION>",  # In a dry run.
}
_LOCKS = "~/.cache/transformer/watching"


@dataclasses.dataclass(frozen=True)
class Options:
    zone: str
    tpu_type: str
    project: str | None = None
    runtime_version: str | None = None
    name: str | None = None
    spot: bool = False
    keep: bool = False
    max_restarts: int = 10
    poll_seconds: int = 30
    patience_seconds: int = 900
    checkout: str | None = None
    mounted: Sequence[str] = ()
    extra: Sequence[str] = ()


def describe(job: Job, options: Options) -> str:
    shipping.require_reachable(job, options.mounted)
    commands = []
    for lane, tpu in enumerate(_slices(job, options)):
        commands += [
            ("If this finds the description below, the slice is reattached and not created:", tpu.describe_mark()),
            (f"Again after each preemption, up to {options.max_restarts} times:", tpu.create()),
            ("Until it is ACTIVE:", tpu.describe()),
            ("The checkout, the config and the scripts above:", tpu.copy("shipment.tar.gz")),
            ("Installs:", tpu.on_workers(UNPACK)),
            ("Starts:", tpu.on_workers(START.format(lane=lane))),
            (f"Every {options.poll_seconds} seconds:", tpu.on_workers(ASK)),
            ("When the workers have no news:", tpu.describe_node()),
            ("On Ctrl-C:", tpu.on_workers(STOP)),
            ("After a preemption" + (":" if options.keep else ", and at the end:"), tpu.delete()),
        ]
    return shipping.listing(_scripts(job), commands)


def launch(job: Job, options: Options) -> None:
    job.checked_configs(with_files=not options.mounted)
    require_usable_key()
    slices, stop = _slices(job, options), threading.Event()
    limits = (options.keep, options.max_restarts, options.poll_seconds, options.patience_seconds)
    with tempfile.TemporaryDirectory() as staging, _only_watcher(slices):
        shipping.pack(job, options.checkout, _scripts(job), Path(staging, "shipment"))
        archive = shutil.make_archive(f"{staging}/shipment", "gztar", staging, "shipment")
        exists = [_is_ours_already(tpu) for tpu in slices]
        watches = [Watch(tpu, lane, archive, stop, *limits) for lane, tpu in enumerate(slices)]
        with _signals_set(stop) as heard, ThreadPoolExecutor(len(slices)) as threads:
            outcomes = [threads.submit(watch.run, exists[watch.lane]) for watch in watches]
            for outcome in as_completed(outcomes):
                if outcome.exception() and not all(other.done() for other in outcomes):
                    log.warning(f"{outcome.exception()} The other slices go on.")
    if failures := [str(outcome.exception()) for outcome in outcomes if outcome.exception()]:
        raise RunError("\n".join([*failures, f"Logs are in {job.workdir}/logs."]))
    if heard:
        raise Stopped(heard[0], "The same command resumes.")
    print(f"Finished in {job.workdir}")


@contextlib.contextmanager
def _signals_set(stop: threading.Event) -> Iterator[list[int]]:
    """Gives the signals heard so far."""
    heard = []

    def hear(number: int) -> None:
        heard.append(number)
        stop.set()

    numbers = list(signals.STOPPING)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, a hang-up stays ignored.
        numbers.append(signal.SIGHUP)
    with signals.handling(hear, *numbers):
        yield heard


@contextlib.contextmanager
def _only_watcher(slices: Sequence[Slice]) -> Iterator[None]:
    """Two watchers would each delete the slice that the other has made anew."""
    folder = Path(_LOCKS).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as locks:
        for tpu in slices:
            try:
                locks.enter_context(filelock.FileLock(folder / _digest([tpu.name, *tpu.place]), timeout=0))
            except filelock.Timeout:
                raise UserError(
                    f"Another launch on this machine is watching {tpu.name}. Let it go on, or choose another --name."
                ) from None
        yield


def _is_ours_already(tpu: Slice) -> bool:
    """False if there is no such slice. One that another command made is never taken over."""
    answer = call(tpu.describe_mark())
    if answer.returncode:
        if GONE not in answer.stderr:
            raise UserError(f"gcloud cannot look for TPUs: {answer.stderr.strip()}")
        return False
    if answer.stdout.strip() != tpu.mark:
        raise UserError(
            f"{tpu.name} exists already, from another command. Repeat that command to reattach, "
            f"choose another --name, or run: {shlex.join(tpu.delete())}"
        )
    return True


def _slices(job: Job, options: Options) -> list[Slice]:
    runtime = options.runtime_version or _RUNTIMES.get(options.tpu_type.partition("-")[0])
    if not runtime:
        raise UserError(f"--tpu_type is {options.tpu_type!r}. Give one such as v5litepod-16, or add --runtime_version.")
    place = [f"--zone={options.zone}"]
    if options.project:
        place.append(f"--project={options.project}")
    kind = [f"--accelerator-type={options.tpu_type}", f"--runtime-version={runtime}"]
    if options.spot:
        kind.append("--spot")
    kind += options.extra

    lanes = job.lanes(shipping.CONFIG_FOLDER)
    return [
        Slice(name, place, kind, mark=f"transformer-{_digest([*kind, *arguments])}")
        for name, arguments in zip(job.names(options.name, len(lanes)), lanes, strict=True)
    ]


def _digest(words: Sequence[str]) -> str:
    return hashlib.sha256(shlex.join(words).encode()).hexdigest()[:16]


def _scripts(job: Job) -> dict[str, str]:
    worker = ["exec", "python", "-P", "-m", "transformer.launch.worker", f"{job.workdir}/logs"]
    return {"install.sh": shipping.install_script(job)} | {
        f"run-{lane}.sh": shipping.preamble() + shlex.join([*worker, *arguments, "--distributed"]) + "\n"
        for lane, arguments in enumerate(job.lanes(shipping.CONFIG_FOLDER))
    }
