"""Adapting without labels: the lists, the loss, and the choice between the start and the result."""

import json
import random
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from helpers import (
    BERT,
    CLS,
    SEP,
    VOCABULARY,
    assert_close,
    logged,
    random_params,
    settings,
    split,
    tokenizer_of,
    write_beir,
)
from jax_mlm import InputError, load, train
from jax_mlm.cli.main import main
from jax_mlm.data import ReadStats, Source, open_source
from jax_mlm.inference.load import read_model
from jax_mlm.models import ClassifierConfig, Execution
from jax_mlm.objectives import OBJECTIVES, TaskSpec
from jax_mlm.optim.optimizers import OptimizerConfig
from jax_mlm.parallel.sharding import MeshConfig, make_mesh
from jax_mlm.search.adapt import lists as teachers
from jax_mlm.search.adapt.collection import Collection
from jax_mlm.search.keywords import TermWeights, bm25_scores
from jax_mlm.text.examples import DatasetStats, Example
from jax_mlm.training.step import TrainStep
from jax_mlm.utils import Silent

draws = random.Random(0)
TOPICS = [["".join(draws.choices("bcdfgklmnpr", k=4)) for _ in range(6)] for _ in range(20)]
# Documents n and n + 20 share a topic's words, and no others do.
DOCUMENTS = {
    str(n): " ".join(f"{' '.join(draws.sample(TOPICS[n % 20], 4))} is so." for _ in range(4)) for n in range(40)
}


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    queries = {f"q{n}": " ".join(words[:3]) for n, words in enumerate(TOPICS)}
    relevant = {f"q{n}": [str(n), str(n + 20)] for n in range(20)}
    return write_beir(tmp_path_factory.mktemp("judged") / "set", queries, DOCUMENTS, relevant)


