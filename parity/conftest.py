"""Comparisons with transformers on PyTorch. They download small models; `--base` adds the base-size ones."""

import os

import pytest

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true")


def pytest_addoption(parser):
    parser.addoption("--base", action="store_true", help="also compare the base-size models (2 GB of downloads)")
    parser.addoption("--draws", type=int, default=48, help="how many model folders with random settings to compare")
    parser.addoption("--corpus", help="a corpus on which to continue a released model (default: the built-in text)")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--base"):
        items[:] = [item for item in items if not item.get_closest_marker("base")]


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--draws")))


def pytest_configure(config):
    if not config.getoption("--base"):  # With small models, nearly all of the time is compilation.
        os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    config.addinivalue_line("markers", "base: needs a base-size model")


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
        yield
