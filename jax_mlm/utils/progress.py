"""Notes and progress messages of long jobs."""

import re
import sys
import time

LINE_SECONDS = 15.0
# Control characters, line separators, and the marks that turn the direction of text around.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: object) -> str:
    """One line that a terminal shows as it is. Labels, texts and file names may hold its control codes."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


class Monitor:
    """Writes plain lines to standard error. On a terminal, the command line draws bars instead."""

    def __init__(self) -> None:
        self._task = ""
        self._last_line_time = 0.0

    def note(self, message: str) -> None:
        print(printable(message), file=sys.stderr, flush=True)

    def progress(self, task: str, done: float, total: float, detail: str = "") -> None:
        """`total` is 0 where it is not known."""
        now = time.monotonic()
        if task != self._task:
            self._task = task
            self._last_line_time = now
        if now - self._last_line_time >= LINE_SECONDS:
            self._last_line_time = now
            share = f" {done / total:4.0%}" if total else ""
            self.note(f"{task}{share}  {detail}".rstrip())


class OnlyProgress(Monitor):
    """Passes on progress but no notes, for work whose notes will be given again."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def note(self, message: str) -> None:
        pass

    def progress(self, task: str, done: float, total: float, detail: str = "") -> None:
        self._monitor.progress(task, done, total, detail)


class Silent(Monitor):
    def note(self, message: str) -> None:
        pass
