"""Any batch on any mesh: padding, microbatches, slices, and paying only for what is scored."""

import json
import math
import subprocess
import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import (
    MODERN,
    VOCABULARY,
    assert_close,
    config_of,
    logged,
    objective_of,
    random_params,
    rows_of,
    settings,
    split,
)
from jax_mlm import InputError, train
from jax_mlm.kernels.choice import choose_execution
from jax_mlm.models import Execution, Heads, Pretrained, model_def_of, projection
from jax_mlm.objectives.pretraining.masked import MaskedConfig, MaskedObjective
from jax_mlm.optim.optimizers import OptimizerConfig
from jax_mlm.parallel import sharding
from jax_mlm.parallel.devices import GIB
from jax_mlm.parallel.sharding import BatchPlacement, MeshConfig, make_mesh, microbatch_count
from jax_mlm.training import microbatches
from jax_mlm.training.held_out import held_out_rows
from jax_mlm.training.step import TrainStep


def step_of(objective, devices=1, fsdp=1, execution=None):
    mesh = make_mesh(MeshConfig(fsdp), jax.devices()[:devices])
    return TrainStep(objective, execution or Execution(), OptimizerConfig(), mesh)


@pytest.mark.parametrize(
    ("rows", "devices", "most", "count"),
    [(4608, 8, 8, 72), (4608, 256, 8, 3), (4608, 256, 0, 18), (576, 128, 1, 5), (576, 256, 4, 1), (13, 1, 8, 2)],
)
def test_microbatches_follow_from_the_rows_that_a_device_holds(rows, devices, most, count):
    assert microbatch_count(rows, devices, most) == count


@given(st.integers(1, 5000), st.integers(1, 300), st.integers(1, 64))
def test_any_batch_fits_within_the_limit_and_with_little_padding(rows, devices, most):
    count = microbatch_count(rows, devices, most)
    share = math.ceil(rows / devices)
    at_once = math.ceil(share / count)
    assert at_once <= most and count * at_once - share < count


@pytest.mark.several_devices
def test_a_batch_of_6_gives_the_same_losses_on_1_and_4_devices(corpus, tmp_path, monkeypatch):
    runs = []
    for devices, parts in ((1, 1), (4, 1), (4, 4)):
        monkeypatch.setattr(
            "jax_mlm.training.setup.devices.make_mesh", lambda config, n=devices: make_mesh(config, jax.devices()[:n])
        )
        changes = {"train__batch_size": 6, "train__microbatches": parts, "optimizer__kind": "muon", "train__steps": 6}
        runs.append(train(None, settings(corpus, tmp_path / f"{devices}-{parts}", **changes)))
    for run in runs[1:]:
        assert logged(run, name="tokens") == logged(runs[0], name="tokens")
        assert_close(logged(run), logged(runs[0]), 2e-5)
        assert_close(logged(run, "validation"), logged(runs[0], "validation"), 2e-5)


ON_A_POD = """
import json, sys, jax
jax.config.update("jax_num_cpu_devices", 256)
from jax_mlm.config.request import RunRequest, read_request
from jax_mlm.preflight.target import step_for, trace_step
from jax_mlm.training.setup.stages import stages_of
from jax_mlm.utils import Hosts, Silent
request = read_request("modernbert_base", ["model.layers=2", "mesh.fsdp=8"])
for stage in stages_of(request, Hosts()):
    from_scratch = stage.request.settings | {"init_from": None, "init_optimizer": False}
    config = RunRequest(from_scratch).draft
    for count in (8, 128, 256):
        traced, _ = trace_step(config, step_for(config, None, jax.devices()[:count], Silent()))
        print(json.dumps([config.train.batch_size, count, traced.args_info[0][1]["tokens"].shape]))
"""


@pytest.mark.long
def test_every_stage_of_modernbert_base_traces_on_8_128_and_256_devices():
    lines = subprocess.check_output([sys.executable, "-c", ON_A_POD], text=True).splitlines()
    assert len(lines) == 9
    for batch_size, devices, (count, rows, _) in map(json.loads, lines):
        assert rows % devices == 0 and batch_size <= count * rows < batch_size + devices


@dataclass(frozen=True)
class Chip:
    id: int
    slice_index: int
    coords: tuple
    platform = "tpu"
    device_kind = "TPU v5 lite"
    core_on_chip = 0
    process_index = 0


def test_two_slices_get_a_mesh_with_fsdp_inside_each(monkeypatch):
    chips = [Chip(16 * n + 4 * y + x, n, (x, y, 0)) for n in range(2) for y in range(4) for x in range(4)]
    monkeypatch.setattr(sharding, "Mesh", lambda grid, *_, **__: grid)
    grid = make_mesh(MeshConfig(8), chips)
    assert grid.shape == (4, 8) and set(grid.flat) == set(chips)
    assert [{chip.slice_index for chip in row} for row in grid] == [{0}, {0}, {1}, {1}]
    with pytest.raises(InputError, match="must divide the devices of one slice, 16"):
        make_mesh(MeshConfig(32), chips)


