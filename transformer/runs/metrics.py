"""metrics.jsonl and TensorBoard events."""

import contextlib
import json
import tempfile
import time
from typing import Any

from transformer import storage
from transformer.runs.workdir import Workdir

_UPLOAD_SECONDS = 30


def read_metrics(workdir: Workdir) -> list[dict[str, float]]:
    """Every logged step. A line that a kill cut short is left out."""
    records = []
    for line in workdir.metrics_file.read_bytes().splitlines() if workdir.metrics_file.exists() else ():
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return records


def flops_so_far(workdir: Workdir) -> float | None:
    """None for a run of an earlier release."""
    return [{"flops": 0.0}, *read_metrics(workdir)][-1].get("flops")


class MetricsWriter:
    """Appends on a local disk. An object store cannot append, so it gets whole copies of local files."""

    def __init__(self, workdir: Workdir, resumed_step: int) -> None:
        from tensorboardX.record_writer import RecordWriter

        self._workdir, self._uploaded_at = workdir, time.monotonic()
        self._staging = tempfile.TemporaryDirectory() if storage.is_remote(workdir.path) else None
        self._local = workdir if self._staging is None else Workdir(self._staging.name)
        # Steps after the checkpoint will be run, and logged, again.
        kept = [record for record in read_metrics(workdir) if record["step"] <= resumed_step]
        storage.write_whole(self._local.metrics_file, "".join(json.dumps(record) + "\n" for record in kept))
        self._events = self._local.tensorboard / f"events.out.tfevents.{time.time_ns()}"
        self._events.parent.mkdir(exist_ok=True)
        self._records = RecordWriter(str(self._events))
        self._append_event(file_version="brain.Event:2")
        self._append_event(step=resumed_step + 1, session_log={"status": "START"})

    def write(self, step: int, values: dict[str, float]) -> None:
        with storage.appending(self._local.metrics_file) as file:
            file.write(json.dumps({"step": step, **values}).encode() + b"\n")
        summary = {"value": [{"tag": name, "simple_value": value} for name, value in values.items()]}
        self._append_event(step=step, summary=summary)
        if time.monotonic() - self._uploaded_at > _UPLOAD_SECONDS:
            self.flush()

    def write_text(self, step: int, tag: str, text: str) -> None:
        """TensorBoard reads it as Markdown, in which an indented block stays as it is written."""
        from tensorboardX.proto.types_pb2 import DT_STRING

        block = "\n".join(f"    {line}" for line in text.splitlines())
        tensor = {"dtype": DT_STRING, "string_val": [block.encode()], "tensor_shape": {"dim": [{"size": 1}]}}
        value = {"tag": tag, "metadata": {"plugin_data": {"plugin_name": "text"}}, "tensor": tensor}
        self._append_event(step=step, summary={"value": [value]})

    def flush(self) -> None:
        if self._staging is not None:
            storage.write_whole(self._workdir.metrics_file, self._local.metrics_file.read_bytes())
            storage.write_whole(self._workdir.tensorboard / self._events.name, self._events.read_bytes())
        self._uploaded_at = time.monotonic()

    def close(self) -> None:
        self.flush()
        self._records.close()
        if self._staging is not None:
            self._staging.cleanup()

    def _append_event(self, **event: Any) -> None:
        """Not through tensorboardX's SummaryWriter, in whose background thread a full disk would hang the run."""
        from tensorboardX.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), **event).SerializeToString())
        self._records.flush()
