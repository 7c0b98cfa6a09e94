"""Each base config trains from a stand-in for the Hub, with only its sizes and steps changed."""

import re

import pytest

from helpers import logged, sentences
from hub_stand_in import parquet, serve
from jax_mlm import train
from jax_mlm.config.request import read_request

SMALL = {"model.vocab_size": 420, "model.layers": 1, "model.width": 16, "model.heads": 2, "model.mlp_width": 16}
SHORT = {"data.length": 64, "train.batch_size": 8, "train.steps": 4, "evaluation.rows": 8}
OWN = {
    "deberta": {"objective.generator_width": 16, "objective.generator_layers": 1},
    "electra": {"objective.generator_width": 8},
    "t5": {"model.decoder_layers": 1},
}


@pytest.mark.parametrize(
    "config",
    [*("modernbert_base", "deberta_v3_base", "t5_base"), "bert_base", "roberta_base", "electra_base", "electra_small"],
)
def test_a_base_config_trains_from_the_hub(config, tmp_path, monkeypatch):
    address = read_request(config, None).settings["data"]["train"]
    name, commit, pattern = re.fullmatch(r"hf://datasets/(.*)@([0-9a-f]{40})/(.*)", address).groups()
    shards = {pattern.replace("*", str(n)): parquet(id=list(range(40)), text=sentences(40, n)) for n in range(5)}
    folders = {"run_dir": tmp_path / "run", "data.cache_dir": tmp_path / "cache"}
    with serve(monkeypatch) as hub:
        hub.commits[name] = {commit: shards, "f" * 40: {"README.md": b"The files have moved."}}
        run = train(config, SMALL | SHORT | OWN.get(config.partition("_")[0], {}) | folders)
    assert run.step == 4 and logged(run, "validation")[-1] > 0 and set(logged(run, name="skipped_steps")) == {0}
    assert any("cursor=" in path for _, path in hub.requests)
    assert all(any(path.endswith(shard) for _, path in hub.requests) for shard in shards)