def test_a_later_stages_mesh_is_refused_before_any_tokenizing(corpus, tmp_path):
    stages = [{"share": 0.5}, {"share": 0.5, "mesh.fsdp": 3}]
    with pytest.raises(InputError, match=r"stage2: mesh\.fsdp=3 must divide"):
        train(None, settings(corpus, tmp_path / "run", stages=stages, data__cache_dir=str(tmp_path / "cache")))
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("config", "gib", "tokens"),
    [
        ("modernbert_base", 16, 8192),
        ("t5_base", 16, 4096),
        ("deberta_v3_base", 16, 2048),
        ("modernbert_base", 95, 32_768),
    ],
)
@pytest.mark.long
def test_a_tpus_microbatch_follows_its_memory(config, gib, tokens, monkeypatch):
    """At 16 GiB, these are the sizes that compilers found to fit."""
    config = config_of(config, None)
    vocabulary = replace(VOCABULARY, size=config.model.vocab_size, sentinels=tuple(range(20, 120)))
    objective = config.objective_class(config.objective, config.model, vocabulary, config.data.length)
    execution = choose_execution(config.compute, config.model, 1024, SimpleNamespace(platform="tpu"), print, False)
    monkeypatch.setattr(microbatches, "usable_memory", lambda mesh: gib * GIB)
    monkeypatch.setattr(microbatches, "MOST_CPU_TOKENS", microbatches.MOST_TOKENS)
    assert microbatches.device_rows(step_of(objective, execution=execution), 4096) * config.data.length == tokens


@pytest.mark.several_devices
def test_evaluation_computes_only_the_rows_that_it_scores():
    rows = SimpleNamespace(per_epoch=10**6, take=lambda numbers: rows_of([8] * len(numbers), 8))
    rows.empty = lambda count: rows_of([0] * count, 8)
    batches = list(held_out_rows(rows, 8192, make_mesh(MeshConfig()), 16, None).batches())
    assert sum(math.prod(part.batch["tokens"].shape[:2]) for part in batches) == 8192


def taught():
    model_def = model_def_of(MODERN, Heads(tokens=True))
    teacher = Pretrained("teacher", MODERN, Heads(tokens=True), random_params(model_def), None, 16)
    return MaskedObjective(MaskedConfig(0.3, teacher="teacher"), MODERN, VOCABULARY, 16, teacher)


@pytest.mark.parametrize("make", [lambda: objective_of("electra"), taught], ids=["electra", "teacher"])
@pytest.mark.long
def test_logits_in_chunks_give_the_same_gradient_and_are_never_whole(make, monkeypatch):
    results = []
    batch = split(rows_of([16, 9, 0, 16, 12, 16, 5], 16), 1)
    for chunk in (2048, 12):
        monkeypatch.setattr(projection, "CHUNK", chunk)
        step = step_of(make())
        arguments = random_params(step.model_def), batch, 0, 0.0, 1
        traced = jax.jit(step.gradients).trace(*arguments)
        assert any(shape in str(traced.jaxpr) for shape in ("f32[7,4,128]", "f32[9,4,128]")) == (chunk == 2048)
        results.append(traced.lower().compile()(*arguments))
    assert_close(*results)


@pytest.mark.several_devices
def test_fsdp_gathers_the_layers_weights_in_bfloat16_with_the_same_gradient():
    batch = split(rows_of([16] * 4, 16), 1)
    results = []
    for fsdp in (1, 4):
        step = step_of(objective_of("masked"), 4, fsdp, Execution(jax.numpy.bfloat16))
        arguments = random_params(step.model_def), BatchPlacement(step.mesh, 4, 1).place(batch), 0, 0.0, 1
        lowered = jax.jit(step.gradients).lower(*arguments)
        results.append(lowered.compile()(*arguments)[0])
    gathers = [line for line in lowered.as_text().splitlines() if "all_gather" in line]
    assert sum("bf16" in line for line in gathers) == len(gathers) - 1 == 15  # Only the token table stays float32.
    assert_close(*results)


def test_utilisation_counts_only_the_pairs_within_documents():
    objective = objective_of("masked", 16, layers=4)
    batch = rows_of([16, 10], 16)
    batch["segments"][0, 4:] = 2
    step = step_of(objective)
    assert step.evaluate(random_params(step.model_def), split(batch, 1), None)["pairs"] == 4**2 + 12**2 + 10**2
    # Two global layers, the last with 4 queries; 16 keys of width 16; two products; three passes.
    assert objective.attention_flops_per_row() == (16 + 4) * 16 * 16 * 2 * 2 * 3
    assert np.isclose(objective_of("masked", 16, layers=4, global_every=4).attention_flops_per_row(), 16**3 * 12)
