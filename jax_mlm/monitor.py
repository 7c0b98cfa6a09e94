"""Where long jobs say what they are doing, and which of several hosts this one is."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

LINE_SECONDS = 15.0


class Monitor:
    """Writes plain lines to standard error. On a terminal, the command line draws bars instead."""

    def __init__(self) -> None:
        self._task, self._printed = "", 0.0

    def note(self, message: str) -> None:
        print(message, file=sys.stderr, flush=True)

    def progress(self, task: str, done: float, total: float, detail: str = "") -> None:
        now = time.monotonic()
        if task != self._task:
            self._task, self._printed = task, now
        if now - self._printed >= LINE_SECONDS:
            self._printed = now
            self.note(f"{task} {done / max(total, 1):4.0%}  {detail}".rstrip())


class Silent(Monitor):
    def note(self, message: str) -> None:
        pass


@dataclass(frozen=True)
class Hosts:
    """The processes of a job. `barrier(name)` returns once all of them have called it."""

    index: int = 0
    count: int = 1
    barrier: Callable[[str], None] = lambda name: None

    @property
    def leads(self) -> bool:
        return self.index == 0
