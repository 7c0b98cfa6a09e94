"""Tasks, and the default way to run them: each host of a job takes its share."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from jax_mlm.utils import Hosts, Monitor

Report = Callable[[float, int], None]  # It is given the share of a task that is done, and the tokens written so far.


@dataclass(frozen=True)
class Task:
    """Work that writes the same files wherever it runs, and however often. Its functions must be picklable."""

    size: float  # In any unit that the tasks of one job share.
    run: Callable[[Report], None]
    finished: Callable[[], bool]


def unfinished(tasks: Sequence[Task]) -> list[Task]:
    with ThreadPoolExecutor(32) as pool:
        finished = list(pool.map(lambda task: task.finished(), tasks))
    return [task for task, done in zip(tasks, finished, strict=True) if not done]


class Meter:
    """Shows a job's progress, with its speed and the time left."""

    def __init__(self, title: str, tasks: Sequence[Task], monitor: Monitor) -> None:
        self.title = title
        self.tasks = tasks
        self.monitor = monitor
        self.total = sum(task.size for task in tasks)
        self.done = 0.0
        self.tokens = 0
        self._began = time.monotonic()
        self._reports: dict[int, tuple[float, int]] = {}

    def update(self, number: int, share: float, tokens: int) -> None:
        """Takes the newest report of the task with this number."""
        earlier_share, earlier_tokens = self._reports.get(number, (0.0, 0))
        self._reports[number] = share, tokens
        self.done += (share - earlier_share) * self.tasks[number].size
        self.tokens += tokens - earlier_tokens
        seconds = time.monotonic() - self._began
        detail = ""
        if self.tokens:
            detail += f"{self.tokens / seconds:,.0f} tokens/s  "
        if self.done:
            seconds_left = seconds * max(self.total / self.done - 1, 0)
            detail += f"{timedelta(seconds=round(seconds_left))} left"
        self.monitor.progress(self.title, self.done, self.total, detail)


class Workers:
    """Each host runs every nth task itself. `Executor` is the subclass that hands the tasks to other processes."""

    def __init__(self, hosts: Hosts, monitor: Monitor) -> None:
        self.hosts = hosts
        self.monitor = monitor
        self.slots = hosts.count  # A job should have at least this many tasks, if its work can be cut so finely.
        # The tokenizer uses every core itself. A task's threads keep it fed while Python reads and writes.
        self.threads = min(8, 1 + (os.cpu_count() or 1) // 2)

    def run(self, title: str, tasks: Sequence[Task]) -> None:
        """Every host calls this with the same tasks. It returns when all of them are finished."""
        host_tasks = unfinished(tasks[self.hosts.index :: self.hosts.count])
        meter = Meter(title, host_tasks, self.monitor)
        for number, task in enumerate(host_tasks):
            task.run(partial(meter.update, number))
        self.hosts.barrier("tasks")
