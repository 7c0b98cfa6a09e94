"""Joining the other hosts of a job. A cluster is looked up only if this machine shows signs of one."""

import glob
import itertools
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import jax

from jax_mlm.utils import Hosts, InputError, TrainingError, one_line, printable, require

GRACE_SECONDS = 3  # How long a host has to notice another's error by itself.
_barrier_numbers = itertools.count()  # All hosts count alike, so each barrier has keys of its own in the store.


class Cluster(Hosts):
    """Barriers on JAX's key-value store.

    They have no time limit, since one host may wait hours for another's share of a corpus. JAX's heartbeat notices a
    host that dies.
    """

    def __init__(self) -> None:
        from jax._src.distributed import global_state  # JAX has no public handle on the store.

        self.index = jax.process_index()
        self.count = jax.process_count()
        self._store: Any = global_state.client
        self._errors = f"jax_mlm/errors/{next(_barrier_numbers)}"

    def barrier(self, name: str, value: str = "") -> list[str]:
        folder = f"jax_mlm/{name}/{next(_barrier_numbers)}"
        self._store.key_value_set(f"{folder}/{self.index:06d}", value)
        pause = 0.01
        while len(entries := self._store.key_value_dir_get(folder)) < self.count:
            if error := self._shared_error():
                raise error
            time.sleep(pause)
            pause = min(2 * pause, 1.0)
        return [value for _, value in sorted(entries)]

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        left = threading.Event()  # It is set when this host leaves the `with` block.
        threading.Thread(target=self._watch, args=(left,), daemon=True).start()
        try:
            yield
        except Exception as error:
            if isinstance(error, jax.errors.JaxRuntimeError):
                earlier = self._shared_error()
                if earlier:
                    raise earlier from error  # This host's step broke only because the other host has left.
            kind = "input" if isinstance(error, InputError) else "other"
            message = error if isinstance(error, InputError | TrainingError | OSError) else one_line(error)
            self._store.key_value_set(f"{self._errors}/{self.index}", f"{kind} on host {self.index}: {message}")
            threading.Thread(target=self._follow, args=(error,), daemon=True).start()
            raise
        finally:
            left.set()

    def _shared_error(self) -> Exception | None:
        """An error that a host has stored, if there is one."""
        for _, stored in self._store.key_value_dir_get(self._errors):
            kind, _, message = stored.partition(" ")
            return InputError(message) if kind == "input" else TrainingError(message)
        return None

    def _watch(self, left: threading.Event) -> None:
        """Ends this process if another host has failed while this one waits for it in a step, which has no way out."""
        while not left.wait(1):
            error = self._shared_error()
            if error and not left.wait(GRACE_SECONDS):
                print(f"error: {printable(error)}", file=sys.stderr, flush=True)
                self._store.key_value_set(f"{self._errors}-ended/{self.index}", "")
                self._exit(error)

    def _follow(self, error: Exception) -> None:
        """Ends the host that failed once the others have ended. JAX's shutdown would wait minutes for them."""
        for _ in range(10 * GRACE_SECONDS):
            time.sleep(0.5)
            if self._store.key_value_dir_get(f"{self._errors}-ended"):
                self._exit(error)

    def _exit(self, error: Exception) -> NoReturn:
        if self.is_main:  # The first host goes last, because JAX aborts the others without it.
            time.sleep(GRACE_SECONDS)
        os._exit(2 if isinstance(error, InputError) else 1)


@dataclass(frozen=True)
class DistributedConfig:
    coordinator: str | None = None
    processes: int | None = None
    process: int | None = None

    def __post_init__(self) -> None:
        given = [value is not None for value in (self.coordinator, self.processes, self.process)]
        require(all(given) or not any(given), "give coordinator (HOST:PORT), processes and process together")
        if self.process is not None and self.processes is not None:
            require(0 <= self.process < self.processes, "process must be from 0 to processes - 1")


def cluster_detected() -> bool:
    """Whether a launcher has started several tasks, or this machine has TPU chips."""
    # SLURM_NTASKS alone is also set in a batch script that started only this one process.
    if any(int(os.environ.get(name) or 1) > 1 for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")):
        return True
    platforms = os.environ.get("JAX_PLATFORMS")
    if (platforms and "tpu" not in platforms) or os.environ.get("TPU_WORKER_HOSTNAMES") == "localhost":
        return False
    return tpu_chips() > 0


def tpu_chips() -> int:
    from jax._src import hardware_utils  # It reads the PCI bus; JAX's public API would start the devices.

    return hardware_utils.num_available_tpu_chips_and_device_id()[0]


def nvidia_gpus() -> int:
    return len(glob.glob("/dev/nvidia[0-9]*"))


def join(config: DistributedConfig) -> Hosts:
    """Connects to the other hosts, if there are any. It must be called before anything uses a device."""
    if not jax.distributed.is_initialized() and (config.coordinator or cluster_detected()):
        # JAX's preemption service would catch SIGTERM. Our loop needs that signal to choose its last step.
        jax.config.update("jax_enable_preemption_service", False)
        if config.coordinator:
            loopback = config.coordinator.startswith(("127.", "localhost:"))
            jax.distributed.initialize(
                config.coordinator,
                config.processes,
                config.process,
                cluster_detection_method="deactivate",
                coordinator_bind_address=config.coordinator if loopback else None,
            )
        else:
            _join_detected()
    return Hosts() if jax.process_count() == 1 else Cluster()


def _join_detected() -> None:
    """JAX gives each Slurm or MPI task one GPU; a task should have all that are its own."""
    one_task_a_node = os.environ.get("SLURM_STEP_NUM_NODES", "") == os.environ.get("SLURM_STEP_NUM_TASKS")
    alone = one_task_a_node or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == "1"
    has_own_gpus = "SLURM_GPUS_PER_TASK" in os.environ or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = len(visible.split(",")) if visible else nvidia_gpus()
    takes_all = alone or has_own_gpus or gpus == 1
    device_ids = list(range(gpus)) if gpus and takes_all else None
    try:
        jax.distributed.initialize(local_device_ids=device_ids)
    except (ValueError, RuntimeError):
        # The error is ignored on a notebook's single TPU host, which has no cluster or has already used its devices.
        if "SLURM_STEP_NUM_TASKS" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ or jax.process_count() > 1:
            raise
