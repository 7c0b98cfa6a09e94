"""Each tracker's real client, offline."""

import json

import pytest

from helpers import logged, settings
from jax_mlm import train
from jax_mlm.runs.trackers import Trackers
from jax_mlm.utils.storage import as_path


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables |= {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "CACHE", "DATA")}
    for name, value in (variables | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


def wandb_records(path):
    """The messages of an offline run. They are in blocks of 32 KiB, in pieces that each have a 7-byte header."""
    content, at, message = path.read_bytes(), 7, b""
    while (at := at + (-at % 32768 if -at % 32768 < 7 else 0)) < len(content):
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        message, at = message + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # A whole message, or its last piece.
            yield message
            message = b""


def wandb_losses(path):
    from wandb.proto.wandb_internal_pb2 import Record

    for data in wandb_records(path):
        row = {
            "/".join(item.nested_key) or item.key: json.loads(item.value_json)
            for item in Record.FromString(data).history.item
        }
        if "train/loss" in row:
            yield row["step"], row["train/loss"]


def test_a_resumed_run_goes_on_in_the_same_tracked_runs(corpus, tmp_path, capsys):
    import mlflow

    for steps in (4, 6):
        run = train(None, settings(corpus, tmp_path / "run", train__steps=steps, train__trackers=["wandb", "mlflow"]))
    assert "failed" not in capsys.readouterr().err
    ids, expected = json.loads((tmp_path / "run/trackers.json").read_text()), list(enumerate(logged(run), 1))
    client = mlflow.MlflowClient()
    [tracked] = client.search_runs(client.get_experiment_by_name("jax-mlm").experiment_id)
    assert (tracked.info.run_id, tracked.info.status, tracked.data.params["seed"]) == (ids["mlflow"], "FINISHED", "0")
    assert [(x.step, x.value) for x in client.get_metric_history(ids["mlflow"], "train/loss")] == expected
    files = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert {path.name for path in files} == {f"run-{ids['wandb']}.wandb"}
    assert [row for path in files for row in wandb_losses(path)] == expected


def test_mlflow_takes_any_metrics_name(tmp_path):
    import mlflow

    trackers = Trackers(["mlflow"], as_path(tmp_path), {}, False, pytest.fail)
    trackers.write({"step": 1, "split": "validation", "ndcg@10": 0.5, "f1_class": "fraud", "a (b)/c": 1})
    trackers.write({"step": 2, "split": "train", "loss": 3.0})
    trackers.close(finished=True)
    stored = mlflow.MlflowClient().get_run(json.loads((tmp_path / "trackers.json").read_text())["mlflow"])
    assert stored.data.metrics == {"validation/ndcg_at_10": 0.5, "validation/a _b_/c": 1, "train/loss": 3}
