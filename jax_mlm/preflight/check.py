"""`jax-mlm check`: tests a machine offline.

It compares each attention kernel with a float32 reference. It trains the base model, or on a CPU a tiny one, and the
loss must fall. It then stops and resumes a second run, which must end close to the first.
"""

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

from jax_mlm.config.overrides import Overrides, parse_overrides
from jax_mlm.config.request import RunRequest, read_request
from jax_mlm.config.settings import Settings
from jax_mlm.kernels.choice import KERNELS, XLA, layer_kind, unsupported_reason
from jax_mlm.kernels.trials import kernel_error
from jax_mlm.models import ModelConfig
from jax_mlm.parallel.devices import GIB, compute_dtype
from jax_mlm.parallel.distributed import join, nvidia_gpus, tpu_chips
from jax_mlm.preflight.target import step_for
from jax_mlm.runs import Line, RunDir, saved_steps
from jax_mlm.training.microbatches import device_rows
from jax_mlm.training.train import train_request
from jax_mlm.utils import Hosts, InputError, Monitor, Silent, TrainingError, one_line, require
from jax_mlm.utils.storage import Path, as_path

Report = dict[str, Any]

STEPS = 60
LOG_EVERY = 10
STOP_AFTER = 30
LEAST_GAIN = 0.2  # By how much the held-out loss must fall.
RESUME_TOLERANCE = 0.01  # Relative. Some GPU operations add in no fixed order, so the two runs may drift apart.
CPU_ROWS = 16
MOST_DEVICE_ROWS = 32
# The kernels are tried at the base model's sizes.
LENGTH = 1024
BASE_SHAPE = ModelConfig(width=768, heads=12)
RADIUS = 64  # Of the window in local attention.
_PACKAGES = re.compile(r"jax.*|libtpu|nvidia-cudnn.*|flax|optax|orbax-checkpoint|numpy|tokenizers")


def check(overrides: Overrides = None, *, folder: str | os.PathLike | None = None) -> Report:
    """Tests this machine. It returns what `jax-mlm check --json` prints: "ok", and any failures under "problems".

    Args:
        overrides: the `distributed` keys, for hosts that cannot find each other.
        folder: where the runs are kept until the end. Several hosts need one that they share.
    """
    return check_machine(overrides, folder, Monitor())


def check_machine(overrides: Overrides, folder: str | os.PathLike | None, monitor: Monitor) -> Report:
    others = [key for key in parse_overrides(overrides) if not key.startswith("distributed.")]
    require(not others, f"check takes only the distributed keys, and not {', '.join(others)}")
    cluster = read_request(None, overrides).draft.distributed
    start = time.monotonic()
    report = _machine()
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
            name, settings = _short_run(scratch)
            last_loss = _train(report, read_request(name, settings | {"run_dir": str(scratch / "whole")}), monitor)
            monitor.note("Training it again, with a stop and a new start on the way.")
            _stop_and_resume(report, read_request(name, settings | {"run_dir": str(scratch / "stopped")}), last_loss)
        report["peak_memory_gib"] = _peak_memory() / GIB
    return report | {"ok": not report["problems"], "seconds": time.monotonic() - start}


def _machine() -> Report:
    # If a package is installed twice, Python imports the first copy. A broken install can leave an entry with no name.
    installed: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        if package.name:
            installed.setdefault(package.name.lower().replace("_", "-"), package.version)
    versions = {name: installed[name] for name in sorted(installed) if _PACKAGES.fullmatch(name)}
    return {
        "ok": False,
        "device": None,
        "attention": None,
        "tokens_per_second": None,
        "utilisation": None,
        "peak_memory_gib": None,
        "system": platform.platform(),
        "versions": {"python": platform.python_version()} | versions,
        "problems": [],
    }


def _devices(hosts: Hosts) -> Report:
    device = jax.local_devices()[0]
    runtime = " ".join(device.client.platform_version.split())
    return {"device": device.device_kind, "devices": jax.device_count(), "hosts": hosts.count, "runtime": runtime}


