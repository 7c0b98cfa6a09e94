import pytest

from helpers import tuning, write_tasks
from jax_mlm import train


@pytest.fixture(scope="session")
def beir(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))["embed"]


@pytest.fixture(scope="session", params=["splade", "colbert"])
def retriever(request, finished, beir, tmp_path_factory):
    overrides = tuning(
        finished,
        beir,
        tmp_path_factory.mktemp("retriever") / "run",
        data__train=f"{beir}@test",
        data__validation=None,
        data__holdout=0,
        data__negatives_from="bm25",
        data__length=48,
        model__dropout=0,
        train__batch_size=6,
        train__steps=120,
        evaluation__every=120,
    )
    return train(request.param, overrides).folder
