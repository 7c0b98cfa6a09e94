"""Notes and progress messages of long jobs."""

import sys
import time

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