def _unused_accelerators() -> list[str]:
    """Reports an accelerator that JAX does not use. The wrong build falls back to the CPU, and would pass the check."""
    if jax.default_backend() != "cpu" or jax.config.values["jax_platforms"] == "cpu":
        return []
    message = "This machine has {}, but JAX runs on the CPU. Install the {} extra, or set JAX_PLATFORMS=cpu."
    problems = []
    if tpu_chips():
        problems.append(message.format("a TPU", "`tpu`"))
    if nvidia_gpus():
        problems.append(message.format("an NVIDIA GPU", "`cuda12` or `cuda13`"))
    return problems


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
def _scratch(folder: str | os.PathLike | None, hosts: Hosts) -> Iterator[Path]:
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
    dtype = compute_dtype("auto", device)
    report["kernels"] = []
    for kernel in (*KERNELS.get(device.platform, ()), XLA):
        monitor.note(f"Comparing {kernel.name}'s attention with the reference.")
        obstacle = None
        if kernel is not XLA:
            obstacle = unsupported_reason(kernel, BASE_SHAPE, LENGTH, device, dtype, training=True)
        for radius in (None, RADIUS):
            layer = layer_kind(radius)
            if obstacle:
                result = f"not tried, because {obstacle}"
            elif fault := kernel_error(kernel.attend, BASE_SHAPE, LENGTH, radius, dtype):
                result = fault
                report["problems"].append(f"{kernel.name} failed in {layer.lower()}: {fault}")
            else:
                result = "matches the reference"
            report["kernels"].append({"kernel": kernel.name, "layer": layer, "result": result})


def _short_run(scratch: Path) -> tuple[str, Settings]:
    """A shipped config's name and its overrides: the base model, or on a CPU the tiny one."""
    changes: Settings = {
        "data.cache_dir": str(scratch / "cache"),
        "train.steps": STEPS,
        "train.log_every": LOG_EVERY,
        "evaluation.every": STEPS,
        "evaluation.rows": 64,
    }
    devices = jax.device_count()
    if jax.local_devices()[0].platform == "cpu":
        return "modern_tiny", changes | {"train.batch_size": max(CPU_ROWS // devices, 1) * devices}
    name = "modernbert_base"
    changes |= {
        "stages": None,
        "data.train": "builtin:python-docs",
        "data.holdout": 0.03,
        "optimizer.learning_rate": 3e-4,
        "optimizer.warmup_share": 0.2,
    }
    # A step is one microbatch, of as many rows as the devices' memory allows.
    step = step_for(read_request(name, changes).draft, None, jax.devices(), Silent())
    return name, changes | {"train.batch_size": device_rows(step, MOST_DEVICE_ROWS * devices) * devices}


def _train(report: Report, request: RunRequest, monitor: Monitor) -> float:
    """Trains without a stop, and returns the last held-out loss."""
    monitor.note(f"Training {request.config_name} on the built-in text for {STEPS} steps.")
    lines: list[Line] = []
    run, job = train_request(request, monitor, lines.append)
    timed = [line for line in lines if line["split"] == "train"][1:]  # The first steps warm up.
    first, last = (line["loss"] for line in lines if line["split"] == "validation")
    record = RunDir(run).record
    report |= {
        "config": request.config_name,
        "dtype": record["dtype"],
        "tokens_per_step": job.config.train.batch_size * job.config.data.length,
        "attention": " and ".join(dict.fromkeys(record["attention"].values())),
        "attention_by_layer": record["attention"],
        "tokens_per_second": statistics.median(line["tokens_per_second"] for line in timed),
        "utilisation": statistics.median(line["mfu"] for line in timed),
        "held_out_loss": [first, last],
    }
    if not last < first - LEAST_GAIN:  # A loss that is not a number fails too.
        report["problems"].append(f"The model did not learn: its held-out loss went from {first:.3f} to {last:.3f}.")
    return last


def _stop_and_resume(report: Report, request: RunRequest, expected_loss: float) -> None:
    stopped_at = _train_until_stopped(request)
    lines: list[Line] = []
    train_request(request, Silent(), lines.append)
    loss = lines[-1]["loss"]
    report |= {"stopped_at": stopped_at, "resumed_loss": loss}
    went_on_from_the_stop = lines[0]["step"] > stopped_at
    is_close = abs(loss - expected_loss) <= RESUME_TOLERANCE * expected_loss
    if not (went_on_from_the_stop and is_close):
        report["problems"].append(f"The resumed run ended at a held-out loss of {loss:.4f}, not {expected_loss:.4f}.")


def _train_until_stopped(request: RunRequest) -> int:
    """Sends this process the signal that a preemption would, and gives the step at which the run then saved."""
    is_sent = False

    def preempt(line: Line) -> None:
        nonlocal is_sent
        if line["step"] == STOP_AFTER:
            is_sent = True
            os.kill(os.getpid(), signal.SIGTERM)

    try:
        train_request(request, Silent(), preempt)
    except SystemExit:
        if not is_sent:  # Someone else has stopped the check.
            raise
        return saved_steps(RunDir(request.draft.run_dir).checkpoints)[0]
    raise TrainingError("the run did not stop on SIGTERM")


def _peak_memory() -> int:
    """In bytes: the highest use of one accelerator, or of this process on a CPU."""
    if jax.default_backend() != "cpu":
        return max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in jax.local_devices())
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
