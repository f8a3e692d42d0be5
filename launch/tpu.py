"""TPU VMs. This process stays to watch: it makes a preempted slice anew, and deletes the slice at the end."""

import dataclasses
import re
import shlex
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from transformer.launch import shipping
from transformer.launch.job import Job
from transformer.launch.tpu_slice import GONE, Slice, call, state_of

from transformer.console import log
from transformer.errors import RunError, Stopped, UserError

TOOLS = ("gcloud",)

_RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_TAKEN_AWAY = ("SUSPENDING", "SUSPENDED")
_ENDED = (*_TAKEN_AWAY, "FAILED", "DELETING", GONE)
_LONG_SECONDS = 1200
_ATTEMPTS = 4  # SSH may not answer in a VM's first moments.

# What the workers' shells get. The user's own words are in the scripts, and never here.
_UNPACK = "tar -xzf shipment.tar.gz && bash shipment/install.sh"
_START = "cd shipment && if [ ! -e pid ]; then nohup bash run-{lane}.sh >>log 2>&1 </dev/null & echo $! >pid; fi"
_ASK = (
    "cd shipment && if kill -0 $(cat pid) 2>/dev/null; then now=running; else now=lost; fi && "
    'echo "status=$(cat status 2>/dev/null || echo $now) $(tail -n 1 log)"'
)
_STOP = "cd shipment && kill $(cat pid) && for second in $(seq 120); do [ -e status ] || sleep 1; done"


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
    checkout: str | None = None
    mounted: Sequence[str] = ()
    extra: Sequence[str] = ()


class _Preempted(Exception):
    pass


def describe(job: Job, options: Options) -> str:
    shipping.require_reachable(job, options.mounted)
    commands = []
    for lane, tpu in enumerate(_slices(job, options)):
        commands += [
            (f"Again after each preemption, up to {options.max_restarts} times:", tpu.create()),
            ("Until it is ACTIVE:", tpu.describe()),
            ("The checkout, the config and the scripts above:", tpu.copy("shipment.tar.gz")),
            ("Installs:", tpu.on_workers(_UNPACK)),
            ("Starts:", tpu.on_workers(_START.format(lane=lane))),
            (f"Every {options.poll_seconds} seconds:", tpu.on_workers(_ASK)),
            ("On Ctrl-C:", tpu.on_workers(_STOP)),
            ("After a preemption" + (":" if options.keep else ", and at the end:"), tpu.delete()),
        ]
    return shipping.listing(_scripts(job), commands)


def launch(job: Job, options: Options) -> None:
    job.checked_configs(with_files=not options.mounted)
    slices, stop, heard = _slices(job, options), threading.Event(), []

    def hear(number: int, frame: object) -> None:
        heard.append(number)
        stop.set()

    with tempfile.TemporaryDirectory() as staging:
        shipping.pack(job, options.checkout, _scripts(job), Path(staging, "shipment"))
        archive = shutil.make_archive(f"{staging}/shipment", "gztar", staging, "shipment")
        for tpu in slices:
            _require_unused(tpu)
        # Under nohup, a hang-up stays ignored.
        hang_up = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)
        previous = {number: signal.signal(number, hear) for number in (signal.SIGINT, signal.SIGTERM, *hang_up)}
        with ThreadPoolExecutor(len(slices)) as threads:
            watches = [threads.submit(_Watch(tpu, i, archive, options, stop).run) for i, tpu in enumerate(slices)]
            for watch in as_completed(watches):
                if watch.exception() and not all(other.done() for other in watches):
                    log.warning(f"{watch.exception()} The other slices go on.")
        for number, handler in previous.items():
            signal.signal(number, handler)
    if failures := [str(error) for watch in watches if isinstance(error := watch.exception(), Exception)]:
        raise RunError("\n".join([*failures, f"Logs are in {job.workdir}/logs."]))
    if heard:
        raise Stopped(heard[0], "The same command resumes.")
    print(f"Finished in {job.workdir}")