@pytest.mark.several_devices
def test_the_step_gives_the_plain_gradient():
    rng, cls = np.random.default_rng(0), OBJECTIVES["adapt"]
    texts, wanted = rng.integers(4, 20, (3, 15, 3)), rng.integers(-30, 30, (3, 12, 3))
    spec = TaskSpec(DatasetStats((), 15, 15), 3, ClassifierConfig((), "first", "tanh", False))
    task = cls(cls.Config(), replace(BERT, layers=1, dropout=0.5), VOCABULARY, 48, spec)
    train_step = TrainStep(task, Execution(), OptimizerConfig(), make_mesh(MeshConfig(2), jax.devices()[:2]))
    batch = task.collate(
        [Example(own, list(map(str, logits.ravel()))) for own, logits in zip(texts, wanted, strict=True)]
    )
    batch["index"], params = np.arange(16, dtype=np.uint32).reshape(8, 2), random_params(train_step.model_def)

    def plain(params):
        tokens = np.pad(texts.reshape(45, 3), ((0, 0), (1, 1)), constant_values=((0, 0), (CLS, SEP)))
        vectors = train_step.model_def.bind(params)(tokens).mean(1).reshape(3, 15, -1)
        vectors /= jnp.linalg.norm(vectors, axis=-1, keepdims=True)
        logits, own = 20 * vectors[:, :12] @ vectors[:, 12:].swapaxes(1, 2), np.tile(np.arange(12) // 4, (3, 1))
        others = (own[..., None] + np.array([1, 2])) % 3
        ours, theirs = (jnp.take_along_axis(x, others, -1) for x in (logits, wanted / 10))
        ranking = optax.softmax_cross_entropy(ours, jax.nn.softmax(theirs)).mean()
        return ranking + 0.1 * optax.softmax_cross_entropy_with_integer_labels(logits, own).mean()

    grads, _ = jax.jit(train_step.gradients)(params, split(batch, 2), 0, 0.0, 2)
    assert_close(grads, jax.jit(jax.grad(plain))(params), 1e-4)


def test_the_matrix_of_term_weights_gives_bm25s_scores():
    texts, queries = list(DOCUMENTS.values()), [f"{TOPICS[3][0]} {TOPICS[3][0]} {TOPICS[4][1]} unknown", "the"]
    terms = TermWeights(texts, "english")
    assert_close(
        (terms.counts(queries) @ terms.matrix.T).toarray(), np.stack(list(bm25_scores(queries, texts, "english")))
    )


def test_teachers_rank_a_topics_other_document_first_and_never_see_a_held_out_sentence(finished):
    collection = Collection.of(DOCUMENTS.values(), read_model(finished.folder, None, Silent()).tokenizer, 999, 99)
    topic = {word: n for n, words in enumerate(TOPICS) for word in words}
    assert len(collection.passages) == 40 and len(collection.held_out) == 10
    seen, checked = set(), 0
    for queries, passages, logits in teachers.ListMaker(collection, None, 0, "english", None).lists(3):
        seen.update(passages)
        assert not any(held in text for held in collection.held_out.values() for text in (*queries, *passages))
        assert len(set(passages)) == 32 and all(query in passages[n // 4] for n, query in enumerate(queries))
        topics = np.array([topic[text[:4]] for text in passages])
        for n, row in enumerate(logits):
            if (topics == topics[n // 4]).sum() == 2:
                assert topics[np.where(np.arange(32) == n // 4, -np.inf, row).argmax()] == topics[n // 4]
                checked += 1
    assert len(seen) == 40 and checked > 100


@pytest.mark.parametrize(
    "sentence", ["यह वाक्य संख्या {} है और लंबा है। ", "นี่คือประโยคที่{}ของเอกสารฉบับนี้ ", "word {} without any end "]
)
def test_text_without_full_stops_gives_passages_that_fit_and_held_out_queries(sentence):
    texts = ["".join(sentence.format(100 * n + i) for i in range(30)) for n in range(20)]
    collection = Collection.of(texts, tokenizer := tokenizer_of(texts, 500), 100, 999)
    assert len(collection.held_out) >= 5 and max(map(len, tokenizer.encode(collection.texts))) <= 120


def test_a_reranker_reorders_only_the_best_other_passages():
    class ByLength:
        def rerank(self, query, documents):
            return [type("Ranked", (), {"index": n}) for n in np.argsort([-len(text) for text in documents])]

    logits = np.array([[9.0, 5, 4, 3, 2, 1]])
    teachers._reorder(ByLength(), ["query"], ["x" * n for n in range(6)], logits)
    assert logits.tolist() == [[9, 2, 3, 4, 5, 1]]


def test_a_beir_folder_is_text_without_its_queries(judged):
    [part] = open_source(Source(str(judged)), Silent()).parts
    assert list(part.documents(ReadStats())) == list(DOCUMENTS.values())


@pytest.fixture(scope="module")
def adapted(judged, tmp_path_factory):
    tiny = settings(judged, tmp_path_factory.mktemp("start") / "run", model__vocab_size=900, train__steps=1)
    own = {
        "init_from": train(None, tiny | {"data.holdout": 0}).folder,
        "data.length": 64,
        "objective.lists": 4,
        "train.device_tokens": 256,
    }
    own |= {"compute.dtype": "float32", "data.train": judged}
    return own | {"run_dir": train("adapt", own | {"run_dir": tmp_path_factory.mktemp("adapt") / "run"}).folder}


def test_adapting_needs_a_start(judged, tmp_path):
    with pytest.raises(InputError, match="index bm25"):
        train("adapt", {"data.train": judged, "run_dir": tmp_path / "run"})


def test_it_adapts_and_compares_in_both_modes(adapted, capsys, tmp_path):
    run = adapted["run_dir"]
    assert json.loads(Path(run, "run.json").read_text())["steps"] == 4  # A list takes several microbatches.
    start, end = logged(run, "validation", "ndcg@10")
    hybrid_start, hybrid_end = logged(run, "validation", "hybrid_ndcg@10")
    train("adapt", adapted)
    printed = capsys.readouterr().err
    assert f"on 10 queries: the start {start:.4f}, the result {end:.4f}, BM25 0." in printed
    assert f"training adds {hybrid_end - hybrid_start:+.4f} to {hybrid_start:.4f}" in printed
    assert main(["report", run, "--output", str(tmp_path / "report.html")]) == 0
    load(run).export(tmp_path / "export")
    assert json.loads((tmp_path / "export/modules.json").read_text())


def test_the_start_is_kept_if_the_users_queries_say_that_it_is_better(adapted, judged, tmp_path, capsys):
    start = adapted["run_dir"]
    own = {
        "init_from": start,
        "data.train": judged,
        "data.length": 64,
        "objective.lists": 2,
        "compute.dtype": "float32",
    }
    own |= {"run_dir": tmp_path / "run", "optimizer.learning_rate": 5.0}
    with pytest.raises(InputError, match="must be one BEIR folder"):
        train("adapt", own | {"data.validation": judged / "corpus.jsonl"})
    run = train("adapt", own | {"data.validation": judged})
    assert run.metrics["examples"] == 20 and "The start is kept." in capsys.readouterr().err
    np.testing.assert_array_equal(load(run).embed("a text"), load(start).embed("a text"))
    (tmp_path / "few.txt").write_text("Too little text.")
    with pytest.raises(InputError, match="at least 20 different passages"):
        train("adapt", own | {"data.train": tmp_path / "few.txt", "run_dir": tmp_path / "other"})
