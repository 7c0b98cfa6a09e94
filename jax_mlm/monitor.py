"""Where long jobs say what they are doing, and which of several hosts this one is."""

import sys
import time
from contextlib import AbstractContextManager, nullcontext

LINE_SECONDS = 15.0


class Monitor:
    """Writes plain lines to standard error. On a terminal, the command line draws bars instead."""

    def __init__(self) -> None:
        self._task, self._printed = "", 0.0

    def note(self, message: str) -> None:
        print(message, file=sys.stderr, flush=True)

    def progress(self, task: str, done: float, total: float, detail: str = "") -> None:
        """`total` is 0 where it is not known."""
        now = time.monotonic()
        if task != self._task:
            self._task, self._printed = task, now
        if now - self._printed >= LINE_SECONDS:
            self._printed = now
            share = f" {done / total:4.0%}" if total else ""
            self.note(f"{task}{share}  {detail}".rstrip())


class Silent(Monitor):
    def note(self, message: str) -> None:
        pass


class Hosts:
    """The processes of a job: here just one. `training.distributed` has the version for several."""

    index, count = 0, 1

    @property
    def leads(self) -> bool:
        return self.index == 0

    def barrier(self, name: str, value: str = "") -> list[str]:
        """Waits until all hosts have called it, and returns their values in order."""
        return [value]

    def sharing_errors(self) -> AbstractContextManager[None]:
        """An error that leaves this context on one host is raised by the others' next barrier."""
        return nullcontext()
