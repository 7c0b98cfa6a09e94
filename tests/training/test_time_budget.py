"""`train.minutes`, and the sizes that `pretrain` derives from it."""

from itertools import count
from types import SimpleNamespace

import pytest

from helpers import assert_same_weights, config_of, job_of, settings, write_tasks
from jax_mlm import InputError, load, plan, train
from jax_mlm.config import sizing
from jax_mlm.config.checking import by_key
from jax_mlm.config.request import read_request
from jax_mlm.runs import RunDir
from jax_mlm.training.setup import derived, time_budget
from jax_mlm.training.setup.stages import stages_of
from jax_mlm.utils import Hosts

CPU = 4e11  # FLOP/s at its peak.


@pytest.fixture
def clock(monkeypatch):
    """A machine on which a step takes `step` seconds, and everything before the steps takes `start`."""
    clock = SimpleNamespace(step=1.0, start=0.0)
    ticks = count()
    fake = SimpleNamespace(perf_counter=lambda: next(ticks) * clock.step, monotonic=lambda: clock.start)
    monkeypatch.setattr(time_budget, "time", fake)
    monkeypatch.setattr("jax_mlm.training.train.time", SimpleNamespace(monotonic=lambda: 0.0))
    return clock


def timed(overrides, minutes):
    return {key: value for key, value in overrides.items() if key != "train.steps"} | {"train.minutes": minutes}


def sized(corpus, tmp_path, monkeypatch, peak=CPU, **changes):
    monkeypatch.setattr(derived, "peak_flops_of_all", lambda dtype: peak)
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return {"data.train": str(corpus), "run_dir": str(tmp_path / "run")} | changes


@pytest.mark.long
def test_a_run_takes_the_steps_that_fit_and_a_slower_machine_resumes_the_same_run(corpus, tmp_path, clock, capsys):
    overrides = timed(settings(corpus, tmp_path / "timed", evaluation__rows=8), 0.25)
    clock.start = 4
    run = train(None, overrides)
    # Of 15 s, 4 are gone. Six evaluations of 8 rows cost as much as one step of 16 rows, which has three passes.
    assert run.step == RunDir(run).record["derived"]["train.steps"] == 10
    assert "train.steps=10" in capsys.readouterr().err
    assert_same_weights(run, train(None, settings(corpus, tmp_path / "counted")))  # The timed steps leave no trace.

    clock.step = 100
    assert train(None, overrides).step == 10
    assert train(None, overrides | {"train.minutes": 0.3}).step == 12


@pytest.mark.long
def test_a_slow_start_leaves_half_of_the_budget_and_folds_share_it(finished, tmp_path, clock, capsys):
    clock.start = 1000
    data = write_tasks(tmp_path)["classify"]
    overrides = {"init_from": finished, "data.train": data, "data.length": 32, "run_dir": tmp_path / "run"}
    run = train("classify", overrides | {"train.minutes": 0.6})
    assert (run.step, run.metrics["folds"]) == (18 // 3, 3)
    assert "the run ends late" in capsys.readouterr().err


def test_stages_divide_the_minutes():
    stages = stages_of(read_request("modernbert_base", {"train.minutes": 2}), Hosts())
    assert [stage.request.draft.train.minutes for stage in stages] == pytest.approx([1.7, 0.25, 0.05])


@pytest.mark.long
def test_pretrain_stores_its_choice_and_does_not_repeat_a_small_corpus(corpus, tmp_path, monkeypatch, clock):
    overrides = sized(corpus, tmp_path, monkeypatch, train__minutes=6000, optimizer__kind="adamw")
    clock.step = 2000
    monkeypatch.setattr(sizing, "MOST_EPOCHS", 2)
    run = train("pretrain", overrides)
    stored = RunDir(run)
    choice = stored.record["derived"]
    assert choice["model.width"] == min(sizing.WIDTHS)
    assert all(by_key(stored.config)[key] == value for key, value in choice.items() if key != "train.steps")
    planned = plan("pretrain", overrides)
    assert planned["derived"] == choice
    assert 2 <= planned["data"]["sources"][0]["epochs"] < 2.5
    assert load(run).fill("The [MASK]")

    monkeypatch.setattr(sizing, "WIDTHS", (512,))  # The rule may change, but the run does not.
    assert train("pretrain", overrides).step == run.step


def planned_sizes(tmp_path, monkeypatch, size, **changes):
    """`plan` reads only the size of a file, so an empty one can stand for a large corpus."""
    with open(tmp_path / "text.txt", "wb") as file:
        file.write(b"Some words.\n" * 10_000)
        file.truncate(size)
    return plan("pretrain", sized(tmp_path / "text.txt", tmp_path, monkeypatch, **changes))["derived"]


def test_more_time_a_faster_machine_and_more_text_each_allow_a_wider_model(tmp_path, monkeypatch):
    def width(size=1 << 36, minutes=10, peak=CPU):
        return planned_sizes(tmp_path, monkeypatch, size, train__minutes=minutes, peak=peak)["model.width"]

    assert width(minutes=1) < width() < width(minutes=1000) == width(peak=100 * CPU)
    assert width(1 << 20, 1000) < width(1 << 24, 1000) < width(minutes=1000)


def test_a_key_that_is_set_stays_and_the_others_follow_it(tmp_path, monkeypatch):
    choice = planned_sizes(tmp_path, monkeypatch, 1 << 30, model__width=768, train__batch_size=5)
    assert not choice.keys() & {"model.width", "train.batch_size"}
    published = config_of("modernbert_base", {"stages": None})
    for key in ("model.layers", "model.heads", "model.mlp_width", "data.length"):
        assert choice[key] == by_key(published)[key]


def test_longer_rows_keep_the_tokens_of_a_step(tmp_path, monkeypatch):
    usual = planned_sizes(tmp_path, monkeypatch, 1 << 30, model__width=128)
    longer = planned_sizes(tmp_path, monkeypatch, 1 << 30, model__width=128, data__length=2 * usual["data.length"])
    assert longer["train.batch_size"] == usual["train.batch_size"] // 2


def test_a_length_in_tokens_chooses_the_width_that_suits_it(tmp_path, monkeypatch):
    for width in sizing.WIDTHS[:6]:
        tokens = round(sizing.suitable_tokens(width))
        assert planned_sizes(tmp_path, monkeypatch, 1 << 36, train__tokens=tokens)["model.width"] == width


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train__minutes": 0}, "minutes must be above 0"),
        ({"train__minutes": 1, "train__steps": 5}, "exactly one of"),
        ({"optimizer__base_rate": 1e-3}, "needs a number as model.width"),
        ({"objective__kind": "classify"}, "=auto is only for pre-training"),
    ],
)
def test_mistakes_are_named(corpus, tmp_path, monkeypatch, changes, message):
    with pytest.raises(InputError, match=message):
        job_of("pretrain", sized(corpus, tmp_path, monkeypatch, **changes))
