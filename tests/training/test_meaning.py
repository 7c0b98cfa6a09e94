"""A run means the same on any machine and at any length, and it says what its scores can and cannot show."""

import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest

from helpers import job_of, logged, settings, tuning, weights, write_tasks
from jax_mlm import InputError, load, train
from jax_mlm.cli.main import main
from jax_mlm.models import Execution
from jax_mlm.parallel.sharding import MeshConfig, make_mesh
from jax_mlm.runs import Progress, RunDir, checkpoints, diagnose, doubt, read_progress
from jax_mlm.training import trainer
from jax_mlm.training.best_step import keep_if_best
from jax_mlm.training.document_pipeline import DocumentPipeline
from jax_mlm.training.microbatches import place_rows
from jax_mlm.training.step import TrainStep
from jax_mlm.utils import TrainingError

RAMP = {"train__batch_size": 64, "train__device_tokens": 512, "train__ramp_steps": 100, "train__steps": 120}


def pipeline_on(devices, overrides):
    job = job_of(None, overrides)
    step = TrainStep(job.objective, Execution(), job.config.optimizer, make_mesh(MeshConfig(), jax.devices()[:devices]))
    pipeline = DocumentPipeline(job, place_rows(job.config.train, step))
    pipeline.steps = pipeline.count_steps()
    return pipeline


def as_format_1(run, *missing):
    """Rewrites the run's record as a release of that format would have, which did not know the `missing` keys."""
    record = json.loads((run / "run.json").read_text()) | {"format": 1}
    for part in (record, *record["sources"]):
        for key in ("command", *missing):
            part.pop(key, None)
    (run / "run.json").write_text(json.dumps(record))


def rows_of(pipeline, step):
    batch = pipeline.batch(step)
    used = batch["segments"].any(-1)
    assert not used[pipeline.place(batch, step)[1] :].any()
    return batch["tokens"][used]


@pytest.mark.several_devices
def test_a_ramp_gives_the_same_batches_on_any_number_of_devices(corpus, tmp_path):
    pipelines = [pipeline_on(devices, settings(corpus, tmp_path, **RAMP)) for devices in (1, 2, 8)]
    for step, size in ((0, 8), (50, 32), (100, 64)):
        first, *others = (rows_of(pipeline, step) for pipeline in pipelines)
        assert len(first) == size and all(np.array_equal(first, other) for other in others)


@pytest.mark.several_devices
def test_a_released_run_keeps_the_ramp_of_the_mesh_that_it_began_on(corpus, tmp_path):
    """On four devices, the released version began with half of the batch. That is what two microbatches give now."""
    ramp = RAMP | {"train__steps": 3}
    run = tmp_path / "run"
    train(None, settings(corpus, run, **ramp | {"train__device_tokens": None, "train__microbatches": 2}))
    as_format_1(tmp_path / "run", "ramp_parts")
    config = tmp_path / "run/config.yaml"
    config.write_text(
        config.read_text()
        .replace("microbatches: 2", "microbatches: 1")
        .replace("device_tokens: null", "device_tokens: 512")
    )
    for devices in (1, 8):
        assert len(rows_of(pipeline_on(devices, settings(corpus, run, **ramp)), 2)) == 32


@pytest.mark.long
def test_a_branch_at_another_length_goes_on_at_the_same_share_of_the_epoch(finished, corpus, tmp_path):
    branch = settings(
        corpus, tmp_path / "run", init_from=finished.folder, init_optimizer=True, data__length=256, train__steps=1
    )
    train("modern_tiny", branch)
    before, after = pipeline_on(8, settings(corpus, tmp_path / "new")), pipeline_on(8, branch)
    start = read_progress(RunDir(tmp_path / "run").checkpoints).rows - 16
    assert start / after.order.rows.per_epoch == pytest.approx(
        160 / before.order.rows.per_epoch, abs=1 / after.order.rows.per_epoch
    )


@pytest.mark.long
def test_the_start_is_kept_if_training_only_harms(finished, tmp_path, capsys):
    data = write_tasks(tmp_path)
    good = train("embed", tuning(finished, data["embed"], tmp_path / "good"))
    wrong = tmp_path / "wrong.csv"
    wrong.write_text("query,positive\nThe cat,It barks.\nThe dog,It moos.\nThe cow,It purrs.\n")
    changes = {"data__validation": str(data["embed"]), "checkpoint__every": 20}
    run = train("embed", tuning(good, wrong, tmp_path / "run", **changes))
    assert run.metrics["step"] == 0 and run.metrics["examples"] == 6 and run.metrics["mrr_low"] < run.metrics["mrr"]
    assert "No step beat the starting weights" in capsys.readouterr().err
    np.testing.assert_equal(weights(run), weights(good))


