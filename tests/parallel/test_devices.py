from types import SimpleNamespace

import jax.numpy as jnp
import pytest

from jax_mlm.parallel import devices, distributed
from jax_mlm.parallel.devices import chip_of, compute_dtype


@pytest.mark.parametrize(
    ("platform", "capability", "dtype"),
    [("gpu", "7.5", "float32"), ("gpu", "8.0", "bfloat16"), ("gpu", "12.0", "bfloat16"), ("tpu", "", "bfloat16")],
)
def test_bfloat16_only_where_it_is_native(platform, capability, dtype):
    assert compute_dtype("auto", SimpleNamespace(platform=platform, compute_capability=capability)) == jnp.dtype(dtype)


@pytest.mark.parametrize(("flags", "dtype"), [("avx2 avx512f", "float32"), ("avx512f avx512_bf16 avx2", "bfloat16")])
def test_a_cpu_uses_bfloat16_if_it_has_the_instructions(flags, dtype, tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: fpu {flags}\n")
    monkeypatch.setattr(devices, "CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(devices, "cpu_has_bfloat16", devices.cpu_has_bfloat16.__wrapped__)
    assert compute_dtype("auto", SimpleNamespace(platform="cpu")) == jnp.dtype(dtype)


@pytest.mark.parametrize(
    ("kind", "teraflops"),
    [
        *[("TPU v4", 275), ("TPU v4 lite", 137), ("TPU v5 lite", 197), ("TPU v5e", 197), ("TPU v5", 459)],
        *[("TPU v5p", 459), ("TPU v6 lite", 918), ("TPU v6e", 918), ("TPU7x", 1153), ("NVIDIA H100 80GB HBM3", 989)],
        *[("NVIDIA B200", 2250), ("NVIDIA GB200", 2500), ("NVIDIA GH200 480GB", 989), ("NVIDIA A100-SXM4-80GB", 312)],
    ],
)
def test_each_name_of_a_chip_finds_its_own_figures(kind, teraflops):
    assert chip_of(SimpleNamespace(device_kind=kind)).flops == teraflops * 1e12


@pytest.mark.parametrize("kind", ["NVIDIA RTX A1000", "NVIDIA T400"])
def test_a_card_is_not_taken_for_one_whose_name_it_contains(kind):
    assert chip_of(SimpleNamespace(device_kind=kind)) is None


def test_a_users_xla_flag_wins_over_our_option(monkeypatch):
    gpu = SimpleNamespace(platform="gpu")
    assert devices.compiler_options(gpu) == {"xla_gpu_enable_triton_gemm": False}
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    assert devices.compiler_options(gpu) == {}


@pytest.mark.parametrize(
    ("variables", "own"),
    [
        ({"SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
        ({"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu=2"}, [0, 1]),
        ({"SLURM_STEP_NUM_NODES": "4"}, [0, 1]),
        ({"SLURM_TRES_PER_TASK": "cpu=8"}, None),  # The tasks share what they see, and JAX gives each one GPU.
    ],
)
def test_a_slurm_task_takes_the_gpus_that_are_its_own(variables, own, monkeypatch):
    calls = []
    job = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "1", "SLURM_LOCALID": "3"}
    monkeypatch.setattr("jax.distributed.initialize", lambda **options: calls.append(options))
    for name, value in (job | {"CUDA_VISIBLE_DEVICES": "6,7"} | variables).items():
        monkeypatch.setenv(name, value)
    distributed.join(distributed.DistributedConfig())
    assert calls == [{"local_device_ids": own}]


@pytest.mark.parametrize(
    ("variables", "chips", "joins"),
    [
        ({}, 0, False),
        ({"SLURM_NTASKS": "4"}, 0, False),
        ({"SLURM_STEP_NUM_TASKS": "1"}, 0, False),
        ({"SLURM_STEP_NUM_TASKS": "4"}, 0, True),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, 0, True),
        ({"JAX_PLATFORMS": ""}, 0, False),
        ({"JAX_PLATFORMS": ""}, 4, True),
        ({}, 4, False),
    ],
)
def test_only_local_evidence_starts_cluster_detection(variables, chips, joins, monkeypatch):
    calls = []
    monkeypatch.setattr("jax.distributed.initialize", lambda **options: calls.append(options))
    monkeypatch.setattr("jax._src.hardware_utils.num_available_tpu_chips_and_device_id", lambda: (chips, None))
    monkeypatch.delenv("TPU_WORKER_HOSTNAMES", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    distributed.join(distributed.DistributedConfig())
    assert bool(calls) == joins


def test_the_usable_memory_is_that_of_the_smallest_device(monkeypatch):
    gpus = [SimpleNamespace(platform="gpu", memory_stats=lambda n=gib: {"bytes_limit": n << 30}) for gib in (60, 30)]
    mesh = SimpleNamespace(devices=SimpleNamespace(flat=gpus), local_devices=gpus)
    monkeypatch.setattr(devices, "jax", SimpleNamespace(devices=lambda: gpus))
    assert devices.usable_memory(mesh) == 30 << 30
