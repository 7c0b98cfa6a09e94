"""The real TPU compiler and CUDA lowering, with neither device."""

import json
import os
import subprocess
import sys

import jax
import pytest

from helpers import ROOT
from jax_mlm.monitor import Hosts, Silent
from jax_mlm.runs.job import Job
from jax_mlm.runs.parsing import read_settings
from jax_mlm.runs.plan import lower_step

SMALL = ["model.heads=2", "model.window=128", "data.length=256", "mesh.fsdp=4", "train.microbatches=2"]


def planned(*overrides):
    command = [sys.executable, "-m", "jax_mlm", "plan", "--target", "v5e-8", "--json", *SMALL, *overrides]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XLA_", "JAX_COMP"))}
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))


def test_a_small_step_compiles_for_a_tpu_with_splash():
    result = planned()
    assert result["fits"] and result["splash"] and result["chips"] == 8 and result["hours"] > 0
    assert 0 < result["memory_gib"] < 1 and "all-gather" in result["collectives"]


def test_what_does_not_fit_names_the_settings():
    result = planned("model.layers=1", "train.batch_size=8192", "model.mlp_width=65536")
    assert not result["fits"] and "train.microbatches" in result["advice"]


@pytest.mark.parametrize("config", ["modern_tiny", "t5_tiny"])
def test_the_step_lowers_for_cuda_with_bfloat16_products(config):
    job = Job(read_settings(config, ["compute.dtype=bfloat16", "mesh.fsdp=2"]), Hosts(), Silent())
    program = lower_step(job, jax.devices())[1].lower(lowering_platforms=("cuda",)).as_text()
    products = [line.rpartition(" : ")[2].partition("->")[0] for line in program.splitlines() if "dot_general" in line]
    # T5's relative bias is looked up by a float32 product, forwards and backwards in each layer.
    assert len(products) > 40 and sum("f32" in operands for operands in products) <= (8 if config == "t5_tiny" else 0)
