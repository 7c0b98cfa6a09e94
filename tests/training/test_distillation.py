from dataclasses import replace
from itertools import pairwise

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import log_softmax

from helpers import MODERN, VOCABULARY, logged, random_params, rows_of, sentences, settings, weights
from jax_mlm import InputError, load, train
from jax_mlm.hub.exporting import export_model
from jax_mlm.inference.load import read_model
from jax_mlm.models import ClassifierConfig, Execution, Heads, ModelDef, Pooling, Pretrained, model_def_of
from jax_mlm.objectives.pretraining.masked import BAG_SCALE, MaskedConfig, MaskedObjective
from jax_mlm.training.setup.starting_model import spaced_layers
from jax_mlm.utils import Silent
from jax_mlm.utils.storage import as_path

TEXTS = sentences(6, seed=5)


def random_model(config, heads, tokenizer=None, pooling=None):
    return Pretrained("teacher", config, heads, random_params(model_def_of(config, heads), 1), tokenizer, 64, pooling)


@pytest.fixture(scope="module")
def teachers(finished, tmp_path_factory):
    """Folders of random models with three layers."""
    folder, start = as_path(tmp_path_factory.mktemp("teachers")), read_model(finished.folder, None, Silent())
    config, head = replace(start.config, layers=3, dropout=0.0), ClassifierConfig(("score",), "mean", "gelu", True)
    kinds = {"masked": Heads(tokens=True), "embed": Heads(), "rerank": Heads(classifier=head)}
    for name, heads in kinds.items():
        pooling = Pooling(normalize=True, query_prefix="cat ") if name == "embed" else None
        export_model(random_model(config, heads, start.tokenizer, pooling), folder / name)
    return {name: str(folder / name) for name in kinds}


def distilling(teacher, corpus, folder, **changes):
    own = {key: value for key, value in settings(corpus, folder).items() if not key.startswith("model.")}
    own |= {"objective.teacher": teacher, "train.steps": 30, "optimizer.learning_rate": 0.02, "evaluation.every": 30}
    return own | {"checkpoint.every": None} | {key.replace("__", "."): value for key, value in changes.items()}


def test_the_masked_objectives_extra_terms_match_a_plain_reference():
    teacher = random_model(replace(MODERN, width=8, layers=1), Heads(tokens=True))
    objective = MaskedObjective(MaskedConfig(0.3, bag_of_words=0.5, teacher="t"), MODERN, VOCABULARY, 64, teacher)
    both = ModelDef(objective.with_teacher(objective.build), MODERN, Execution())
    params = random_params(both) | objective.teacher_params()
    batch, keys = rows_of([64, 9, 0], 64), jax.random.split(jax.random.key(0), 3)
    batch["segments"][0, 20:], batch["segments"][0, 50:] = 2, 3  # The third text is past the two bags of a row.

    @jax.jit
    def run(params):
        inputs, weights = objective.prepare(keys, batch, 0.0)
        model, text = both.bind(params), (inputs["tokens"], inputs["segments"])
        logits = [side.logits(side(*text)) for side in (model, model.teacher)]
        return inputs, weights, objective.losses(model, inputs, keys, False)[0], model(*text), logits

    inputs, counted, losses, states, logits = jax.device_get(run(params))
    ours, theirs = (log_softmax(np.take_along_axis(x, inputs["keep"][..., None], 1), -1) for x in logits)
    assert losses["teacher"] == pytest.approx(
        (np.exp(theirs) * (theirs - ours))[inputs["text_labels"] >= 0].sum(), 1e-4
    )
    bag, tokens = 0, 0
    for row, segment in ((0, 1), (0, 2), (1, 1)):
        own = batch["segments"][row] == segment
        cosines = 1 - cdist([states[row, own].mean(0)], params["embeddings.tokens"][:24], "cosine")[0]
        scores = BAG_SCALE * cosines + params["token_head.bias"][:24]
        ordinary = [token for token in batch["tokens"][row, own] if token >= 4]
        bag, tokens = bag - log_softmax(scores)[ordinary].sum(), tokens + len(ordinary)
    assert (losses["bag"], counted["bag"].sum()) == (pytest.approx(bag, 1e-4), tokens)


