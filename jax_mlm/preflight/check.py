"""`jax-mlm check`: tests a machine offline. It tries the kernels, then trains, stops and resumes a short run."""

import importlib.metadata
import os
import platform
import re
import resource
import signal
import statistics
import sys
import tempfile
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from jax_mlm.config.request import RunRequest, read_request
from jax_mlm.config.settings import Overrides, Settings, parse_overrides
from jax_mlm.kernels.choice import KERNELS, XLA, layer_kind, unsupported_reason
from jax_mlm.kernels.trials import kernel_error
from jax_mlm.models import ModelConfig
from jax_mlm.parallel.devices import GIB, compute_dtype
from jax_mlm.parallel.distributed import join, nvidia_gpus, tpu_chips
from jax_mlm.runs import Line, RunDir, saved_steps
from jax_mlm.training.builder import early_config
from jax_mlm.training.trainer import run_training
from jax_mlm.utils import Hosts, InputError, Monitor, Silent, TrainingError, one_line, require
from jax_mlm.utils.storage import Path, as_path

Report = dict[str, Any]

STEPS, LOG_EVERY, STOP_AFTER = 60, 10, 30
LEAST_GAIN = 0.2  # By how much the held-out loss must fall.
RESUME_TOLERANCE = 0.01  # Relative. Some GPU operations add in no fixed order, so the two runs may drift apart.
LENGTH, BASE_SHAPE, RADIUS = 1024, ModelConfig(width=768, heads=12), 64  # As in the base model.
# The base model's memory on a device: its state, and one row's activations (multiply by the dtype's size in bytes).
STATE_BYTES, ROW_BYTES, MOST_ROWS = 4 * GIB, 0.625 * GIB, 32
_PACKAGES = re.compile(r"jax.*|libtpu|nvidia-cudnn.*|flax|optax|orbax-checkpoint|numpy|tokenizers")


def check(folder: str | None, overrides: Overrides, monitor: Monitor) -> Report:
    """Runs the check, and returns its report. Each failure is listed under "problems", and makes "ok" false.

    Args:
        folder: where the runs are kept until the end. Several hosts need one that they share.
        overrides: the `distributed` keys, for hosts that cannot find each other.
    """
    others = [key for key in parse_overrides(overrides) if not key.startswith("distributed.")]
    require(not others, f"check takes only the distributed keys, and not {', '.join(others)}")
    cluster = early_config(read_request(None, overrides)).distributed
    start, report = time.monotonic(), _machine()
    with _recording_failure(report, "starting JAX"):
        hosts = join(cluster)
        monitor = monitor if hosts.is_main else Silent()
        report |= _devices(hosts)
        report["problems"] += _unused_accelerators()
    if report["device"] is not None:
        require(folder or hosts.count == 1, "several hosts need a --folder that they share, such as gs://BUCKET/check")
        with _recording_failure(report, "trying the kernels"):
            _try_kernels(report, monitor)
        with _recording_failure(report, "training"), _scratch(folder, hosts) as scratch:
            _train_and_resume(report, scratch, monitor)
        report["peak_memory_gib"] = _peak_memory() / GIB
    return report | {"ok": not report["problems"], "seconds": time.monotonic() - start}


def _machine() -> Report:
    # If a package is installed twice, Python imports the first copy. A broken install can leave an entry with no name.
    packages = [found for found in importlib.metadata.distributions() if found.name]
    installed = {found.name.lower().replace("_", "-"): found.version for found in reversed(packages)}
    versions = {name: installed[name] for name in sorted(installed) if _PACKAGES.fullmatch(name)}
    unknown = ("device", "attention", "tokens_per_second", "utilisation", "peak_memory_gib")
    system = {"system": platform.platform(), "versions": {"python": platform.python_version()} | versions}
    return {"ok": False} | dict.fromkeys(unknown) | system | {"problems": []}


def _devices(hosts: Hosts) -> Report:
    device = jax.local_devices()[0]
    runtime = " ".join(device.client.platform_version.split())
    return {"device": device.device_kind, "devices": jax.device_count(), "hosts": hosts.count, "runtime": runtime}


def _unused_accelerators() -> list[str]:
    """Reports an accelerator that JAX does not use. The wrong build falls back to the CPU, and would pass the check."""
    if jax.default_backend() != "cpu" or jax.config.values["jax_platforms"] == "cpu":
        return []
    present = {"a TPU": (tpu_chips(), "`tpu`"), "an NVIDIA GPU": (nvidia_gpus(), "`cuda12` or `cuda13`")}
    message = "This machine has {}, but JAX runs on the CPU. Install the {} extra, or set JAX_PLATFORMS=cpu."
    return [message.format(kind, extra) for kind, (found, extra) in present.items() if found]


