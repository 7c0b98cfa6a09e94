import os
import re
import shutil
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from helpers import assert_close, assert_same_weights, logged, sentences, settings, weights
from jax_mlm import InputError, train
from jax_mlm.config.schema import CheckpointConfig
from jax_mlm.optim.optimizers import TrainState
from jax_mlm.runs import checkpoints, lock
from jax_mlm.runs import metrics_log as metrics
from jax_mlm.runs.checkpoints import remove_unusable_steps
from jax_mlm.training.setup import devices
from jax_mlm.utils.errors import TrainingError
from jax_mlm.utils.storage import as_path


@pytest.fixture
def copy(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "run"))


def test_a_run_logs_each_step_and_keeps_its_newest_checkpoints(finished):
    assert logged(finished, name="step") == list(range(1, 11)) and logged(finished, "validation", "step") == [
        0,
        2,
        4,
        6,
        8,
        10,
    ]
    assert sorted(os.listdir(Path(finished) / "checkpoints")) == ["10", "4", "8"]
    assert finished.metrics["loss"] < logged(finished, "validation")[0] and finished.metrics["unigram_loss"] > 1
    assert np.all(np.diff(logged(finished, name="flops")) > 0) and min(logged(finished, name="mfu")) > 0
    [events] = (Path(finished) / "tensorboard").iterdir()
    assert events.read_bytes().count(b"train/loss") == 10


@pytest.mark.long
def test_11_held_out_rows_score_the_same_at_any_batch_size(finished, corpus, tmp_path, capsys):
    results, validation = [], tmp_path / "validation.txt"
    validation.write_text("\n".join(f"{line} Again." for line in corpus.read_text().splitlines()))
    for size in (8, 16):
        changes = {"init_from": finished.folder, "evaluation__rows": 11, "train__batch_size": size, "train__steps": 1}
        changes["optimizer__learning_rate"] = size / 500
        run = train(
            "modern_tiny",
            settings(corpus, tmp_path / str(size), data__validation=str(validation), seed=size, **changes),
        )
        results.append(
            [logged(run, "validation", name)[0] for name in ("loss", "accuracy", "unigram_loss", "scored_per_sequence")]
        )
    assert_close(*results)
    assert re.findall(r"rate of (\S+) is high", capsys.readouterr().err) == ["0.032"]
    assert results[0][-1] * 11 == pytest.approx(round(results[0][-1] * 11))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model__width": 32}, "model.width is 16 there, not 32"),
        ({"seed": 1}, "seed is 0 there"),
        ({"objective__kind": "electra"}, "objective.kind is masked"),
        ({"data__train": __file__}, r"test_trainer\.py has 1 file"),
        ({"train__steps": 5}, "past the 5 asked for"),
    ],
)
def test_a_different_run_is_refused_and_changes_nothing(changes, message, copy, corpus):
    before = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match=message):
        train(None, settings(corpus, copy, **changes))
    assert all(path.read_bytes() == content for path, content in before.items())


def test_a_corpus_may_move_or_go_but_not_change(copy, corpus, tmp_path):
    moved = tmp_path / "moved.txt"
    moved.write_text(corpus.read_text().replace("cat", "cow", 1))
    with pytest.raises(InputError, match="not the text that it was trained on"):
        train(None, settings(moved, copy))
    shutil.copy(corpus, moved)
    shutil.rmtree(copy / "checkpoints" / "10")
    train(None, settings(moved, copy))
    moved.unlink()
    shutil.rmtree(copy / "checkpoints" / "10")
    assert train(None, settings(moved, copy)).step == 10


def test_a_folder_with_other_files_is_refused(corpus, tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(InputError, match=r"holds other files \(thesis\.tex"):
        train(None, settings(corpus, tmp_path))


@pytest.mark.parametrize("damage", ["zeroed", "deleted", "checksum"])
def test_a_damaged_newest_checkpoint_gives_way_to_the_last_whole_one(damage, copy, finished, corpus, capsys):
    newest = copy / "checkpoints" / "10"
    for path in [path for path in (newest / "optimizer").rglob("d/*") if path.is_file()]:
        if damage == "zeroed":
            path.write_bytes(bytes(path.stat().st_size))
        elif damage == "deleted":
            path.unlink()
    if damage == "checksum":
        shutil.copy(copy / "checkpoints/8/progress/metadata", newest / "progress/metadata")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 11, "spl')
    run = train(None, settings(corpus, copy))
    assert "step 10 is damaged" in capsys.readouterr().err
    assert_same_weights(run, finished)
    assert logged(run) == logged(finished)


@pytest.mark.parametrize("name", ["ABORTED", "UNAVAILABLE", "RESOURCE_EXHAUSTED"])
def test_a_runs_name_does_not_decide_what_counts_as_damage(name, copy, finished, capsys):
    run = copy.rename(copy.with_name(name))
    for path in (run / "checkpoints/10/params").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:40])
    assert_close(weights(run), weights(finished, 8), 0)
    assert "step 10 is damaged" in capsys.readouterr().out


