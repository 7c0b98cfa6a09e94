"""Fine-tuned models in transformers and sentence-transformers, and our metrics against the field's libraries."""

import re

import numpy as np
import pytest
import pytrec_eval
import sentence_transformers as st
import torch
import transformers as hf
from scipy.special import softmax
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn
from sklearn.linear_model import LogisticRegression

from helpers import sentences, settings, tuning, write_records, write_tasks
from jax_mlm import linear, load, train
from jax_mlm.cli.main import main
from jax_mlm.decisions import Decisions, breakdown
from jax_mlm.metrics import class_outcomes, multi_label_outcomes, ranking_outcomes, tag_outcomes
from jax_mlm.search.scores import similarities

TEXTS = [*sentences(3), "Unknown wörds, " * 30]
BERT = "google/bert_uncased_L-2_H-128_A-2"


@pytest.fixture(scope="module")
def modern(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modern")
    (folder / "text.txt").write_text("\n".join(sentences(100)))
    return train(None, settings(folder / "text.txt", folder / "run", train__steps=2, data__holdout=0))


def run_card(folder, monkeypatch):
    monkeypatch.chdir(folder)
    card = (folder / "README.md").read_text()
    [code] = re.findall("```python\n(.*?)```", card, re.DOTALL)
    printed = []
    exec(code, {"print": printed.append})
    assert len(printed) == 1 and (len(printed[0]) or "token-classification" in card)  # A text may have no entity.
    return card


def test_the_card_of_a_pretrained_model_runs(modern, tmp_path, monkeypatch):
    load(modern).export(tmp_path)
    assert "fill-mask" in run_card(tmp_path, monkeypatch)


@pytest.mark.parametrize("start", ["bert", "modern"])
def test_a_model_with_added_tokens_gives_the_same_ids_and_logits_in_transformers(start, modern, tmp_path):
    text = "The caracal has glomerulonephritis, and autophagy."
    (tmp_path / "new.txt").write_text("\n".join(f"{text} {n}" for n in range(20)))
    origin = BERT if start == "bert" else modern
    own = {
        "data__add_tokens": 9,
        "train__steps": 1,
        "train__batch_size": 8,
        "data__validation": None,
        "data__holdout": 0,
    }
    model = load(train("continue", tuning(origin, tmp_path / "new.txt", tmp_path / "run", **own)))
    model.export(tmp_path / "out")
    ids = hf.AutoTokenizer.from_pretrained(tmp_path / "out")(text)["input_ids"]
    assert ids == model.tokenizer.encode(text).ids and len(ids) < len(load(origin).tokenizer.encode(text).ids) - 5
    theirs = hf.AutoModelForMaskedLM.from_pretrained(tmp_path / "out")(torch.tensor([ids])).logits.detach()
    np.testing.assert_allclose(model.module.logits(model.module(np.array([ids]))), theirs, atol=1e-4)


def test_multi_label_metrics_are_scikit_learns():
    truth, guesses = np.random.default_rng(0).random((2, 200, 4)) < 0.3
    expected = {f"{kind}_f1": sklearn.f1_score(truth, guesses, average=kind) for kind in ("micro", "macro")}
    expected["accuracy"] = sklearn.accuracy_score(truth, guesses)
    assert multi_label_outcomes(truth, guesses).metrics == pytest.approx(expected)


@pytest.fixture(params=["bert", "modern"])
def tuned(request, tmp_path, monkeypatch):
    """It returns a function that fine-tunes a model, exports it, and runs the code in its card."""

    def tune(task, **changes):
        origin = BERT if request.param == "bert" else request.getfixturevalue("modern")
        spec = {"train__steps": 2, "optimizer__learning_rate": 1e-3, "data__validation": None, "data__holdout": 0}
        run = train(task, tuning(origin, write_tasks(tmp_path)[task], tmp_path / "run", **spec, **changes))
        assert main(["export", run.folder, str(tmp_path / "out")]) == 0
        card = run_card(tmp_path / "out", monkeypatch)
        assert (f"base_model: {BERT}\n" in card) == (request.param == "bert") and str(tmp_path) not in card
        return load(run), str(tmp_path / "out")

    return tune


def their_chances(cls, folder, *inputs, **options):
    model, report = cls.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    encoded = hf.AutoTokenizer.from_pretrained(folder)(*inputs, return_tensors="pt", **options)
    return model.config.id2label, encoded, model(**encoded).logits.softmax(-1).detach().numpy()


@pytest.mark.filterwarnings("ignore:.*cut off")
def test_transformers_classifies_alike(tuned):
    ours, folder = tuned("classify")
    names, _, expected = their_chances(
        hf.AutoModelForSequenceClassification, folder, TEXTS, padding=True, truncation=True
    )
    assert names == {0: "pet", 1: "wild <b>"}
    np.testing.assert_allclose([list(p.probabilities.values()) for p in ours.predict(TEXTS)], expected, atol=1e-5)


def test_transformers_tags_alike(tuned):
    (ours, folder) = tuned("tag")
    words = ["The", "catfish", "purrs", ",", "in", "Rome"]
    names, encoded, expected = their_chances(
        hf.AutoModelForTokenClassification, folder, words, is_split_into_words=True
    )
    expected = expected[0, [encoded.word_ids().index(n) for n in range(len(words))]]
    [found] = ours.predict([words])
    assert [word.label for word in found] == [names[n] for n in expected.argmax(-1)]
    np.testing.assert_allclose([word.score for word in found], expected.max(-1), atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*cut off")
def test_sentence_transformers_embeds_alike(tuned, request):
    pooling = "first" if "modern" in request.node.name else "mean"
    ours, folder = tuned(
        "embed", objective__query_prefix="q: ", objective__document_prefix="d: ", objective__pooling=pooling
    )
    theirs = st.SentenceTransformer(folder)
    for role, encode in ((None, theirs.encode), ("query", theirs.encode_query), ("document", theirs.encode_document)):
        for model in (ours, load(folder)):
            np.testing.assert_allclose(model.embed(TEXTS, role=role), encode(TEXTS), atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*cut off")
def test_sentence_transformers_reranks_alike(tuned, modern):
    ours, folder = tuned("rerank", data__negatives_from=modern.folder)
    expected = st.CrossEncoder(folder).predict([("The cat", text) for text in TEXTS])
    found = sorted(ours.rerank("The cat", TEXTS), key=lambda item: item.index)
    np.testing.assert_allclose([item.score for item in found], expected, atol=1e-4)


def test_a_new_classifier_of_pairs_starts_from_berts_pooler(tmp_path):
    still = {"train__steps": 1, "optimizer__learning_rate": 0, "data__validation": None, "data__holdout": 0}
    pairs = [{"text": text, "text_pair": "The cat", "label": "cat" in text} for text in sentences(20)]
    run = train("classify", tuning(BERT, write_records(tmp_path / "pairs.jsonl", pairs), tmp_path / "run", **still))
    with torch.no_grad():
        expected = hf.AutoModel.from_pretrained(BERT).pooler.dense.weight.T.numpy()
        np.testing.assert_array_equal(load(run).module.classifier.dense.kernel[...], expected)


@pytest.mark.parametrize("classes", [2, 5])
def test_class_metrics_are_scikit_learns(classes):
    truth, guesses = np.random.default_rng(0).integers(0, min(classes, 4), (2, 200))
    assert class_outcomes(truth, guesses, "abcdefghij"[:classes]).metrics == pytest.approx(
        {
            "accuracy": sklearn.accuracy_score(truth, guesses),
            "f1": sklearn.f1_score(truth, guesses, average="binary" if classes == 2 else "macro"),
            "matthews": sklearn.matthews_corrcoef(truth, guesses),
        }
    )


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
def test_entity_metrics_are_seqevals(prefixes):
    tags = ["O", *(f"{prefix}-{kind}" for prefix in prefixes for kind in ("x", "creative-work"))]
    truth, guesses = np.random.default_rng(0).choice(tags, (2, 300, 6)).tolist()
    scorers = {"accuracy": "accuracy", "entity_f1": "f1", "entity_precision": "precision", "entity_recall": "recall"}
    expected = {name: getattr(seqeval, f"{scorer}_score")(truth, guesses) for name, scorer in scorers.items()}
    assert tag_outcomes(truth, np.ravel(guesses), tags).metrics == pytest.approx(expected)


def test_ranking_metrics_are_trec_evals():
    rng = np.random.default_rng(0)
    rankings = {f"q{n}": list(map(str, rng.permutation(150)[:120])) for n in range(40)}
    grades = {q: {str(d): int(rng.integers(3)) for d in rng.permutation(150)[: rng.integers(1, 30)]} for q in rankings}

    def expected(measure, depth):
        run = {query: {key: -float(n) for n, key in enumerate(keys[:depth])} for query, keys in rankings.items()}
        return np.mean(
            [[*row.values()] for row in pytrec_eval.RelevanceEvaluator(grades, {measure}).evaluate(run).values()]
        )

    assert list(ranking_outcomes(rankings, grades).metrics.values()) == pytest.approx(
        [expected("ndcg_cut.10", 120), expected("recip_rank", 10), expected("recall.100", 120)]
    )


@pytest.mark.filterwarnings("ignore:.*cut off")
def test_a_classifier_on_our_own_electra_exports_as_an_electra(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(sentences(100)))
    spec = {"train__steps": 1, "train__microbatches": 1, "data__holdout": 0, "objective__generator_width": 8}
    origin = train(
        "electra_base",
        settings(
            tmp_path / "text.txt", tmp_path / "electra", **spec, model__embedding_width=16, objective__generator_heads=1
        ),
    )
    ours = load(
        train(
            "classify",
            tuning(
                origin,
                write_tasks(tmp_path)["classify"],
                tmp_path / "run",
                train__steps=3,
                data__validation=None,
                data__holdout=0,
            ),
        )
    )
    ours.export(tmp_path / "out")
    expected = their_chances(hf.ElectraForSequenceClassification, tmp_path / "out", TEXTS[0], truncation=True)[2]
    np.testing.assert_allclose([list(ours.predict(TEXTS[0]).probabilities.values())], expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*cut off")
@pytest.mark.parametrize(("task", "cls"), [("splade", st.SparseEncoder), ("colbert", st.MultiVectorEncoder)])
def test_sentence_transformers_scores_alike_with_sparse_and_token_vectors(tuned, task, cls, tmp_path):
    ours, folder = tuned(task, data__length=48, objective__query_prefix="query: ")
    queries = ["A cat?", *TEXTS]
    theirs = cls(folder)
    expected = theirs.similarity(theirs.encode_query(queries), theirs.encode_document(TEXTS)).numpy()
    theirs.save(str(tmp_path / "theirs"))
    for model in (ours, load(tmp_path / "theirs")):
        found = similarities(model.embed(queries, role="query"), model.embed(TEXTS, role="document"), model.similarity)
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-4)
    assert expected.std() > 0.01


def test_an_entailment_model_classifies_by_names_as_the_zero_shot_pipeline_does():
    name = "cross-encoder/nli-MiniLM2-L6-H768"
    texts = ["The striker scored twice.", "The senate passed the bill."]
    labels = ["politics", "sports", "cooking"]
    expected = hf.pipeline("zero-shot-classification", name)(texts, labels)
    for found, theirs in zip(load(name).predict(texts, labels=labels), expected, strict=True):
        assert found.probabilities == pytest.approx(
            dict(zip(theirs["labels"], theirs["scores"], strict=True)), abs=1e-4
        )


@pytest.mark.parametrize("classes", [2, 9])
def test_a_fitted_head_is_scikit_learns_logistic_regression(classes):
    random = np.random.default_rng(0)
    truth = np.arange(180) % classes
    features = (random.normal(size=(classes, 12))[truth] + 2 * random.normal(size=(180, 12)) + 5).astype(np.float32)
    features = (features - features.mean(0)) / np.sqrt(features.var(0).sum())
    ours = linear.logistic(features, np.eye(classes, dtype=np.float32)[truth], "softmax", variance=3)
    # With two classes, scikit-learn has one vector of weights, which is the difference of our two.
    extended = np.pad(features, [(0, 0), (0, 1)], constant_values=0.25)  # Our bias is this feature's weight.
    theirs = LogisticRegression(C=6 if classes == 2 else 3, fit_intercept=False).fit(extended, truth)
    np.testing.assert_allclose(softmax(ours(features), 1), theirs.predict_proba(extended), atol=0.003)


def test_each_class_has_scikit_learns_precision_and_recall():
    truth, guesses = np.random.default_rng(0).integers(4, size=(2, 300))
    found = breakdown(Decisions.of_examples(truth, guesses, np.ones(300)), "abcd", lambda _: [""], of_words=False)
    classes = sorted(found["classes"], key=lambda scores: scores["label"])
    ours = [[scores[name] for scores in classes] for name in ("precision", "recall", "f1", "examples")]
    np.testing.assert_allclose(ours, sklearn.precision_recall_fscore_support(truth, guesses))
    matrix = sklearn.confusion_matrix(truth, guesses)
    assert len(found["confusions"]) == 12
    for entry in found["confusions"]:
        assert entry["count"] == matrix["abcd".index(entry["label"]), "abcd".index(entry["predicted"])]
