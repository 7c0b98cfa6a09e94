import math
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import VOCABULARY, config_of, make_objective, settings
from jax_mlm import InputError
from jax_mlm.config.checking import as_settings, validate
from jax_mlm.config.request import read_request
from jax_mlm.config.schema import TrainConfig
from jax_mlm.config.shipped import shipped_configs
from jax_mlm.evaluation.evaluate import evaluate_model
from jax_mlm.models.config import Execution
from jax_mlm.models.model_def import ModelDef
from jax_mlm.optim.optimizers import OptimizerConfig
from jax_mlm.text.batch import Vocabulary
from jax_mlm.utils.progress import Silent


def parsed(*overrides, config=None):
    return validate(read_request(config, overrides).settings)


@pytest.mark.parametrize("name", sorted(set(shipped_configs()) - {"continue", "distill"}))
def test_shipped_configs_are_valid_and_survive_storing(name):
    config = parsed(config=name)
    assert validate(as_settings(config)) == config and config.data.tokenizer in (None, "characters")
    # One list that teachers have ranked has enough rows for eight devices.
    assert config.rankers or config.train.batch_size % (8 * config.train.microbatches) == 0
    assert config.model.attention_dropout == 0


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("bert_base", 109_514_298),
        ("roberta_base", 124_697_433),
        ("modernbert_base", 149_655_232),
        ("t5_base", 222_903_552),
    ],
)
def test_base_models_have_the_released_ones_sizes(name, published):
    config = parsed(config=name)
    model, vocabulary = config.model, Vocabulary(**vars(VOCABULARY) | {"sentinels": tuple(range(100))})
    shapes = ModelDef(make_objective(config.objective, model, vocabulary, 512).build, model, Execution()).shapes
    padding = (model.padded_vocab - model.vocab_size) * (model.width + 1)
    unused_position = 768 * (name == "roberta_base")  # Their padding id is 1, and ours 0.
    assert sum(shape.size for shape in shapes.values()) - padding + unused_position == published


def test_overrides_are_typed_by_their_key():
    config = parsed(
        "optimizer.learning_rate=1e-4", "train.tokens=3e6", "run_dir=2024", "data.field=no", "model.window=null"
    )
    assert (config.optimizer.learning_rate, config.train.tokens, config.train.steps) == (1e-4, 3_000_000, None)
    assert (config.run_dir, config.data.field, config.model.window) == ("2024", "no", None)


def test_sources_as_a_path_a_list_or_a_mixture(tmp_path):
    assert [source.path for source in parsed("data.train=[a.txt, b.txt]").data.train] == ["a.txt", "b.txt"]
    (tmp_path / "mine.yaml").write_text(
        "data:\n  train:\n    - {path: a, weight: 3, field: 2}\n    - {path: b, weight: 1e0}\n"
    )
    config = parsed(config=tmp_path / "mine.yaml")
    assert [(s.weight, s.field) for s in config.data.train] == [(3, "2"), (1, None)] and config.run_dir == "runs/mine"
    assert validate(read_request(None, {"data": {"train": tmp_path}}).settings).data.train[0].path == str(tmp_path)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=5", "unknown key train.step; the nearest is train.steps"),
        ("batch_size=5", "the nearest is train.batch_size"),
        ("trian.steps=5", "unknown key trian.steps; the nearest is train.steps"),
        ("objective.generator_width=8", "needs objective.kind=electra"),
        ("lr=1", "the nearest is optimizer.learning_rate"),
        ("data.train=[{path: a, wieght: 1}]", "the nearest is data.train.weight"),
        ("train.steps=many", "train.steps: input should be a valid integer"),
        ("train.steps=0", "train: steps must be above 0"),
        ("objective.rate=15", "objective: rate must be between 0 and 1"),
        ("objective.kind=bart", "objective.kind must be one of"),
        ("optimizer.learning_rate=nan", "must be finite"),
        ("model.heads=3", "must be a multiple of heads"),
        ("train=5", "train is a section"),
        ("steps", "key=value"),
    ],
)
def test_bad_settings_are_named(override, message):
    with pytest.raises(InputError, match=message):
        parsed(override)


