from dataclasses import replace

import jax
import numpy as np
import pytest

from helpers import logged, random_params, sentences, settings, tokenizer_of, write_records
from jax_mlm import InputError, ModelConfig, compare, evaluate, load, train
from jax_mlm.cli.main import main
from jax_mlm.inference import scoring
from jax_mlm.inference.model import Model
from jax_mlm.models import Heads, Pretrained, model_def_of

TEXTS = ["The cat purrs.", "", "Unheard-of zebras [MASK] here", "The cat purrs.", *sentences(2)]


def random_model(**options):
    config = ModelConfig(vocab_size=420, layers=2, width=16, heads=2, mlp_width=16, **options)
    params = random_params(model_def_of(config, Heads(tokens=True)))
    return Model(
        Pretrained("random", config, Heads(tokens=True), params, tokenizer_of(sentences(50), 420), 64), "float32"
    )


def log_probabilities(model):
    """A function from one text's ids to `[ids, vocabulary]`. It pads, so that it compiles once."""
    run = jax.jit(lambda ids, real: jax.nn.log_softmax(model.module.logits(model.module(ids, real)))[0])
    return lambda ids: np.asarray(run(np.pad(ids, (0, 64 - len(ids)))[None], np.arange(64)[None] < len(ids)))


def test_each_token_is_scored_with_the_rest_of_its_word_masked(monkeypatch):
    monkeypatch.setattr(scoring, "CHUNK_TOKENS", 500)
    model = random_model()
    plain = log_probabilities(model)
    tokenizer = model.tokenizer
    tokenizer.encode_special_tokens = True
    results = model.score(TEXTS)
    for text, scored in zip(TEXTS, results, strict=True):
        encoding = tokenizer.encode(text)
        ids, words = np.array(encoding.ids), np.array(encoding.word_ids)
        expected = []
        for place in range(1, len(ids) - 1):
            hidden = (words == words[place]) & (np.arange(len(ids)) >= place)
            expected.append(plain(np.where(hidden, tokenizer.token_to_id("[MASK]"), ids))[place, ids[place]])
        np.testing.assert_allclose([token.log_likelihood for token in scored.tokens], expected, atol=1e-4)
        assert scored.log_likelihood == pytest.approx(sum(expected), abs=1e-3)
        assert "".join(token.token for token in scored.tokens) == text
    assert model.score(TEXTS[0]).log_likelihood == pytest.approx(results[0].log_likelihood) and model.score([]) == []


@pytest.mark.parametrize("causal", [False, True])
def test_a_long_text_is_scored_whole_and_each_token_has_its_context(causal):
    """This model sees one token each way, so windows of 24 must give what one long window does."""
    model = random_model(causal=causal, window=2, global_every=99)
    params = model.pretrained.params | {"encoder.layers.0.attention.output.kernel": np.zeros((16, 16), np.float32)}
    model = Model(replace(model.pretrained, params=params), "float32")  # The global layer is now idle.
    text = " ".join(sentences(2))
    whole = model.score(text)
    model.max_length = 24
    windowed = model.score(text)
    assert 40 < len(windowed.tokens) == len(model.tokenizer.encode(text).ids) - 2 <= 62 and model.truncated == 0
    found, expected = ([token.log_likelihood for token in scored.tokens] for scored in (windowed, whole))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    if causal:
        ids = np.array(model.tokenizer.encode(text).ids[:-1])
        np.testing.assert_allclose(expected, log_probabilities(model)(ids)[np.arange(len(ids) - 1), ids[1:]], atol=1e-4)


