"""Settings for the whole process. Only our commands take them, so a program that imports us keeps its own."""

import atexit
import ctypes
import gc
import os
import platform
import sys
import warnings
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from jax_mlm.utils.storage import user_cache

if TYPE_CHECKING:
    from jax_mlm.config.schema import RunConfig

COMPILATION_CACHE_BYTES = 1 << 30

# JAX can present a CPU as several devices. Each of them holds and updates the whole model, so only a small model with
# enough tokens gains from that.
MOST_DEVICES = 8
MOST_PARAMETERS = 10_000_000
LEAST_DEVICE_TOKENS = 512

# Options of glibc's mallopt.
M_TRIM_THRESHOLD = -1  # How many free bytes the heap may end with before they go back to the system.
M_MMAP_MAX = -4  # How many allocations may have a mapping of their own, which is unmapped when they are freed.
M_ARENA_MAX = -8  # How many separate heaps the threads may have.


def is_ours() -> bool:
    """Our commands start before JAX is imported. If it is there already, another program has called `main`."""
    return "jax" not in sys.modules


def set_up(trains: bool) -> None:
    """Makes a command start faster and, if it `trains` on a CPU, step faster."""
    # Imports make a million objects that live until the end. Python's collector would go through them many times.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
    if not trains:
        _use_the_compilation_cache()
    elif _has_only_a_cpu():  # On accelerators, the trainer keeps its programs where a new machine finds them.
        _use_the_compilation_cache()
        _keep_freed_memory()


def use_a_device_for_each_core(config: "RunConfig") -> None:
    """A small model's operations are too short to share among threads, so each core takes some rows of its own."""
    import jax

    from jax_mlm.parallel.distributed import cluster_detected

    user_chose = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if user_chose or config.distributed.coordinator or cluster_detected() or not _has_only_a_cpu():
        return
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    with suppress(RuntimeError):  # It is too late if a plugin has made an array while it was imported.
        jax.config.update("jax_num_cpu_devices", cpu_devices(config, cores or 1))


def cpu_devices(config: "RunConfig", cores: int) -> int:
    """How many devices to make of `cores` cores. The size of a model from `init_from` is not known yet."""
    model = config.model
    layer_parameters = model.width * (4 * model.width + 3 * model.mlp_width)
    parameters = model.width * model.vocab_size + model.layers * layer_parameters
    if config.init_from or config.example_format or parameters > MOST_PARAMETERS or cores > MOST_DEVICES:
        return 1
    if config.train.microbatches > 1 or config.train.device_tokens:  # The user is saving memory.
        return 1
    # With fewer devices than cores, the devices' threads would compete for the rest.
    rows = config.train.batch_size
    enough_tokens = rows * config.data.length >= cores * LEAST_DEVICE_TOKENS
    return cores if rows % cores == 0 and enough_tokens else 1


def _has_only_a_cpu() -> bool:
    from jax_mlm.parallel.distributed import nvidia_gpus, tpu_chips

    return os.environ.get("JAX_PLATFORMS") == "cpu" or not (nvidia_gpus() or tpu_chips())


def _use_the_compilation_cache() -> None:
    """Turns on JAX's compilation cache, unless the user has named a folder for it.

    JAX neither writes an entry atomically nor replaces a damaged one, and its own limit on the size stops working after
    an interrupted write. So the cache is emptied here when it is too large or damaged.
    """
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = user_cache() / "compiled_for_commands"
    jax.config.update("jax_compilation_cache_dir", str(folder))

    show_warning = warnings.showwarning

    def empty_cache() -> None:
        with suppress(OSError):
            for entry in folder.iterdir():
                entry.unlink()

    def on_warning(message: Warning | str, *details: Any) -> None:
        if "Error reading persistent compilation cache" in str(message):
            empty_cache()
        elif "Error writing persistent compilation cache" not in str(message):  # Without a cache, it is only slower.
            show_warning(message, *details)

    warnings.showwarning = on_warning  # type: ignore[assignment]
    with suppress(OSError):
        if sum(entry.stat().length for entry in folder.iterdir()) > COMPILATION_CACHE_BYTES:
            empty_cache()


def _keep_freed_memory() -> None:
    """XLA frees a step's memory after each step. glibc would hand it back, and fault every page in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_ARENA_MAX, 1)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