@pytest.mark.parametrize("fault", [OSError("Forbidden"), FileNotFoundError("gone"), ValueError("DATA_LOSS"), "bit"])
def test_a_read_that_fails_once_is_no_proof_of_damage(fault, copy, corpus, monkeypatch):
    restore, faults = checkpoints._restore, [fault]

    def unreliable(path, targets):
        items, record = restore(path, targets)
        if faults == ["bit"] and faults.pop():
            items["params"]["token_head.bias"] += 1
        elif faults:
            raise faults.pop()
        return items, record

    monkeypatch.setattr(checkpoints, "_restore", unreliable)
    with pytest.raises(TrainingError, match=r"step 10 .* is whole, but reading it failed"):
        train(None, settings(corpus, copy, train__steps=12))
    assert sorted(os.listdir(copy / "checkpoints")) == ["10", "4", "8"]


@pytest.mark.parametrize("fault", [RuntimeError("can't start new thread"), ValueError("RESOURCE_EXHAUSTED: files")])
def test_an_unknown_error_from_the_copy_is_no_proof_either(fault, copy, monkeypatch):
    def fails(*args):
        raise fault

    monkeypatch.setattr(checkpoints, "_restore", fails)
    with pytest.raises(TrainingError, match="Nothing was deleted"):
        remove_unusable_steps(as_path(copy / "checkpoints"), 8)
    assert (copy / "checkpoints/10").exists()


def test_only_unfinished_and_damaged_steps_are_cleared_away(copy):
    folder = as_path(copy / "checkpoints")
    (folder / "12.orbax-checkpoint-tmp").mkdir()
    (folder / "notes.txt").touch()
    (folder / "10/progress/metadata").write_text("{")
    remove_unusable_steps(folder, 8)
    with pytest.raises(TrainingError, match="whole checkpoint of the later step 8"):
        remove_unusable_steps(folder, 4)
    assert sorted(os.listdir(folder)) == ["4", "8", "notes.txt"]


def test_a_failed_save_writes_nothing_after_its_error(tmp_path, monkeypatch):
    """Orbax reports a fault in its own metadata at once, while the arrays' save is still on its way."""
    writer = checkpoints.CheckpointWriter(as_path(tmp_path), CheckpointConfig())
    store, faults = writer._manager._non_blocking_metadata_store, [OSError("refused")]
    update, wait = store.update, store.wait_until_finished

    def fail_once_in_the_background():
        if faults and threading.current_thread() is not threading.main_thread():
            raise faults.pop()
        wait()

    def slow_update(*args, **kwargs):
        time.sleep(0.3)
        update(*args, **kwargs)

    monkeypatch.setattr(store, "wait_until_finished", fail_once_in_the_background)
    monkeypatch.setattr(store, "update", slow_update)
    arrays = {"weight": jax.numpy.ones(4)}
    writer.save(TrainState(arrays, arrays), checkpoints.Progress())
    with pytest.raises(TrainingError, match="refused"):
        writer.close()
    at_the_error = sorted(tmp_path.rglob("*"))
    time.sleep(1)
    assert sorted(tmp_path.rglob("*")) == at_the_error


@pytest.mark.parametrize("recovers", [True, False])
@pytest.mark.long
def test_a_failed_upload_of_the_logs_delays_and_loses_nothing(recovers, corpus, tmp_path, monkeypatch, capsys):
    write, run, failed = metrics.write_bytes, tmp_path / "run", []

    def hangs_until_the_last_save(path, data):
        if path.is_relative_to(run) and not (recovers and failed):
            for _ in range(3000):
                if not (run / "checkpoints/10").exists():
                    time.sleep(0.02)
            failed.append((run / "checkpoints/10").exists())
            raise ConnectionError("the bucket is away")
        write(path, data)

    monkeypatch.setattr(metrics, "is_remote", lambda path: True)
    monkeypatch.setattr(metrics, "UPLOAD_SECONDS", 0)
    monkeypatch.setattr(metrics, "write_bytes", hangs_until_the_last_save)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert train(None, settings(corpus, run)).metrics["step"] == 10 and all(failed)
    notes = capsys.readouterr().err
    logs = run if recovers else re.search(r"logs are kept in (\S+)\. Copy", notes)[1]
    assert "the bucket is away" in notes and logged(logs, name="step") == list(range(1, 11))


