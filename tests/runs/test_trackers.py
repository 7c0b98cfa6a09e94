"""What a tracker's faults may cost. `tests/slow/test_trackers.py` runs the real clients."""

import threading

import pytest

from helpers import settings
from jax_mlm import InputError, train
from jax_mlm.runs import trackers
from jax_mlm.utils.storage import as_path


def tracked(tmp_path, monkeypatch, fault):
    received, notes = [], []

    class Tracker:
        def __init__(self, folder, settings, earlier):
            self.id = "one"

        def log(self, step, metrics):
            fault(step)
            received.append((step, metrics))

        def close(self, finished):
            received.append(finished)

    monkeypatch.setitem(trackers.TRACKERS, "mine", Tracker)
    logs = trackers.Trackers(["mine"], as_path(tmp_path), {}, False, notes.append)
    for step in (1, 2, 3):
        logs.write({"step": step, "split": "train", "loss": step / 2, "unknown": None})
    logs.close(finished=True)
    return received, notes


def test_lines_wait_out_a_fault(tmp_path, monkeypatch):
    faults = iter([0, 1, 1, 1, 1])
    received, [note] = tracked(tmp_path, monkeypatch, lambda step: 1 / next(faults))
    assert received == [*((step, {"train/loss": step / 2}) for step in (1, 2, 3)), True] and "Training goes on" in note


def test_a_tracker_that_hangs_is_left_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(trackers, "CLOSING_SECONDS", 0.2)
    received, [note] = tracked(tmp_path, monkeypatch, lambda step: threading.Event().wait(5))
    assert not received and "does not answer" in note


def test_a_missing_extra_is_named_before_the_run_starts(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("jax_mlm.config.schema.TRACKERS", ("not_installed",))
    with pytest.raises(InputError, match=r"pip install 'jax-mlm\[not_installed\]'"):
        train(None, settings(corpus, tmp_path / "run", train__trackers="not_installed"))
