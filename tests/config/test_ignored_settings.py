"""A setting takes effect, or it is refused."""

import unicodedata

import numpy as np
import pyarrow.parquet
import pytest

from helpers import ROOT, arguments, sentences, settings, tuning, write_records
from jax_mlm import InputError, load, train
from jax_mlm.cli.main import main
from jax_mlm.config.request import read_request


@pytest.mark.parametrize(
    ("changes", "needed"),
    [
        ({"optimizer.kind": "adafactor", "optimizer.beta1": 0.8}, "optimizer.beta1 has no effect"),
        ({"optimizer.schedule": "cosine", "optimizer.decay_share": 0.5}, "optimizer.schedule=wsd"),
        ({"model.window": None, "model.global_every": 2}, "without model.window"),
        ({"model.positions": "learned", "model.rotary_base": 500}, "model.positions=rotary"),
        ({"data.skip_labels": ["NA"]}, "without a fine-tuning objective"),
    ],
)
def test_a_key_that_would_change_nothing_is_refused(changes, needed, corpus, tmp_path):
    with pytest.raises(InputError, match=needed):
        train(None, settings(corpus, tmp_path / "run") | changes)


def test_muon_is_refused_with_lora(finished, corpus, tmp_path):
    changes = {"init_from": finished.folder, "train.lora_rank": 2, "optimizer.kind": "muon", "data.length": 64}
    with pytest.raises(InputError, match="LoRA freezes them"):
        train(None, changes | {"data.train": corpus, "run_dir": tmp_path})


def test_a_comment_does_not_change_a_copy_of_a_shipped_config(tmp_path):
    (tmp_path / "modern_tiny.yaml").write_text((ROOT / "configs/modern_tiny.yaml").read_text() + "# Mine.\n")
    assert read_request(tmp_path / "modern_tiny.yaml", ["init_from=a"]) == read_request("modern_tiny", ["init_from=a"])


def test_embed_refuses_classes_and_says_why_it_skips_a_text(finished, tmp_path, capsys):
    rows = [{"text": text, "label": "ab"[number % 2]} for number, text in enumerate([*sentences(20), "Too short."])]
    command = [
        "prepare",
        "embed",
        *arguments(tuning(finished, write_records(tmp_path / "a.jsonl", rows), tmp_path / "run")),
    ]
    assert main([*command, "data.label=label"]) == 2 and "train the config classify" in capsys.readouterr().err
    assert main(command) == 0
    notes = capsys.readouterr().err
    assert "1 text(s) of under 8 words" in notes and "empty" not in notes


def test_a_label_is_one_class_however_its_accents_are_stored(finished, tmp_path, capsys):
    labels = ["négatif", unicodedata.normalize("NFD", "négatif"), "positif"]
    rows = [{"text": text, "label": labels[number % 3]} for number, text in enumerate(sentences(30))]
    overrides = tuning(finished, write_records(tmp_path / "a.jsonl", rows), tmp_path / "run")
    assert main(["prepare", "classify", *arguments(overrides)]) == 0
    assert "2 labels: négatif (20), positif (10)" in capsys.readouterr().err


@pytest.mark.parametrize(("ids", "expected"), [([7, 3], [7, 3]), (["b", 3], ["b", "3"]), (None, [1, 2])])
def test_vectors_go_into_parquet_with_their_records_ids(ids, expected, finished, tmp_path, run_json):
    texts = sentences(2)
    rows = [{"text": text, "id": own} for text, own in zip(texts, ids, strict=True)] if ids else texts
    command = ["embed", finished.folder, "--input", write_records(tmp_path / "a.jsonl", rows), "--output"]
    run_json(*command, tmp_path / "v.parquet")
    table = pyarrow.parquet.read_table(tmp_path / "v.parquet").to_pydict()
    assert table["id"] == expected
    np.testing.assert_allclose(table["vector"], load(finished).embed(texts), atol=1e-6)
    assert main([*command, str(tmp_path / "v.csv")]) == 2 and not (tmp_path / "v.csv").exists()
