"""Frozen parameters, and LoRA."""

import shutil
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

from helpers import (
    BERT,
    VOCABULARY,
    assert_close,
    assert_same_weights,
    make_objective,
    objective_of,
    random_params,
    reworded,
    rows_of,
    split,
    tuning,
    weights,
    write_tasks,
)
from jax_mlm import InputError, load, train
from jax_mlm.config.checking import validate
from jax_mlm.config.request import read_request
from jax_mlm.models import Execution
from jax_mlm.objectives.pretraining.masked import MaskedConfig
from jax_mlm.optim.freezing import trainable_names
from jax_mlm.optim.lora import merge_adapters
from jax_mlm.optim.optimizers import OptimizerConfig, Scheduled
from jax_mlm.parallel.sharding import MeshConfig, make_mesh
from jax_mlm.runs.checkpoints import named_state
from jax_mlm.training.step import TrainStep

NAMES = ["embeddings.tokens", "encoder.layers.1.up.kernel", "encoder.layers.1.up.bias", "encoder.layers.10.up.kernel"]


def step_of(objective, devices=1, **trained):
    mesh = make_mesh(MeshConfig(min(devices, 2)), jax.devices()[:devices])
    return TrainStep(objective, Execution(), OptimizerConfig(), mesh, **trained)


@pytest.mark.parametrize(
    ("written", "trained"),
    [
        ("embeddings", [1, 2, 3]),
        ("[encoder.layers.1]", [0, 3]),
        ("[*.bias,embeddings.*]", [1, 3]),
        ("[encoder.layers.[0-3].*]", [0, 3]),
    ],
)
def test_patterns_as_they_are_typed(written, trained):
    freeze = validate(read_request(None, [f"train.freeze={written}"]).settings).train.freeze
    assert trainable_names(dict.fromkeys(NAMES), freeze, False) == [NAMES[number] for number in trained]


@pytest.mark.parametrize(("pattern", "message"), [("embedings", r"has embeddings\.tokens"), ("*", "nothing to train")])
def test_a_pattern_that_matches_nothing_or_everything_is_refused(pattern, message):
    with pytest.raises(InputError, match=message):
        trainable_names(dict.fromkeys(NAMES), [pattern], False)


@pytest.mark.several_devices
def test_lora_has_the_gradient_of_the_merged_model_and_nothing_for_frozen_weights():
    objective = make_objective(MaskedConfig(0.3), replace(BERT, layers=1), VOCABULARY, 16)
    batch = rows_of([16, 9] * 2, 16)
    adapted = step_of(objective, 2, lora_rank=2, freeze=["token_head.norm"])
    plain = step_of(objective)
    params = random_params(adapted.model_def)
    grads, totals = jax.jit(adapted.gradients)(params, split(batch, 2), 0, 0.0, 2)

    @jax.jit
    def through_the_merge(params):
        merged, backward = jax.vjp(merge_adapters, params)
        grads, totals = plain.gradients(merged, split(batch, 1), 0, 0.0, 1)
        return backward(grads)[0], totals["loss/tokens"]

    expected, loss = jax.device_get(through_the_merge(params))
    assert_close((grads, totals["loss/tokens"]), ({name: expected[name] for name in grads}, loss), 1e-4)
    adapters = {name for name in params if "lora_" in name}
    assert len(adapters) == 12
    assert grads.keys() - adapters == {"token_head.bias", "token_head.dense.bias", "token_head.dense.kernel"}
    moments = {name.partition(".")[2] for name in named_state(adapted.abstract_state.optimizer) if name != "count"}
    assert moments == grads.keys()


def test_frozen_weights_stay_bit_for_bit_despite_weight_decay():
    train_step = step_of(objective_of("masked", layers=1), freeze=["embeddings", "*.attention"])
    state = train_step.init(0, {})
    before = jax.tree.map(np.array, state.params)  # A copy, because the step reuses the state's memory.
    after = jax.device_get(
        train_step.train(state, split(rows_of([16, 9], 16), 1), 0, Scheduled(1e-3, 0.0), 1)[0].params
    )
    changed = {name for name in before if (before[name] != after[name]).any()}
    assert changed == {name for name in before if not name.startswith("embeddings.") and ".attention." not in name}


@pytest.mark.long
def test_a_lora_run_resumes_and_its_export_gives_the_runs_own_outputs(finished, tmp_path):
    data = write_tasks(tmp_path)["classify"]
    overrides = tuning(finished, data, tmp_path / "run", train__lora_rank=2, checkpoint__every=20, checkpoint__keep=2)
    run = train("classify", overrides | {"evaluation.metric": "loss"})
    base = weights(finished)
    trained = weights(run)
    assert all((trained[name] == base[name]).all() for name in base if name.startswith(("embeddings.", "encoder.")))
    assert all(trained[name].any() for name in trained if "lora_" in name) and "embeddings.lora_a" in trained

    load(run).export(tmp_path / "exported")
    texts, labels = zip(*(line.split(",") for line in Path(reworded(data)).read_text().splitlines()[1:]), strict=True)
    found = load(tmp_path / "exported").predict(texts)
    loss = -np.mean([np.log(each.probabilities[label]) for each, label in zip(found, labels, strict=True)])
    assert loss == pytest.approx(run.metrics["loss"], abs=1e-5) and loss < 0.5  # The run kept its adapters apart.

    again = shutil.copytree(run, tmp_path / "again")
    shutil.rmtree(again / "checkpoints/40")
    overrides |= {"evaluation.metric": "loss", "run_dir": again}
    assert_same_weights(train("classify", overrides), run)
    with pytest.raises(InputError, match="lora_rank is 2 there, not 4"):
        train("classify", overrides | {"train.lora_rank": 4})


def test_lora_needs_trained_weights(finished, corpus, tmp_path):
    overrides = {"train.lora_rank": 2, "run_dir": tmp_path / "run", "data.train": corpus, "data.length": 32}
    with pytest.raises(InputError, match="set init_from"):
        train("modern_tiny", overrides)
    with pytest.raises(InputError, match="needs adamw"):
        train("modern_tiny", overrides | {"init_from": finished, "optimizer.kind": "adafactor"})
    with pytest.raises(InputError, match=r"LoRA would leave generator\..* random"):
        train("electra_tiny", overrides | {"init_from": finished})
