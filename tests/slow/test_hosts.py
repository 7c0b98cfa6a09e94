"""Faults that only one of two hosts sees."""

import shutil
import socket
import time

import pytest

from helpers import assert_close, logged, output_of, settings, start_training, tuning, write_tasks
from jax_mlm import train

FLAKY = """
import jax
from jax_mlm.training.document_pipeline import DocumentPipeline
from jax_mlm.utils import TrainingError

def batch(self, step, real=DocumentPipeline.batch):
    if step == 20 and jax.process_index() == FAILING:
        raise TrainingError("the disk went away")
    return real(self, step)

DocumentPipeline.batch = batch
"""


def on_two_hosts(overrides, status, corpora):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = {"distributed.coordinator": f"127.0.0.1:{probe.getsockname()[1]}", "distributed.processes": 2}
    own = [{"distributed.process": i, "data.train": str(corpus)} for i, corpus in enumerate(corpora)]
    hosts = [start_training(overrides | cluster | changes, devices=1) for changes in own]
    try:
        return [output_of(host, status) for host in hosts]
    finally:
        hosts[1].kill()


def test_own_copies_of_the_corpus_and_one_hosts_damaged_shard(corpus, tmp_path):
    copies = [shutil.copy(corpus, tmp_path / name) for name in ("a.txt", "b.txt")]
    overrides = settings(corpus, tmp_path / "run", mesh__fsdp=2)
    on_two_hosts(overrides, 0, copies)
    losses = logged(tmp_path / "run")
    for path in (tmp_path / "run").glob("checkpoints/10/params/ocdbt.process_1/d/*"):
        path.write_bytes(path.read_bytes()[:100])
    assert "step 10 is damaged" in on_two_hosts(overrides, 0, copies)[0]
    assert_close(logged(tmp_path / "run"), losses, 0)


def test_two_hosts_run_stages_with_probes_and_new_tokens_as_one_does(finished, corpus, tmp_path):
    stages = [{"share": 0.5}, {"share": 0.5, "data.length": 32, "init_optimizer": True}]
    changes = {"stages": stages, "evaluation__probes": str(write_tasks(tmp_path)["classify"]), "evaluation__every": 10}
    (tmp_path / "new.txt").write_text(corpus.read_text().replace("cat", "caracal"))
    changes |= {"init_from": finished.folder, "data__add_tokens": 4}
    two, one = (settings(tmp_path / "new.txt", tmp_path / name, **changes) for name in ("two", "one"))
    on_two_hosts(two | {"mesh.fsdp": 2}, 0, [tmp_path / "new.txt"] * 2)
    train("modern_tiny", one)
    for split, name in (("train", "loss"), ("probe", "classify/accuracy")):
        assert_close(logged(tmp_path / "two", split, name), logged(tmp_path / "one", split, name), 1e-4)


def test_two_hosts_start_from_counts_as_one_does(corpus, tmp_path):
    two, one = (settings(corpus, tmp_path / name, train__cooccurrence_start=True) for name in ("two", "one"))
    on_two_hosts(two | {"mesh.fsdp": 2}, 0, [corpus] * 2)
    train(None, one)
    assert_close(logged(tmp_path / "two"), logged(tmp_path / "one"), 1e-4)


def test_one_hosts_error_ends_both_with_its_message(corpus, tmp_path):
    (tmp_path / "thesis.tex").touch()
    assert all("holds other files" in output for output in on_two_hosts(settings(corpus, tmp_path), 2, [corpus] * 2))


@pytest.mark.parametrize("failing", [0, 1])
def test_one_hosts_error_in_mid_training_ends_both_with_its_message(failing, corpus, tmp_path, monkeypatch):
    (tmp_path / "flaky.py").write_text(FLAKY.replace("FAILING", str(failing)))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    started, outputs = (
        time.monotonic(),
        on_two_hosts(settings(corpus, tmp_path / "run", plugins="flaky", train__steps=30), 1, [corpus] * 2),
    )
    assert all("the disk went away" in output and "Traceback" not in output for output in outputs), "\n".join(outputs)
    assert time.monotonic() - started < 90  # JAX's own heartbeat would take 100 s to notice.


@pytest.mark.parametrize("task", ["tag", "embed"])
def test_two_hosts_fine_tune_as_one_does(finished, tmp_path, task):
    changes = {"train__steps": 6, "train__log_every": 1, "train__microbatches": 2, "optimizer__learning_rate": 1e-3}
    changes |= {"data__negatives_from": finished.folder} if task == "embed" else {}
    two, one = (tuning(finished, write_tasks(tmp_path / n)[task], tmp_path / n / "run", **changes) for n in "21")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        two |= {"distributed.coordinator": f"127.0.0.1:{probe.getsockname()[1]}", "distributed.processes": 2}
    hosts = [start_training(two | {"distributed.process": i}, task, devices=1) for i in range(2)]
    try:
        list(map(output_of, hosts))
    finally:
        hosts[1].kill()
    run = train(task, one)
    for split, name in (("train", "loss"), ("validation", "loss"), ("validation", "accuracy")):
        assert_close(logged(two["run_dir"], split, name), logged(run, split, name), 1e-4)