@pytest.mark.parametrize(
    ("text", "message"), [("seed: [", "line 1"), ("- 1", "keys and values"), ("seed: 1\nseed: 2", "repeated")]
)
def test_bad_files_are_named(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        parsed(config=tmp_path / "a.yaml")
    with pytest.raises(InputError, match="the nearest is bert_base"):
        parsed(config="bert-base")


@given(st.integers(2, 6), st.integers(0, 30), st.integers(0, 50))
def test_the_row_cursor_is_the_sum_of_the_ramp(microbatches, ramp, step):
    config = TrainConfig(steps=1, batch_size=4 * microbatches, microbatches=microbatches, ramp_steps=ramp)
    assert config.rows_before(step) == sum(4 * config.active(earlier) for earlier in range(step))


def test_lengths_in_tokens_and_epochs():
    assert TrainConfig(tokens=3_100_000).total_steps(128, 1) == 3_100_000 // 2048
    assert TrainConfig(epochs=2.5).total_steps(128, 100) == math.ceil(250 / 16)


@pytest.mark.parametrize(
    ("config", "override"),
    [
        ("classify", "train.unigram_start=true"),
        ("t5_tiny", "train.unigram_start=true"),
        ("classify", "data.negatives=8"),
        ("tag", "data.negatives_from=runs/a"),
        ("embed", "train.ramp_steps=5"),
        ("seq2seq", "data.label=a"),
        ("modern_tiny", "data.label=a"),
        ("electra_tiny", "evaluation.metric=auc"),
    ],
)
def test_a_key_for_another_objective_is_refused(config, override):
    with pytest.raises(InputError, match=f"{override.partition('=')[0]} does not apply to objective.kind="):
        config_of(config, [override])


def test_such_a_key_is_accepted_from_a_shipped_config_or_a_stored_run(finished, corpus, tmp_path):
    for config in ("modern_tiny", f"{finished.folder}/config.yaml"):  # Both have train.unigram_start=true.
        assert not config_of(config, ["objective.kind=classify", f"run_dir={tmp_path}/new"]).train.unigram_start
    (tmp_path / "mine.yaml").write_text("objective: {kind: classify}\ntrain: {unigram_start: true}")
    with pytest.raises(InputError, match="It is only for electra, masked, next_token"):
        config_of(tmp_path / "mine.yaml", [])

    run = shutil.copytree(finished, tmp_path / "run")
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("negatives: 4", "negatives: 8"))
    assert config_of(None, settings(corpus, run, data__negatives=8)).data.negatives == 8


@pytest.mark.parametrize("override", ["reranker=a", "rerank_depth=5", "data.length=16", "data.field=a", "task=tag"])
def test_evaluate_refuses_a_key_that_its_task_does_not_use(override, finished):
    with pytest.raises(InputError, match=override.partition("=")[0]):
        evaluate_model(finished.folder, None, [override], Silent())


def test_a_tasks_rate_follows_the_width_unless_one_is_given():
    def rate(*overrides):
        return config_of("splade", overrides).optimizer.learning_rate

    assert (rate("model.width=768"), rate("model.width=128")) == pytest.approx((5e-5, 3e-4))
    assert rate("model.width=128", "optimizer.learning_rate=0.1") == 0.1
    assert OptimizerConfig(base_rate=1e-5).for_width(768, lora=True).learning_rate == pytest.approx(5e-5)
    assert OptimizerConfig(learning_rate=0.1).for_width(768, lora=True).learning_rate == 0.1


@pytest.mark.parametrize(
    "typed", ["2024_03_01", "12:30", "no", "True", "true", "2024-13-45", "2024-03-01", "010", "1.10"]
)
def test_yaml_keeps_text_as_it_was_typed(typed, tmp_path):
    (tmp_path / "a.yaml").write_text(
        f"run_dir: {typed}\ndata: {{field: {typed}, skip_labels: [{typed}, null], header: no}}"
    )
    config = parsed(config=tmp_path / "a.yaml")
    assert (config.run_dir, config.data.field, config.data.skip_labels) == (typed, typed, (typed, "null"))
    assert config.data.header is False


def test_a_question_mark_in_a_list_is_a_name():
    assert parsed("data.skip_labels=[NA,?,-]").data.skip_labels == ("NA", "?", "-")


def test_yaml_that_holds_itself_is_refused(tmp_path):
    (tmp_path / "a.yaml").write_text("data: &a {x: *a}")
    with pytest.raises(InputError, match="an alias refers to a value that holds it"):
        parsed(config=tmp_path / "a.yaml")
