"""Hands tasks to one of datatrove's executors, shows their progress, and hands over again what was lost.

The executor runs in a process of its own (`launcher.py`), so that it can be stopped at any time. Each running task
keeps writing its status into the job's folder, which is how progress, errors and lost workers become known here.
"""

import math
import os
import re
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import IO, Any, Literal

from jax_mlm.cluster.workers import Meter, Task, Workers, unfinished
from jax_mlm.utils import Hosts, InputError, Monitor, TrainingError, require, require_at_least, require_extra
from jax_mlm.utils.storage import Path, read_json, walk, write_bytes

BEAT_SECONDS = 5.0  # How often a task writes its status.
LOST_BEATS = 6  # A task that misses this many beats is taken to be lost.
WAIT_SECONDS = 60.0  # If no task has begun by then, a note says so.
TRIES = 3  # After this many launches in a row that get nothing done, the job fails.
# The variables of a running Slurm job. The three exceptions say how to reach Slurm.
_JOB_VARIABLE = re.compile(r"SLURM_(?!CONF|CLUSTERS|JWT)|SLURMD_|SRUN_|PMIX?_")


@dataclass(frozen=True)
class PrepareConfig:
    executor: Literal["local", "ray", "slurm"] | None = None
    workers: int | None = None

    def __post_init__(self) -> None:
        require_at_least(self, 1, "workers")
        require(self.executor or not self.workers, "workers needs prepare.executor: local, ray or slurm")


def workers_for(config: PrepareConfig, root: Path, hosts: Hosts, monitor: Monitor) -> Workers:
    """An executor keeps its logs under `root`, which all of its workers must share."""
    return Executor(config, root, hosts, monitor) if config.executor else Workers(hosts, monitor)


class Executor(Workers):
    """The first host launches the tasks, and any others wait for it."""

    def __init__(self, config: PrepareConfig, root: Path, hosts: Hosts, monitor: Monitor) -> None:
        super().__init__(hosts, monitor)
        self.kind = config.executor
        self.root = root
        self.count = config.workers  # With None, a cluster gives as many workers as it can.
        if self.count is None and self.kind == "local":
            self.count = os.cpu_count()
        # With two tasks for each worker, few workers stand idle while the last tasks end.
        self.slots = 2 * (self.count or 1)
        self.threads = 1

    def run(self, title: str, tasks: Sequence[Task]) -> None:
        left = unfinished(tasks) if self.hosts.is_main else []
        if left:
            modules = ["datatrove", "ray"] if self.kind == "ray" else ["datatrove"]
            require_extra("cluster", "prepare.executor", *modules)
            self._finish(title, left)
        self.hosts.barrier("tasks")

    def _finish(self, title: str, tasks: list[Task]) -> None:
        """Launches the tasks, and then again those that did not finish."""
        job = self.root / "jobs" / uuid.uuid4().hex[:12]
        launches_in_vain = 0
        for launch in count():
            meter = Meter(title, tasks, self.monitor)
            fault = self._launch(job / str(launch), meter)
            left = unfinished(tasks)
            if not left:
                break
            made_progress = meter.tokens > 0 or len(left) < len(tasks)
            launches_in_vain = 0 if made_progress else launches_in_vain + 1
            problem = f"{len(left):,} of {len(tasks):,} tasks did not finish ({fault})"
            if launches_in_vain == TRIES:
                raise TrainingError(f"{problem}. Their logs are in {job}. The same command goes on from here")
            self.monitor.note(f"{problem}, so they are launched again.")
            tasks = left
        with suppress(OSError):  # A worker that was taken to be lost may still be writing there.
            job.rmtree()

    def _launch(self, folder: Path, meter: Meter) -> str:
        """Runs the meter's tasks once, and returns why some of them may have failed."""
        statuses = _Statuses(folder / "status")
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            with self._launcher(folder, meter.tasks, log) as launcher:
                self._watch(launcher, statuses, meter)
            log.seek(0)
            output = log.read()
        write_bytes(folder / "launcher.log", output.encode())
        if not statuses.newest:
            cause = _launcher_error(output) if launcher.returncode > 0 else "no worker has reported"
            raise InputError(
                f"prepare.executor={self.kind} ran no task ({cause}). Each worker needs jax-mlm with the extra "
                f"`cluster`, and access to data.cache_dir. The logs are in {folder}"
            )
        errors = [status["error"] for status in statuses.newest.values() if status["error"]]
        return errors[0] if errors else "a worker was lost"

    def _watch(self, launcher: subprocess.Popen, statuses: "_Statuses", meter: Meter) -> None:
        """Shows the tasks' progress until the launcher ends, or only lost tasks are left."""
        note_due = time.monotonic() + WAIT_SECONDS
        running = True
        while running and not statuses.all_lost():
            with suppress(subprocess.TimeoutExpired):
                launcher.wait(BEAT_SECONDS)
            running = launcher.poll() is None
            for number, status in statuses.read_changes().items():
                if status["bad_input"]:
                    raise InputError(status["error"])
                meter.update(number, status["share"], status["tokens"])
            if not statuses.newest and time.monotonic() > note_due:
                self.monitor.note(f"Waiting for {self.kind} to start a worker.")
                note_due = math.inf

    @contextmanager
    def _launcher(self, folder: Path, tasks: Sequence[Task], log: IO[str]) -> Iterator[subprocess.Popen]:
        """The launcher stops its workers when its standard input closes, so also when this process is killed."""
        import dill

        with tempfile.NamedTemporaryFile() as request:
            dill.dump((self.kind, self.count, str(folder), len(tasks), dill.dumps(tasks)), request)
            request.flush()
            command = [sys.executable, "-c", "from jax_mlm.cluster.launcher import main; main()", request.name]
            with subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True, env=_outside_this_job()
            ) as process:
                yield process


def _launcher_error(output: str) -> str:
    """What sbatch has said, or else the last line of the launcher's output."""
    lines = re.findall("^sbatch: .*", output, re.MULTILINE) or output.strip().splitlines()[-1:]
    return " ".join(lines)[:400]


def _outside_this_job() -> dict[str, str]:
    """The environment without the variables of the Slurm job that we run in, which would shape the jobs we submit."""
    if "SLURM_JOB_ID" not in os.environ:
        return dict(os.environ)
    return {name: value for name, value in os.environ.items() if not _JOB_VARIABLE.match(name)}


class _Statuses:
    """What the tasks of one launch have reported, by their numbers."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.newest: dict[int, Any] = {}
        self._last_change = time.monotonic()
        write_bytes(folder / "launched", b"")  # A worker that cannot see this file does not share the folder.

    def read_changes(self) -> dict[int, Any]:
        """The statuses that have changed since the last call."""
        ended = {number for number, status in self.newest.items() if status["ended"]}
        files = [file for file in walk(self.folder) if file.suffix == ".json" and int(file.stem) not in ended]
        with ThreadPoolExecutor(32) as pool:
            statuses = {int(file.stem): status for file, status in zip(files, pool.map(read_json, files), strict=True)}
        changes = {number: status for number, status in statuses.items() if status != self.newest.get(number)}
        if changes:
            self.newest.update(changes)
            self._last_change = time.monotonic()
        return changes

    def all_lost(self) -> bool:
        """Whether only lost tasks are running. The local executor would wait for those for ever."""
        silent = time.monotonic() - self._last_change > LOST_BEATS * BEAT_SECONDS
        return silent and not all(status["ended"] for status in self.newest.values())