def test_targets_get_the_probabilities_of_the_tokens_that_they_would_be(finished, run_json):
    model = load(finished)
    [everything] = model.fill("The [MASK] purrs.", 1000)
    by_id = {candidate.token_id: candidate.score for candidate in everything}
    [found] = model.fill("The [MASK] purrs.", 1, targets=["dog", "cat", "cat"])
    assert {one.token_id for one in found} == {model.tokenizer.token_to_id(name) for name in ("Ġdog", "Ġcat")}
    assert [one.score for one in found] == sorted((by_id[one.token_id] for one in found), reverse=True)
    [[at_the_start]] = model.fill("[MASK] cat purrs.", targets="The")
    assert at_the_start.token_id == model.tokenizer.token_to_id("The")
    printed = run_json("fill", finished.folder, "The [MASK] purrs.", "A [MASK]", "--targets", "dog, cat")
    assert len(printed) == 2 and printed[0][0][0]["token"] == found[0].token
    for target in ("zebra", "z"):  # The model has "z", but not with a space before it.
        with pytest.raises(InputError, match=f"'{target}' is not one token"):
            model.fill("The [MASK] purrs.", targets=[target])


def test_the_command_keeps_ids_beside_scores(finished, tmp_path, run_json, capsys):
    path = write_records(tmp_path / "a.jsonl", [{"id": "a", "text": "The cat"}, {"id": "b", "text": ""}])
    expected = load(finished).score("The cat")
    first, second = run_json("score", finished.folder, "--input", path)
    assert first["id"] == "a" and first["log_likelihood"] == pytest.approx(expected.log_likelihood)
    assert second == {"id": "b", "log_likelihood": 0, "tokens": []}
    assert main(["score", finished.folder, "The cat"]) == 0
    assert capsys.readouterr().out == f"{expected.log_likelihood:.4f}\t2\n"
    assert main(["score", finished.folder, "The cat", "--tokens"]) == 0
    assert capsys.readouterr().out.splitlines()[1] == f"{expected.tokens[1].log_likelihood:.4f}\t cat"


def test_a_model_without_a_token_head_is_refused():
    with pytest.raises(InputError, match="no head that predicts tokens"):
        Model(replace(random_model().pretrained, heads=Heads()), "float32").score("a")


@pytest.fixture
def pairs(tmp_path):
    kinds = {"easy": ("The cat purrs.", "Zqx jkw vvv qqq."), "wrong": ("Zqx jkw vvv.", "The cat."), "tie": ("A", "A")}
    records = [{"sentence_good": good, "sentence_bad": bad, "UID": kind} for kind, (good, bad) in kinds.items()]
    return write_records(tmp_path / "pairs.jsonl", [*records * 2, records[0]])


def test_minimal_pairs_give_accuracy_overall_and_by_group(finished, pairs, tmp_path, capsys):
    result = evaluate(finished, {"data.validation": pairs})
    assert (result["task"], result["examples"], result["accuracy"]) == ("minimal_pairs", 7, pytest.approx(4 / 7))
    groups = [(group["group"], group["examples"], group["accuracy"]) for group in result["groups"]]
    assert groups == [("wrong", 2, 0), ("tie", 2, 0.5), ("easy", 3, 1)]
    assert compare(finished, finished, {"data.validation": pairs}, step_a=4)["metric"] == "accuracy"
    assert main(["evaluate", finished.folder, f"data.validation={pairs}"]) == 0 and "easy" in capsys.readouterr().out

    (tmp_path / "own.csv").write_text("wrong,right\nZqx jkw vvv.,The cat.\n")
    named = {"task": "minimal_pairs", "data.validation": tmp_path / "own.csv", "data.field": ["right", "wrong"]}
    assert evaluate(finished, named)["accuracy"] == 1
    broken = write_records(tmp_path / "broken.jsonl", [{"sentence_good": "A", "sentence_bad": " "}])
    with pytest.raises(InputError, match="line 1: it has no sentence_bad"):
        evaluate(finished, {"data.validation": broken})


@pytest.mark.long
def test_minimal_pairs_are_a_probe(corpus, pairs, tmp_path):
    run = train(None, settings(corpus, tmp_path / "run", evaluation__probes=pairs, evaluation__every=10))
    assert logged(run, "probe", "pairs/accuracy")[-1] == 0.5  # Copies count once.
