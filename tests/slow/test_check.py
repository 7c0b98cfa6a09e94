import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import jax
import pytest

from helpers import ROOT, output_of
from jax_mlm.cli.main import main
from jax_mlm.config.request import read_request
from jax_mlm.kernels.choice import KERNELS, Kernel
from jax_mlm.models.attention import xla_attention
from jax_mlm.parallel.devices import GIB
from jax_mlm.preflight import check
from jax_mlm.training import microbatches
from jax_mlm.utils.storage import as_path

FLOAT32 = {"compute.dtype": "float32"}


def test_two_hosts_pass_together_and_leave_nothing_behind(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = {"cwd": ROOT, "env": os.environ | {"XLA_FLAGS": ""}, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", "jax_mlm", "check", "--json", "--folder", tmp_path]
    command += [f"distributed.coordinator={address}", "distributed.processes=2"]
    hosts = [subprocess.Popen([*command, f"distributed.process={n}"], **options) for n in range(2)]
    try:
        report, _ = (json.loads(output_of(host).splitlines()[-1]) for host in hosts)
    finally:
        hosts[1].kill()
    assert (report["ok"], report["device"], report["hosts"], report["attention"]) == (True, "cpu", 2, "XLA")
    assert report["resumed_loss"] == report["held_out_loss"][1] and 30 < report["stopped_at"] < 60
    assert report["tokens_per_second"] > 0 and report["versions"]["jax"] and not list(tmp_path.iterdir())


def test_each_fault_is_reported_beside_the_versions_with_status_1(monkeypatch, capsys):
    def ignores_windows(q, k, v, pattern):
        return xla_attention(q, k, v, replace(pattern, radius=None))

    def crashes(*args):
        raise RuntimeError("the driver is too old")

    monkeypatch.setitem(KERNELS, "cpu", [Kernel("Wrong", ignores_windows)])
    monkeypatch.setattr(check, "LENGTH", 256)
    monkeypatch.setattr(check, "train_request", crashes)
    assert main(["check"]) == 1
    out = capsys.readouterr().out
    assert "Wrong failed in attention in a window of 128" in out and "Wrong failed in global" not in out
    assert "While training: RuntimeError: the driver is too old" in out and "jaxlib" in out and "check failed" in out


def test_a_gpu_that_jax_does_not_use_is_a_problem(monkeypatch):
    config = SimpleNamespace(values={"jax_platforms": None})
    monkeypatch.setattr(check, "jax", SimpleNamespace(default_backend=lambda: "cpu", config=config))
    monkeypatch.setattr(check, "nvidia_gpus", lambda: 1)
    [problem] = check._unused_accelerators()
    assert "NVIDIA GPU, but JAX runs on the CPU" in problem


@pytest.mark.parametrize(("gib", "rows"), [(11, 2), (60, 32)])
def test_an_accelerator_trains_the_base_model_on_as_many_rows_as_fit(gib, rows, monkeypatch):
    gpu = SimpleNamespace(platform="gpu")
    fake = SimpleNamespace(local_devices=lambda: [gpu], devices=lambda: jax.devices()[:1], device_count=lambda: 1)
    monkeypatch.setattr(check, "jax", fake)
    monkeypatch.setattr(microbatches, "usable_memory", lambda mesh: gib * GIB)
    monkeypatch.setattr(microbatches, "MOST_CPU_TOKENS", microbatches.MOST_TOKENS)
    # Otherwise the rows would depend on whether this CPU has bfloat16.
    monkeypatch.setattr(check, "read_request", lambda name, changes: read_request(name, changes | FLOAT32))
    request = read_request(*check._short_run(as_path("scratch")))
    config = request.draft
    assert (config.model.layers, config.data.length, request.stages) == (22, 1024, ())
    assert rows // 4 <= config.train.batch_size <= rows  # A CPU's float32 attention keeps more than a GPU's kernels.
