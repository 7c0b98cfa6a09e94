"""`metrics.jsonl`, TensorBoard events and profiler traces."""

import json
import math
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import jax

from jax_mlm.runs.diagnostics import Line, numbers_of
from jax_mlm.utils import one_line
from jax_mlm.utils.storage import Path, exists, is_remote, naming, walk, write_bytes

UPLOAD_SECONDS = 60.0


def read_metrics(folder: Path) -> list[Line]:
    """The lines of `metrics.jsonl`. A line that was cut short when the run was killed is left out."""
    path = folder / "metrics.jsonl"
    if not exists(path):
        return []
    lines = []
    for text in path.read_bytes().splitlines():
        try:
            lines.append(json.loads(text))
        except ValueError:
            continue
    return lines


def write_metrics(folder: Path, lines: list[Line]) -> None:
    write_bytes(folder / "metrics.jsonl", _encoded(lines))


def _encoded(lines: list[Line]) -> bytes:
    def strict(value: Any) -> Any:  # JSON has no NaN.
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return "".join(json.dumps({key: strict(value) for key, value in line.items()}) + "\n" for line in lines).encode()


class MetricsLog:
    """Writes the logs. It drops what was logged after the step `resumed`, because those steps are run again.

    A bucket has no appends, so there the files grow on the local disk and are uploaded whole.
    """

    def __init__(self, folder: Path, resumed: int, note: Callable[[str], None]) -> None:
        from tensorboardX.event_file_writer import EventsWriter  # It imports PyTorch where that is installed.
        from tensorboardX.proto import event_pb2

        self._folder = folder
        self._local = Path(tempfile.mkdtemp(prefix="jax_mlm_logs_")) if is_remote(folder) else folder
        self._note = note
        self._uploader = ThreadPoolExecutor(1)
        self._upload: Future[bool] = Future()
        self._uploaded = time.monotonic()

        kept = [line for line in read_metrics(folder) if line["step"] <= resumed] if resumed else []
        write_metrics(self._local, kept)
        self.validations = [line for line in kept if line["split"] == "validation"]

        (self._local / "tensorboard").mkdir(exist_ok=True)
        self._event = event_pb2.Event
        self._events = EventsWriter(str(self._local / "tensorboard" / "events"), f".{time.time_ns()}")
        # After this event, TensorBoard drops what an earlier try logged from its step on.
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        first_new_step = resumed + 1 if resumed else 0
        self._events.write_event(self._event(wall_time=time.time(), step=first_new_step, session_log=restart))

    def write(self, line: Line) -> None:
        path = self._local / "metrics.jsonl"
        encoded = _encoded([line])
        with naming(path), path.open("ab") as file:
            file.write(encoded)
        if line["split"] == "validation":
            self.validations.append(json.loads(encoded))
        event = self._event(wall_time=time.time(), step=line["step"])
        for name, value in numbers_of(line).items():
            event.summary.value.add(tag=f"{line['split']}/{name}", simple_value=value)
        with naming(self._local / "tensorboard"):
            self._events.write_event(event)
            self._events.flush()
        if time.monotonic() - self._uploaded > UPLOAD_SECONDS:
            self.upload()

    def upload(self) -> None:
        """Returns at once, so that a slow bucket holds up neither a step nor a save."""
        self._uploaded = time.monotonic()
        if self._local != self._folder:
            self._upload.cancel()  # A queued upload is dropped, because the new one sends all files.
            self._upload = self._uploader.submit(_upload, self._local, self._folder, self._note)

    def close(self) -> None:
        with suppress(OSError):  # Each line was flushed, so a fault has been reported already.
            self._events.close()
        self.upload()
        self._uploader.shutdown()
        if self._local == self._folder:
            return
        if self._upload.result():
            shutil.rmtree(self._local)
        else:
            self._note(f"The newest logs are kept in {self._local}. Copy its files into {self._folder}.")


@contextmanager
def profiled(folder: Path, note: Callable[[str], None]) -> Iterator[None]:
    """Traces the devices into `folder`, through a temporary folder, because `folder` may be in a bucket."""
    with tempfile.TemporaryDirectory() as scratch:
        with jax.profiler.trace(scratch):
            yield
        _upload(Path(scratch), folder, note)


def _upload(local: Path, folder: Path, note: Callable[[str], None]) -> bool:
    """Copies the files of `local` into `folder`, and returns whether that worked."""
    try:
        for path in walk(local):
            write_bytes(folder / path.relative_to(local), path.read_bytes())
    except Exception as error:  # A bucket's client raises many kinds of error, and none may stop the training.
        note(f"The logs could not be written to {folder} ({one_line(error)}). The run is not affected.")
        return False
    return True