@pytest.mark.parametrize(("folder", "remote"), [("gs://bucket/compiled", True), ("/disk/compiled", False)])
def test_xlas_own_caches_are_not_sent_to_a_bucket(folder, remote, monkeypatch):
    config = {"jax_compilation_cache_dir": None}
    fake = SimpleNamespace(values=config, update=config.__setitem__)
    monkeypatch.setattr(devices, "jax", SimpleNamespace(config=fake, default_backend=lambda: "gpu"))
    devices.keep_compiled_programs(folder)
    assert config.pop("jax_compilation_cache_dir") == folder and config.keys() <= jax.config.values.keys()
    assert config == ({"jax_persistent_cache_enable_xla_caches": "none"} if remote else {})


@pytest.mark.long
def test_a_cpu_with_bfloat16_uses_it_but_not_for_a_run_begun_in_float32(copy, finished, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("jax_mlm.parallel.devices.cpu_has_bfloat16", lambda: True)
    shutil.rmtree(copy / "checkpoints/10")
    assert_same_weights(train(None, settings(corpus, copy, compute__dtype="auto")), finished)
    narrow = train(None, settings(corpus, tmp_path / "new", compute__dtype="auto"))
    assert logged(narrow) != logged(finished)
    assert_close(logged(narrow), logged(finished), 0.01)


@pytest.mark.long
def test_a_series_of_non_finite_steps_stops_the_run_and_is_not_saved(corpus, tmp_path):
    with pytest.raises(TrainingError, match="10 steps in a row were not finite"):
        train(
            None,
            settings(
                corpus,
                tmp_path / "run",
                optimizer__learning_rate=1e30,
                train__steps=30,
                checkpoint__every=1,
                train__log_every=50,
            ),
        )
    assert logged(tmp_path / "run", name="skipped_steps") == [10] and logged(tmp_path / "run")[-1] is None
    assert os.listdir(tmp_path / "run" / "checkpoints") == ["1"]
    assert all(np.isfinite(value).all() for value in weights(tmp_path / "run").values())


def test_out_of_memory_names_the_settings(corpus, tmp_path):
    def exhaust(line):
        raise ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 TiB")

    with pytest.raises(TrainingError, match=r"train\.microbatches, compute\.remat"):
        train(None, settings(corpus, tmp_path / "run"), on_metrics=exhaust)


def test_a_second_trainer_is_refused(copy, corpus):
    with lock.exclusive(as_path(copy), print), pytest.raises(InputError, match="another trainer"):
        train(None, settings(corpus, copy))


def test_a_live_heartbeat_refuses_and_a_dead_one_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)
    folder = as_path(tmp_path)
    (folder / ".heartbeat").write_text("a trainer that was killed")
    with (
        lock.heartbeat(folder, print),
        pytest.raises(InputError, match="another trainer"),
        lock.heartbeat(folder, print),
    ):
        pass
    assert not (folder / ".heartbeat").exists()


@pytest.mark.long
def test_a_corpus_smaller_than_a_batch_trains(tmp_path, capsys):
    (tmp_path / "one.txt").write_text(sentences(1)[0])
    run = train(None, settings(tmp_path / "one.txt", tmp_path / "run"))
    assert run.step == 10 and run.metrics == {} and "80.00 passes" in capsys.readouterr().err


@pytest.mark.long
def test_a_branch_with_its_optimizer_goes_on_as_the_parent_would(finished, corpus, tmp_path):
    changes = {"init_from": finished, "init_step": 8, "init_optimizer": True, "train__steps": 2}
    branch = train(
        "modern_tiny",
        settings(corpus, tmp_path / "run", optimizer__decay_share=1, optimizer__learning_rate=5e-3 * 2 / 3, **changes),
    )
    assert_close(weights(branch), weights(finished), 1e-6)


def test_a_passing_read_error_costs_no_checkpoint(copy, corpus, monkeypatch):
    def unreachable(*args):
        raise ConnectionError("503")

    monkeypatch.setattr("jax_mlm.runs.checkpoints._restore", unreachable)
    with pytest.raises(TrainingError, match="try again"):
        train(None, settings(corpus, copy, train__steps=12))
    assert sorted(os.listdir(copy / "checkpoints")) == ["10", "4", "8"]


def test_the_output_bias_starts_as_the_unigram_model(corpus, tmp_path):
    run = train(
        None, settings(corpus, tmp_path / "run", train__steps=1, optimizer__learning_rate=0, train__unigram_start=True)
    )
    assert run.metrics["loss"] == pytest.approx(run.metrics["unigram_loss"], abs=0.05)
    assert run.metrics["loss"] < np.log(420) - 1 and np.isfinite(weights(run)["token_head.bias"]).all()
