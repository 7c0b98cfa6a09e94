"""No cloud look-ups, no network, and nothing written outside temporary folders."""

import atexit
import json
import os
import shutil
import tempfile

os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    NO_GCE_CHECK="true",
    ENABLE_RUNTIME_UPTIME_TELEMETRY="0",
    HF_HUB_OFFLINE="1",
    # The models are tiny, so the time goes into compiling them.
    XLA_FLAGS="--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true",
)
scratch = tempfile.mkdtemp(prefix="jax_mlm_tests_")
atexit.register(shutil.rmtree, scratch, ignore_errors=True)
os.environ.update(XDG_CACHE_HOME=scratch, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.1")
# The workers inherit it, and so share what they compile.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{scratch}/compiled"

import hypothesis  # noqa: E402
import jax  # noqa: E402
import pytest  # noqa: E402

from helpers import sentences, settings  # noqa: E402
from jax_mlm.cli.main import main  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """A process has one number of devices, so the tests that need eight run by themselves."""
    if config.option.markexpr == "several_devices":
        jax.config.update("jax_num_cpu_devices", 8)


def pytest_runtest_setup(item):
    if item.get_closest_marker("several_devices") and jax.device_count() < 8:
        pytest.skip("it needs eight devices: run `pytest -m several_devices`")


@pytest.fixture
def run_json(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text("\n".join(sentences(150)))
    return path


@pytest.fixture(scope="session")
def finished(corpus, tmp_path_factory):
    """A masked run of ten steps that keeps steps 4, 8 and 10. Tests that change it work on a copy."""
    from jax_mlm import train

    return train(None, settings(corpus, tmp_path_factory.mktemp("finished") / "run"))
