"""The settings that a command takes for its own process."""

import os
import subprocess
import sys

import pytest

from helpers import ROOT, arguments, settings
from jax_mlm.cli.process import cpu_devices
from jax_mlm.config.request import read_request


@pytest.mark.parametrize(
    ("config", "overrides", "cores", "devices"),
    [
        ("pretrain_small", [], 2, 2),
        ("pretrain_small", [], 8, 8),
        ("pretrain_small", ["train.batch_size=3"], 2, 1),
        ("pretrain_small", ["init_from=any"], 2, 1),
        ("pretrain_small", ["train.microbatches=4"], 2, 1),
        ("modernbert_base", [], 2, 1),
        ("classify", [], 2, 1),
    ],
)
def test_only_a_small_new_model_gets_a_device_for_each_core(config, overrides, cores, devices):
    assert cpu_devices(read_request(config, overrides).draft, cores) == devices


def python(tmp_path, *words):
    environment = {name: value for name, value in os.environ.items() if "COMPIL" not in name}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    done = subprocess.run([sys.executable, *words], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.long
def test_a_repeated_command_compiles_nothing_and_replaces_damaged_programs(finished, tmp_path):
    def programs():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("jax_mlm/*/*-cache")}

    command = "-m", "jax_mlm", "embed", finished.folder, "The cat purrs."
    first = python(tmp_path, *command)
    stored = programs()
    second = python(tmp_path, *command)
    assert stored
    assert programs() == stored
    assert (second.stdout, second.stderr) == (first.stdout, "")
    for path in stored:
        path.write_bytes(path.read_bytes()[:100])
    mended = python(tmp_path, *command)
    assert (mended.stdout, mended.stderr) == (first.stdout, "")
    assert all(path.stat().st_size > 100 for path in programs())


@pytest.mark.long
def test_a_program_that_trains_keeps_its_own_settings(corpus, tmp_path):
    overrides = arguments(settings(corpus, tmp_path / "run", train__steps=1))
    program = f"""
import gc, jax
from jax_mlm.cli.main import main
before = gc.get_threshold()
assert main(["train", *{overrides}]) == 0
assert (gc.get_threshold(), jax.device_count(), jax.config.jax_compilation_cache_dir) == (before, 1, None)
"""
    assert "Done: 1 steps" in python(tmp_path, "-c", program).stdout
