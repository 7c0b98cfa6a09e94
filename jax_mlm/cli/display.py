"""Progress bars for a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from jax_mlm.utils import Monitor, printable


class Bars(Monitor):
    """Shows one progress bar for the current task, below the notes. Messages are never parsed as Rich markup."""

    def __init__(self, bar: Progress) -> None:
        super().__init__()
        self._bar = bar
        self._id = bar.add_task("", visible=False, detail="")

    def note(self, message: str) -> None:
        if self._task != "Training":  # Outside training, a note means that the task has ended, so its bar is hidden.
            self._bar.update(self._id, visible=False)
        self._bar.console.print(printable(message), markup=False, highlight=False, emoji=False, soft_wrap=True)

    def progress(self, task: str, done: float, total: float, detail: str = "") -> None:
        self._task = task
        self._bar.update(self._id, description=task, detail=printable(detail), visible=True)
        self._bar.update(self._id, completed=done if total else 0, total=total or 1)


@contextmanager
def monitor_for_terminal() -> Iterator[Monitor]:
    """Bars if standard error is a terminal, and plain lines if it is not."""
    if not sys.stderr.isatty():
        yield Monitor()
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None),
        TaskProgressColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=False) as bar:
        yield Bars(bar)