@dataclasses.dataclass(frozen=True)
class _Watch:
    """The life of one slice."""

    tpu: Slice
    lane: int
    archive: str
    options: Options
    stop: threading.Event

    def run(self) -> None:
        for _ in range(1 + self.options.max_restarts):
            if self.stop.is_set():
                return None
            log.info(f"Asking for {self.tpu.name}. Keep this process running: it is what deletes the slice.")
            created, keep = call(self.tpu.create()), self.options.keep
            if created.returncode and ("ALREADY_EXISTS" in created.stderr or state_of(self.tpu) == GONE):
                raise RunError(f"gcloud cannot create {self.tpu.name}: {created.stderr.strip()}")
            try:
                return self._train()
            except _Preempted:
                log.warning(f"{self.tpu.name} was preempted.")
                keep = False
            finally:
                self._release(keep)
        raise RunError(f"{self.tpu.name} was preempted more than --max_restarts times. The same command resumes.")

    def _train(self) -> None:
        while self._state() != "ACTIVE":
            if self.stop.wait(self.options.poll_seconds):
                return
        log.info(f"{self.tpu.name} is active. Installing.")
        start = self.tpu.on_workers(_START.format(lane=self.lane))
        for command in (self.tpu.copy(self.archive), self.tpu.on_workers(_UNPACK), start):
            self._insist(command)
        news = ""
        while not self.stop.wait(self.options.poll_seconds):
            answer = call(self.tpu.on_workers(_ASK))
            workers = re.findall(r"^status=(\w+) (.*)", answer.stdout, re.MULTILINE)
            if answer.returncode or not workers:
                log.warning(f"{self.tpu.name} is {self._state() or 'out of reach'}, and not all workers answer.")
            elif any(status == "lost" for status, _ in workers):
                raise _Preempted
            elif all(status != "running" for status, _ in workers):
                self._conclude(workers)
                return
            elif news != (news := max(line for _, line in workers)):
                log.info(f"{self.tpu.name}: {news}")
        log.info(f"Asking the workers of {self.tpu.name} to save and stop.")
        call(self.tpu.on_workers(_STOP))

    def _conclude(self, workers: list[tuple[str, str]]) -> None:
        if any(status == "143" for status, _ in workers):
            raise _Preempted
        for status, last_line in workers:
            if status != "0":
                self._state()
                raise RunError(f"A worker of {self.tpu.name} ended with status {status}: {last_line}")

    def _insist(self, command: list[str]) -> None:
        for _ in range(_ATTEMPTS):
            if self.stop.is_set() or not (answer := call(command, _LONG_SECONDS)).returncode:
                return
            self._state()
            self.stop.wait(self.options.poll_seconds)
        raise RunError(f"This failed {_ATTEMPTS} times: {shlex.join(command)}\n{answer.stderr[-2000:]}")

    def _state(self) -> str | None:
        """Raises if the slice is no more."""
        if (state := state_of(self.tpu)) in _TAKEN_AWAY:
            raise _Preempted
        if state in _ENDED:
            raise RunError(f"The queued resource {self.tpu.name} is {state}.")
        return state

    def _release(self, keep: bool) -> None:
        by_hand = f"Delete it with: {shlex.join(self.tpu.delete())}"
        if keep:
            return log.warning(f"{self.tpu.name} is kept, and costs money. {by_hand}")
        log.info(f"Deleting {self.tpu.name}.")
        for attempt in range(5 * _ATTEMPTS):  # It cannot be deleted while it is being provisioned or suspended.
            time.sleep(self.options.poll_seconds * bool(attempt))
            if not call(self.tpu.delete(), _LONG_SECONDS).returncode or state_of(self.tpu) == GONE:
                return None
        raise RunError(f"{self.tpu.name} could not be deleted, and may still cost money. {by_hand}")


def _require_unused(tpu: Slice) -> None:
    answer = call(tpu.describe())
    if not answer.returncode:
        raise UserError(f"{tpu.name} exists already. Choose another --name, or run: {shlex.join(tpu.delete())}")
    if GONE not in answer.stderr:
        raise UserError(f"gcloud cannot look for TPUs: {answer.stderr.strip()}")


def _slices(job: Job, options: Options) -> list[Slice]:
    known = _RUNTIMES.get(options.tpu_type.partition("-")[0], "<RUNTIME_VERSION>" * options.tpu_type.startswith("<"))
    if not (runtime := options.runtime_version or known):
        raise UserError(f"--tpu_type is {options.tpu_type!r}. Give one such as v5litepod-16, or add --runtime_version.")
    place = [f"--zone={options.zone}"] + [f"--project={options.project}"] * bool(options.project)
    kind = [f"--accelerator-type={options.tpu_type}", f"--runtime-version={runtime}"] + ["--spot"] * options.spot
    return [Slice(name, place, [*kind, *options.extra]) for name in job.names(options.name, len(job.lanes()))]


def _scripts(job: Job) -> dict[str, str]:
    worker = ["exec", "python", "-m", "transformer.launch.worker", f"{job.workdir}/logs"]
    return {"install.sh": shipping.install_script(job)} | {
        f"run-{lane}.sh": shipping.preamble() + shlex.join([*worker, *arguments, "--distributed"]) + "\n"
        for lane, arguments in enumerate(job.lanes(shipping.CONFIG_FOLDER))
    }