def test_a_run_that_only_saved_its_start_may_change_its_settings(finished, tmp_path, monkeypatch):
    overrides = tuning(finished, write_tasks(tmp_path)["classify"], tmp_path / "run", train__steps=1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(trainer.Trainer, "_launch", lambda *args, **options: 1 / 0)
        train("classify", overrides)
    assert (tmp_path / "run/checkpoints/0").exists() and train("classify", overrides | {"seed": 1}).step == 1


@pytest.mark.long
def test_a_released_run_with_a_class_that_is_now_doubted_resumes_without_its_cache(finished, tmp_path):
    (data := tmp_path / "a.csv").write_text("text,label\n" + "The cat,None\nThe dog,some\n" * 4)
    overrides = tuning(finished, data, tmp_path / "run", train__steps=1, data__cache_dir=str(tmp_path / "cache"))
    train("classify", overrides | {"data.skip_labels": []})
    as_format_1(tmp_path / "run", "rules", "later_stages")
    config = tmp_path / "run/config.yaml"
    config.write_text(config.read_text().replace("skip_labels: []", "skip_labels: null"))
    shutil.rmtree(tmp_path / "cache")
    assert train("classify", overrides | {"train.steps": 2}).step == 2


def test_a_random_head_wins_only_if_training_is_clearly_worse(corpus, tmp_path):
    job = job_of(None, settings(corpus, tmp_path))
    job.objective.metric, start = "accuracy", Progress(step=5, best_step=0, best_score=[0.8, -0.7])
    cases = [(True, 0.95, 0.9, True), (True, 0.7, 0.9, False), (True, 0.7, 0.5, True), (False, 0.95, 0.5, False)]
    for random, high, loss, expected in cases:
        job.record["partly_random"] = random
        assert keep_if_best(job, replace(start), {"loss": loss, "accuracy": 0.6, "accuracy_high": high}) == expected


def test_a_test_split_does_not_choose_among_steps_that_it_cannot_tell_apart(finished, tmp_path):
    data = write_tasks(tmp_path)["embed"]
    job = job_of("embed", tuning(finished, data, tmp_path / "run"))
    progress, line = Progress(step=9, best_step=5, best_score=[0.8, -0.7]), {"examples": 99, "loss": 0.9, "mrr": 0.75}
    assert not keep_if_best(job, progress, line | {"mrr_high": 0.79})
    assert keep_if_best(job, progress, line | {"mrr_high": 0.85}) and progress.best_step == 9


def test_a_run_says_when_it_cannot_tell():
    def lines(margin):
        scores = [{"f1": x, "f1_low": x - margin, "f1_high": x + margin} for x in (0.5, 0.7)]
        return [{"step": step, "split": "validation", "examples": 9} | own for step, own in enumerate(scores)]

    assert "9 held-out examples cannot tell" in doubt(lines(0.3), {"metric": "f1"}, 1)
    assert not doubt(lines(0.1), {"metric": "f1"}, 1)


@pytest.mark.parametrize("loss", [float("nan"), float("inf"), None])
def test_a_held_out_loss_that_is_not_finite_gets_a_warning(loss):
    assert "not finite" in diagnose([{"step": 4, "split": "validation", "loss": loss}])["diverging"]


def test_a_finished_run_whose_last_line_is_cut_gives_the_last_steps_score(finished, corpus, tmp_path):
    path = shutil.copytree(finished, tmp_path / "run") / "metrics.jsonl"
    path.write_bytes(path.read_bytes()[:-30])
    metrics = train(None, settings(corpus, tmp_path / "run")).metrics
    assert (metrics["step"], metrics["loss"]) == (10, logged(finished, "validation")[-1])


@pytest.mark.parametrize("name", ["lr[1]", "a\\b", "all*"])
def test_a_folder_whose_checkpoints_could_not_be_read_is_refused_at_once(name, corpus, tmp_path):
    with pytest.raises(InputError, match="in its path"):
        train(None, settings(corpus, tmp_path / name))
    assert not list(tmp_path.iterdir())


def test_a_trial_checkpoint_must_be_read_back_before_anything_else(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_restore", lambda *args: 1 / 0)
    with pytest.raises(TrainingError, match="could not be read back"):
        train(None, settings(tmp_path / "no corpus", tmp_path / "run"))


def test_prepare_makes_a_damaged_shard_again(corpus, tmp_path, run_json):
    command = ["prepare", f"data.train={corpus}", f"data.cache_dir={tmp_path}", "model.vocab_size=400"]
    before, shard = run_json(*command), next(tmp_path.glob("tokens/*/00000-00000.safetensors"))
    whole = shard.read_bytes()
    for lost in ([], [shard.with_name("manifest.json")]):
        shard.write_bytes(whole[:100])
        list(map(type(shard).unlink, lost))
        assert run_json(*command) == before and shard.read_bytes() == whole


def test_control_codes_in_labels_and_names_never_reach_the_terminal(finished, tmp_path, capsys):
    data = tmp_path / "a\x1b[2J\nb.jsonl"
    data.write_text(
        "".join(json.dumps({"text": f"The cat {n}", "label": f"\x1b[31m{n % 2}\nx"}) + "\n" for n in range(8))
    )
    train("classify", tuning(finished, data, tmp_path / "run", train__steps=1))
    assert main(["predict", str(tmp_path / "run"), "The cat"]) == 0 and main(["predict", f"{data}x", "a"]) == 2
    out, err = capsys.readouterr()
    assert "\x1b" not in out + err and "\nb.jsonl" not in err and out.count("\n") == 1
    assert r"2 labels: \x1b[31m0\nx (4), \x1b[31m1\nx (4)" in err
    assert load(tmp_path / "run").labels == ("\x1b[31m0\nx", "\x1b[31m1\nx")
