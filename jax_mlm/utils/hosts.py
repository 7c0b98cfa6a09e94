"""What a process needs to know about the other processes of its job."""

from contextlib import AbstractContextManager, nullcontext


class Hosts:
    """A job with one process. `parallel.distributed.Cluster` is the subclass for several."""

    index = 0
    count = 1

    @property
    def is_main(self) -> bool:
        """Whether this is the first host, which writes the run folder and prints."""
        return self.index == 0

    def barrier(self, name: str, value: str = "") -> list[str]:
        """Waits until all hosts have called it, and returns their values in order."""
        return [value]

    def as_on_main(self, name: str, condition: bool) -> bool:
        """A barrier that returns the first host's `condition`, so that all hosts take the same branch."""
        return bool(self.barrier(name, "yes" if condition else "")[0])

    def number_on_main(self, name: str, number: float) -> float:
        """A barrier that returns the first host's `number`, so that all hosts calculate with the same one."""
        return float(self.barrier(name, str(number))[0])

    def sharing_errors(self) -> AbstractContextManager[None]:
        """One host's error in this context is raised on the others at their next barrier, or ends them."""
        return nullcontext()
