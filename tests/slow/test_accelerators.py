"""The real TPU compiler and CUDA lowering, with neither device."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from helpers import ROOT, config_of
from jax_mlm.kernels.choice import choose_execution
from jax_mlm.preflight import target
from jax_mlm.utils.progress import Silent

SMALL = ["model.heads=2", "model.window=128", "data.length=256", "mesh.fsdp=4", "train.microbatches=2"]
needs_libtpu = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="the `tpu` extra is not installed")


def traced_step(name, overrides):
    config = config_of(name, overrides)
    traced, _ = target.trace_step(config, target.step_for(config, None, jax.devices(), Silent()))
    return traced


def planned(*overrides):
    command = [sys.executable, "-m", "jax_mlm", "plan", "--target", "v5e-8", "--json", *SMALL, *overrides]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XLA_", "JAX_COMP"))}
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))


@needs_libtpu
def test_a_small_step_compiles_for_a_tpu_with_splash():
    result = planned()
    assert result["fits"] and result["splash"] and result["chips"] == 8 and result["hours"] > 0
    assert 0 < result["memory_gib"] < 1 and "all-gather" in result["collectives"]


@needs_libtpu
def test_what_does_not_fit_names_the_settings():
    result = planned("model.layers=1", "train.batch_size=8192", "model.mlp_width=65536")
    assert not result["fits"] and "train.microbatches" in result["advice"]


@pytest.mark.parametrize("config", ["modern_tiny", "t5_tiny"])
def test_the_step_lowers_for_cuda_with_bfloat16_products(config):
    traced = traced_step(config, ["compute.dtype=bfloat16", "mesh.fsdp=2"])
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = [line.rpartition(" : ")[2].partition("->")[0] for line in program.splitlines() if "dot_general" in line]
    # T5's relative bias is looked up by a float32 product, forwards and backwards in each layer.
    assert len(products) > 40 and sum("f32" in operands for operands in products) <= (8 if config == "t5_tiny" else 0)


@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="the `cuda13` extra is not installed")
@pytest.mark.parametrize("gpu", ["H100", "T4"])
def test_modernbert_base_compiles_for_a_gpu_within_its_memory_and_traffic(gpu):
    command = [sys.executable, "benchmarks/traffic.py", "--gpu", gpu, "--json"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XLA_", "JAX_COMP"))}
    found = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment).splitlines()[-1])
    assert 3 < found["memory_gib"] < found["pool_gib"]
    if gpu == "H100":
        assert found["microbatch_tokens"] == 32_768 and 20 < found["gb_per_8192_tokens"] <= 35


def lowered_for(device, monkeypatch, *overrides):
    """The step's text for four of ModernBERT-base's layers and rows of 8,192, with `device`'s preferred kernel."""

    def on_that_device(compute, model, length, _, note, check):
        return choose_execution(compute, model, length, device, note, check)

    monkeypatch.setattr(target, "choose_execution", on_that_device)
    traced = traced_step("modernbert_base", ["data.length=8192", "train.batch_size=8", "model.layers=4", *overrides])
    return traced.lower(lowering_platforms=(device.lowering,)).as_text()


def quadratic_arrays(program):
    """Those with the row's length twice, and those that hold a block of 256 queries' scores against the whole row."""
    shapes = {tuple(map(int, shape.split("x"))) for shape in re.findall(r"tensor<((?:\d+x)*\d+)x[a-z]", program)}
    return {shape for shape in shapes if shape.count(8192) > 1 or shape[-2:] == (256, 8192) or 8192**2 in shape}


@pytest.mark.parametrize(("capability", "kernel"), [("8.0", "flash"), ("9.0", "mosaic")])
def test_modernbert_base_lowers_for_cuda_at_8192_with_no_quadratic_array(capability, kernel, monkeypatch):
    gpu = SimpleNamespace(platform="gpu", compute_capability=capability, lowering="cuda")
    program = lowered_for(gpu, monkeypatch)
    assert all(f"{kernel}_{name}" in program for name in ("forward", "query_gradient", "key_gradient"))
    assert not quadratic_arrays(program) and quadratic_arrays(lowered_for(gpu, monkeypatch, "compute.attention=xla"))


def test_modernbert_base_lowers_for_a_tpu_with_splash(monkeypatch):
    assert "splash_mha" in lowered_for(SimpleNamespace(platform="tpu", lowering="tpu"), monkeypatch)