@contextmanager
def _recording_failure(report: Report, stage: str) -> Iterator[None]:
    """Adds an error to the report instead of raising it, so that the report still shows what was found."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, InputError | TrainingError | OSError):
            traceback.print_exc()
        report["problems"].append(f"While {stage}: {one_line(error)}")


@contextmanager
def _scratch(folder: str | None, hosts: Hosts) -> Iterator[Path]:
    name = hosts.barrier("check", f"jax_mlm_check_{uuid.uuid4().hex[:8]}")[0]
    scratch = as_path(folder or tempfile.gettempdir()) / name
    try:
        yield scratch
        hosts.barrier("checked")
    finally:
        if hosts.is_main:
            scratch.rmtree(missing_ok=True)


def _try_kernels(report: Report, monitor: Monitor) -> None:
    """Compares each back end's output and gradients with a float32 reference."""
    device = jax.local_devices()[0]
    dtype, report["kernels"] = compute_dtype("auto", device), []
    for kernel in (*KERNELS.get(device.platform, ()), XLA):
        monitor.note(f"Comparing {kernel.name}'s attention with the reference.")
        unused = None if kernel is XLA else unsupported_reason(kernel, BASE_SHAPE, LENGTH, device, dtype, training=True)
        for radius in (None, RADIUS):
            fault = None if unused else kernel_error(kernel.attend, BASE_SHAPE, LENGTH, radius, dtype)
            result = f"not tried, because {unused}" if unused else fault or "matches the reference"
            report["kernels"].append({"kernel": kernel.name, "layer": layer_kind(radius), "result": result})
            if fault:
                report["problems"].append(f"{kernel.name} failed in {layer_kind(radius).lower()}: {fault}")


def _settings(run_dir: Path) -> tuple[str, Settings]:
    """A shipped config's name and the overrides for a short run: the base model, or on a CPU the tiny one."""
    device, name = jax.local_devices()[0], "modern_tiny"
    changes: Settings = {"run_dir": str(run_dir), "data.cache_dir": str(run_dir.parent / "cache")}
    changes |= {"train.steps": STEPS, "train.log_every": LOG_EVERY, "evaluation.every": STEPS, "evaluation.rows": 64}
    rows = max(16 // jax.device_count(), 1)
    if device.platform != "cpu":
        name, memory = "modernbert_base", (device.memory_stats() or {}).get("bytes_limit", 16 * GIB)
        fitting = (memory - STATE_BYTES) // (ROW_BYTES * compute_dtype("auto", device).itemsize)
        rows = min(1 << (max(int(fitting), 1).bit_length() - 1), MOST_ROWS)
        changes |= {"data.train": "builtin:python-docs", "data.holdout": 0.03, "train.microbatches": 1}
        changes |= {"optimizer.learning_rate": 3e-4, "optimizer.warmup_share": 0.2}
    return name, changes | {"train.batch_size": rows * jax.device_count()}


def _train_and_resume(report: Report, scratch: Path, monitor: Monitor) -> None:
    name, settings = _settings(scratch / "undisturbed")
    monitor.note(f"Training {name} on the built-in text for {STEPS} steps.")
    lines: list[Line] = []
    run, job = run_training(read_request(name, settings), monitor, lines.append)
    timed = [line for line in lines if line["split"] == "train"][1:]  # The first steps warm up.
    first, last = (line["loss"] for line in lines if line["split"] == "validation")
    record = RunDir(run).record
    report |= {
        "config": name,
        "dtype": record["dtype"],
        "tokens_per_step": job.config.train.batch_size * job.config.data.length,
        "attention": " and ".join(dict.fromkeys(record["attention"].values())),
        "attention_by_layer": record["attention"],
        "tokens_per_second": statistics.median(line["tokens_per_second"] for line in timed),
        "utilisation": statistics.median(line["mfu"] for line in timed),
        "held_out_loss": [first, last],
    }
    if not last < first - LEAST_GAIN:
        report["problems"].append(f"The model did not learn: its held-out loss went from {first:.3f} to {last:.3f}.")

    monitor.note("Training it again, with a stop and a new start on the way.")
    request = read_request(name, settings | {"run_dir": str(scratch / "stopped")})
    stopped_at = _train_until_stopped(request)
    lines.clear()
    run_training(request, Silent(), lines.append)
    resumed = lines[-1]["loss"]
    report |= {"stopped_at": stopped_at, "resumed_loss": resumed}
    if lines[0]["step"] <= stopped_at or not abs(resumed - last) <= RESUME_TOLERANCE * last:
        report["problems"].append(f"The resumed run ended at a held-out loss of {resumed:.4f}, not {last:.4f}.")


def _train_until_stopped(request: RunRequest) -> int:
    """Sends this process the signal that a preemption would, and gives the step at which the run then saved."""
    sent = []

    def preempt(line: Line) -> None:
        if line["step"] == STOP_AFTER:
            sent.append(signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGTERM)

    try:
        run_training(request, Silent(), preempt)
    except SystemExit:
        if not sent:
            raise
        return saved_steps(RunDir(request.settings["run_dir"]).checkpoints)[0]
    raise TrainingError("the run did not stop on SIGTERM")


def _peak_memory() -> int:
    """In bytes: the highest use of one accelerator, or of this process on a CPU."""
    if jax.default_backend() != "cpu":
        return max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in jax.local_devices())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