def test_an_embedding_student_starts_from_the_teachers_layers_and_nears_its_vectors(teachers, corpus, tmp_path):
    overrides = distilling(teachers["embed"], corpus, tmp_path / "run", init_layers=[2], checkpoint__keep_every=30)
    run, teacher = train("distill", overrides), read_model(teachers["embed"], None, Silent())
    name, stored = "encoder.layers.{}.mlp.down.kernel", weights(run)
    np.testing.assert_array_equal(weights(run, 0)[name.format(0)], teacher.params[name.format(2)])
    assert all(np.array_equal(stored[f"teacher.{name}"], x) for name, x in teacher.params.items())
    load(run).export(tmp_path / "out")
    wanted = load(teachers["embed"]).embed(TEXTS, role="query")
    before, after = (
        np.linalg.norm(model.embed(TEXTS, role="query") - wanted)
        for model in (load(run, step=0), load(tmp_path / "out"))
    )
    assert after < before / 2 and logged(run, "validation", "cosine")[-1] > 0.95
    assert train("distill", overrides).step == 30


@pytest.mark.long
def test_a_narrower_student_from_scratch_gets_the_teachers_tokenizer_and_size(teachers, corpus, tmp_path):
    sizes = {"model__width": 8, "model__layers": 1, "init_layers": None, "train__steps": 1}
    run = train("distill", distilling(teachers["embed"], corpus, tmp_path / "run", **sizes))
    assert load(run).embed(TEXTS).shape == (6, 16)


@pytest.mark.long
def test_a_reranking_students_loss_is_its_squared_error_against_the_teachers_scores(teachers, tmp_path):
    pairs = list(pairwise(text.partition(".")[0] for text in sentences(17)))
    path, held_out = tmp_path / "pairs.csv", tmp_path / "held_out.csv"
    path.write_text("query,positive\n" + "".join(f"{a},{b}.\n" for a, b in pairs))
    held_out.write_text("query,positive\n" + "".join(f"{a},{b}\n" for a, b in pairs))
    own = {"data__validation": str(held_out), "checkpoint__keep_every": 30}
    run = train("distill", distilling(teachers["rerank"], path, tmp_path / "run", **own))
    models = load(teachers["rerank"]), load(run, step=0), load(run, step=30)
    wanted, *found = (np.array([x.score for x in model.predict(pairs)]) for model in models)
    before, after = (np.square(scores - wanted).mean() for scores in found)
    assert logged(run, "validation") == pytest.approx([before, after], 1e-3) and after < before / 2


@pytest.mark.several_devices
def test_a_masked_student_learns_and_does_not_hand_its_teacher_on(teachers, corpus, tmp_path, run_json):
    run = train("distill", distilling(teachers["masked"], corpus, tmp_path / "run", train__steps=4, mesh__fsdp=2))
    assert logged(run, "validation", "token_loss")[-1] < logged(run, "validation", "token_loss")[0]
    assert "teacher_loss" not in run_json("evaluate", run.folder, f"data.validation={corpus}", "rows=8", "positions=8")


def testspaced_layers_keep_their_windows():
    assert spaced_layers(replace(MODERN, layers=6, window=None), 2) == [0, 5]
    assert [spaced_layers(replace(MODERN, layers=4), count) for count in (1, 2)] == [[3], [0, 3]]
    assert [layer % 3 == 0 for layer in spaced_layers(replace(MODERN, layers=22), 7)] == [1, 0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective.teacher": None}, "needs objective.teacher"),
        ({"objective.kind": "rerank"}, "can teach objective.kind=embed, but not rerank"),
        ({"init_layers": [1, 3]}, "only the layers 0 to 2"),
        ({"init_layers": [2, 1]}, "rising list"),
        ({"init_layers": 2}, "rising list"),
        ({"data.add_tokens": 1}, "different vocabularies"),
    ],
)
def test_a_student_that_cannot_learn_is_refused(teachers, corpus, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        train("distill", distilling(teachers["embed"], corpus, tmp_path / "run") | changes)
