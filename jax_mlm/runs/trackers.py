"""Sends a run's log lines to experiment trackers. No fault of a tracker stops or slows the training."""

import os
import queue
import re
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from jax_mlm.runs.diagnostics import Line, numbers_of
from jax_mlm.utils import one_line, require_extra
from jax_mlm.utils.storage import Path, exists, is_remote, read_json, write_json

PROJECT = "jax-mlm"
CLOSING_SECONDS = 60.0  # How long the end of a run waits for its trackers.
RETRY_SECONDS = 60.0


class WeightsAndBiases:
    """As for `MLflow`, `earlier` is the tracker's id of the run to go on with, or None to begin a new one."""

    def __init__(self, folder: Path, settings: dict[str, Any], earlier: str | None) -> None:
        import wandb

        self.id = earlier or uuid.uuid4().hex[:16]
        options = wandb.Settings(console="off", disable_git=True, save_code=False)
        where = {"project": os.environ.get("WANDB_PROJECT", PROJECT), "dir": None if is_remote(folder) else str(folder)}
        start: Any = wandb.init
        self._run = start(
            id=self.id, resume="allow", name=_name(folder), settings=options, reinit="create_new", **where
        )
        self._run.config.update(settings, allow_val_change=True)
        # Its own step may only rise, but a resumed run repeats the steps after its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log(metrics | {"step": step})

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=int(not finished))


class MLflow:
    def __init__(self, folder: Path, settings: dict[str, Any], earlier: str | None) -> None:
        import mlflow

        self._entities = mlflow.entities
        self._client = client = mlflow.MlflowClient()
        if earlier is None:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name)
            earlier = client.create_run(experiment, run_name=_name(folder)).info.run_id
            client.log_batch(earlier, params=[mlflow.entities.Param(key, str(x)) for key, x in settings.items()])
        client.update_run(earlier, "RUNNING")
        self.id = earlier

    def log(self, step: int, metrics: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        named = [self._entities.Metric(_mlflow_name(name), value, now, step) for name, value in metrics.items()]
        self._client.log_batch(self.id, named)

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self.id, "FINISHED" if finished else "KILLED")


def _mlflow_name(name: str) -> str:
    """MLflow refuses a whole line for one name such as ndcg@10."""
    return re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))[:250]


TRACKERS = {"wandb": WeightsAndBiases, "mlflow": MLflow}  # By the name of the module, which is also that of its extra.


def require_trackers(names: Sequence[str]) -> None:
    for name in names:
        require_extra(name, f"train.trackers={name}", name)


class Trackers:
    """Each tracker has a thread and a queue. `trackers.json` keeps their ids, for a resumed run to go on with."""

    def __init__(
        self, names: Sequence[str], folder: Path, settings: dict[str, Any], resumed: bool, note: Callable[[str], None]
    ) -> None:
        self._folder = folder
        self._settings = settings
        self._note = note
        self._lock = threading.Lock()
        self._ids = read_json(folder / "trackers.json") if resumed and exists(folder / "trackers.json") else {}
        self._queues = {name: queue.SimpleQueue[Line | None]() for name in names}  # None ends a queue.
        self._finished = False
        self._threads = {name: threading.Thread(target=self._serve, args=(name,), daemon=True) for name in self._queues}
        for thread in self._threads.values():
            thread.start()

    def write(self, line: Line) -> None:
        for lines in self._queues.values():
            lines.put(line)

    def close(self, finished: bool) -> None:
        self._finished = finished
        deadline = time.monotonic() + CLOSING_SECONDS
        for lines in self._queues.values():
            lines.put(None)
        for name, thread in self._threads.items():
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                self._note(f"{name} does not answer, so it may lack the last lines. metrics.jsonl has them all.")

    def _serve(self, name: str) -> None:
        """After a fault the lines wait, and are sent with a later line or at the end."""
        tracker = None
        waiting: list[Line] = []
        retry_at = 0.0
        has_failed = False
        closing = False
        while not closing:
            line = self._queues[name].get()
            if line is None:
                closing = True
            else:
                waiting.append(line)
            try:
                if closing or time.monotonic() >= retry_at:
                    tracker = tracker or self._start(name)
                    while waiting:
                        tracker.log(waiting[0]["step"], _metrics_of(waiting[0]))
                        del waiting[0]
                    if closing:
                        tracker.close(self._finished)
            except Exception as error:  # Each client raises its own kinds of error.
                if not has_failed:
                    self._note(f"{name} failed ({one_line(error)}). Training goes on, and it is tried again later.")
                has_failed = True
                retry_at = time.monotonic() + RETRY_SECONDS

    def _start(self, name: str) -> Any:
        tracker: Any = TRACKERS[name](self._folder, self._settings, self._ids.get(name))
        with self._lock:
            self._ids[name] = tracker.id
            write_json(self._folder / "trackers.json", self._ids)
        return tracker


def _name(folder: Path) -> str:
    """The run folder's name. A stage's has that of its whole run before it."""
    return f"{folder.parent.name}/{folder.name}" if exists(folder.parent / "stages.json") else folder.name


def _metrics_of(line: Line) -> dict[str, float]:
    return {f"{line['split']}/{name}": x for name, x in numbers_of(line).items()}
