import json
import shutil
from html.parser import HTMLParser

import pytest

from jax_mlm import InputError
from jax_mlm.cli.main import main
from jax_mlm.reports.report import report
from jax_mlm.runs.diagnostics import diagnose


def history(train, held_out, waited=0.0):
    lines = [
        {"split": "train", "step": 100 * n, "loss": loss, "seconds": 10.0 * n, "data_wait_seconds": waited}
        for n, loss in enumerate(train, 1)
    ]
    return lines + [
        {"split": "validation", "step": 200 * n, "loss": loss, "unigram_loss": 7} for n, loss in enumerate(held_out)
    ]


FALLING = [7, 6.5, 6, 5.5, 5, 4.5]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([], []),
        (history(FALLING, [8, 6, 5, 4.6]), []),
        (history([7, 6, 5, 4, 9, 4, 4], [8, 6, 5, 4.6]), []),  # One spike.
        (history([7, 7], [8, 6.9]), []),  # Too early to tell.
        (history([7] * 6, [8, 6.9, 6.8, 6.8]), ["plateau"]),
        (history([6, 5, 5, 7, 8, 9], [8, 5, 7, 9]), ["diverging"]),
        (history([6, None], [8]), ["diverging"]),
        (history(FALLING, [8, 6, None]), ["diverging"]),
        (history(FALLING, [8, 5, 5.3, 5.8]), ["overfitting"]),
        (history(FALLING, [8, 5, 7, 8.5]), ["overfitting"]),  # Above the unigram loss, but on no plateau.
        (history(FALLING, [8, 6, 5, 4.6], waited=4), ["waiting"]),
    ],
)
def test_each_fault_is_told_from_the_others(lines, expected):
    assert list(diagnose(lines)) == expected


def test_a_report_compares_runs_and_keeps_their_names_as_text(finished, tmp_path, capsys):
    other = shutil.copytree(finished, tmp_path / "<img src=x> $a$")
    output = tmp_path / "report.html"
    shutil.rmtree(other / "checkpoints")
    (other / "config.yaml").write_text((other / "config.yaml").read_text().replace("seed: 0", "seed: 7"))
    last = json.loads((other / "metrics.jsonl").read_text().splitlines()[1])
    with (other / "metrics.jsonl").open("a") as file:
        file.write(json.dumps(last | {"step": 11, "loss": None}) + '\n{"cut sho')
    assert main(["report", finished.folder, str(other), "--output", str(output), "--json"]) == 0
    assert [len(found) for found in json.loads(capsys.readouterr().out)["warnings"].values()] == [0, 1]
    tags = []
    texts = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed(output.read_text())
    assert tags.count("svg") == 4
    assert not {"img", "script", "link"} & set(tags)
    assert {other.name, "seed", "FLOPs"} <= set(texts)
    assert any("[MASK]" in text for text in texts)
    assert any("is diverging" in text for text in texts)

    output.write_text("mine")
    assert main(["report", finished.folder, "--output", str(output)]) == 2
    assert output.read_text() == "mine"


def test_python_writes_the_report_of_a_run_that_train_returned(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert report(finished) == {"run": []}
    assert "[MASK]" in (tmp_path / "report.html").read_text()
    with pytest.raises(InputError, match="absent is not a run"):
        report([finished, tmp_path / "absent"], tmp_path / "other.html")
    with pytest.raises(InputError, match="at least one run"):
        report([])
