from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax.numpy as jnp
import pytest

from helpers import MODERN, T5
from jax_mlm.models.attention import xla_attention
from jax_mlm.training import distributed, kernels
from jax_mlm.training.devices import ComputeConfig, chip_of, compute_dtype

TPU = SimpleNamespace(platform="tpu", device_kind="TPU v5 lite")


@pytest.mark.parametrize(
    ("platform", "capability", "dtype"),
    [
        ("cpu", "", "float32"),
        ("gpu", "7.5", "float32"),
        ("gpu", "8.0", "bfloat16"),
        ("gpu", "12.0", "bfloat16"),
        ("tpu", "", "bfloat16"),
    ],
)
def test_bfloat16_only_where_it_is_native(platform, capability, dtype):
    assert compute_dtype("auto", SimpleNamespace(platform=platform, compute_capability=capability)) == jnp.dtype(dtype)


def test_v5e_is_not_taken_for_v5p():
    assert chip_of(TPU).flops < chip_of(SimpleNamespace(device_kind="TPU v5")).flops


def choices(model=MODERN, length=128, **options):
    notes = []
    kernels.choose_execution(ComputeConfig(**options), model, length, TPU, notes.append)
    return notes


def test_each_kind_of_layer_is_checked_on_its_own(monkeypatch):
    def ignores_windows(q, k, v, pattern):
        return xla_attention(q, k, v, replace(pattern, reach=None))

    monkeypatch.setitem(kernels.KERNELS, "tpu", ("Splash", ignores_windows))
    first, second = choices()
    assert first == "Global attention: Splash." and "XLA (Splash failed its check: it is" in second


def test_splash_passes_the_check_in_bfloat16():
    splash = partial(kernels.splash_attention, interpret=True)
    assert kernels.kernel_fault(splash, replace(MODERN, width=128), 128, 16, jnp.bfloat16) is None


def test_a_kernel_that_cannot_run_is_a_reason_and_not_a_crash():
    assert "Error" in kernels.kernel_fault(kernels.cudnn_attention, MODERN, 128, None, jnp.bfloat16)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"model": T5}, "bias"),
        ({"model": replace(MODERN, attention_dropout=0.1)}, "dropout"),
        ({"length": 100}, "multiple of 128"),
        ({"dtype": "float32"}, "bfloat16"),
        ({"attention": "xla"}, "compute.attention"),
    ],
)
def test_the_reason_for_falling_back_is_given(arguments, reason):
    assert reason in choices(**arguments)[0]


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
