from itertools import pairwise

import numpy as np
import pytest

from helpers import assert_same_weights, logged, sentences, settings, write_tasks
from jax_mlm import InputError, train
from jax_mlm.data import Source
from jax_mlm.evaluation.probes import read_probes
from jax_mlm.linear import PENALTIES, cross_validated, ridge
from jax_mlm.runs import read_metrics
from jax_mlm.utils import Silent
from jax_mlm.utils.storage import as_path


def test_the_penalty_is_that_of_a_plain_generalised_cross_validation():
    random = np.random.default_rng(0)
    x = random.normal(size=(40, 15))
    y = x[:, :2] + 2 * random.normal(size=(40, 2))
    x, y = x - x.mean(0), y - y.mean(0)
    solvers = [np.linalg.solve(x.T @ x + 40 * penalty * np.eye(15), x.T) for penalty in PENALTIES]
    errors = [np.square(y - x @ solver @ y).sum() / (39 - np.trace(x @ solver)) ** 2 for solver in solvers]
    assert 0 < np.argmin(errors) < len(errors) - 1
    np.testing.assert_allclose(ridge(x, y), solvers[np.argmin(errors)] @ y)


def test_a_probe_learns_what_the_features_hold_and_nothing_else():
    random, folds = np.random.default_rng(0), np.arange(400) % 5
    labels, noise = random.integers(2, size=400), random.normal(size=(400, 300))
    for signal, low, high in ((0, 0.4, 0.6), (8, 0.9, 1)):
        features = noise + signal * labels[:, None] * (np.arange(300) < 5)
        assert low <= (cross_validated(features, np.eye(2)[labels], folds).argmax(1) == labels).mean() <= high


@pytest.mark.several_devices
def test_probes_are_scored_at_each_evaluation_and_leave_training_alone(finished, corpus, tmp_path, run_json):
    data, texts = write_tasks(tmp_path), sentences(60)
    rows = "".join(f"{a[:7]}\t{b}\t{ord(a[4]) / 7:.2f}\n" for a, b in pairwise(texts))  # The first text's animal.
    (tmp_path / "pairs.tsv").write_text("sentence1\tsentence2\tscore\n" + rows)
    probes = [data["classify"], data["tag"], data["embed"], tmp_path / "pairs.tsv"]
    run = train(None, settings(corpus, tmp_path / "run", evaluation__probes=probes, evaluation__every=5, mesh__fsdp=1))
    assert_same_weights(run, finished)
    lines = [line for line in read_metrics(as_path(run)) if line["split"] == "probe"]
    assert logged(run, "probe", "step") == [0] * 4 + [5] * 4 + [10] * 4
    last = {key: value for line in lines[-4:] for key, value in line.items()}
    # One word decides each label, so even this model's states hold them.
    assert min(last[key] for key in ("classify/accuracy", "tag/entity_f1", "pairs/spearman")) > 0.8
    searched = run_json("evaluate", run.folder, f"data.validation={data['embed']}")
    assert last["beir/ndcg@10"] == pytest.approx(searched["ndcg@10"])
    run_json("report", run.folder, "--output", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count("<svg") == 8 and "beir/ndcg@10" in page


def test_copies_of_an_example_count_once_and_equal_names_are_told_apart(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        rows = "".join(f"A cat sat {n % 100} times,{'xy'[n % 2]}\n" for n in range(15_000))
        (tmp_path / name / "dev.csv").write_text("text,label\n" + rows)
    probes = read_probes([Source(str(tmp_path / name / "dev.csv")) for name in "ab"], Silent())
    assert {name: len(probe.texts) for name, probe in probes.items()} == {"a_dev": 100, "b_dev": 100}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("text,label\nA cat sat,a\nA dog ran,b\n", "fewer than 20"),
        ("text,label\n" + "".join(f"A cat sat {n} times,a\n" for n in range(30)), "the same label"),
        ("text,label\n" + "".join(f"A cat sat {n} times,id{n}\n" for n in range(30)), "too many different labels"),
    ],
)
def test_a_set_that_cannot_be_a_probe_is_refused(tmp_path, text, message):
    (tmp_path / "set.csv").write_text(text)
    with pytest.raises(InputError, match=f"evaluation.probes: .*{message}"):
        read_probes([Source(str(tmp_path / "set.csv"))], Silent())
