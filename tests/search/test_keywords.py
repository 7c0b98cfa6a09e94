"""BM25 as a model, its terms, and hybrid search."""

import math

import bm25s
import pytest
import Stemmer

from helpers import format_of, sentences, write_beir
from jax_mlm.cli.main import main
from jax_mlm.data import ReadStats, Source, open_examples
from jax_mlm.search.keywords import Analyser
from jax_mlm.search.retrieval import keyword_search, mining_from
from jax_mlm.search.scores import MODEL_SHARE, fused
from jax_mlm.utils import Silent


def test_the_scores_are_those_of_bm25s_with_its_own_tokenizer():
    documents, query, stemmer = sentences(40), "Are the cats purring in gardens? Cats!", Stemmer.Stemmer("english")
    peer = bm25s.BM25()
    peer.index(bm25s.tokenize(documents, stopwords="en", stemmer=stemmer, show_progress=False), show_progress=False)
    [terms] = bm25s.tokenize(query, stopwords="en", stemmer=stemmer, return_ids=False, show_progress=False)
    expected = {str(n): score for n, score in enumerate(peer.get_scores(terms)) if score > 0}
    found = keyword_search(
        {"q": query, "none": "the zebra"}, ((str(n), x) for n, x in enumerate(documents)), 99, Silent()
    )
    assert found == {"q": pytest.approx(expected), "none": {}} and 0 < len(expected) < 40


@pytest.mark.parametrize(
    ("language", "text", "terms"),
    [
        ("english", "The ﬁnal CAFE\u0301S of a city", ["final", "café", "citi"]),
        ("german", "Die Häuser daß Straßen", ["haus", "strass"]),
        ("none", "The cats", ["the", "cats"]),
        ("none", "हिन्दी भाषा", ["हिन्दी", "भाषा"]),
        ("english", "東京都cats", ["cat", "東", "京", "都", "東京", "京都"]),
    ],
)
def test_terms(language, text, terms):
    assert Analyser(language).terms(text) == terms


def test_a_fused_score_is_the_weighted_sum_of_scaled_scores():
    found = fused({"a": 0.9, "b": 0.7, "c": 0.5}, {"c": 8.0, "d": 2.0})
    assert found == pytest.approx(
        {"a": MODEL_SHARE, "b": MODEL_SHARE / 2, "c": 1 - MODEL_SHARE, "d": (1 - MODEL_SHARE) / 4}
    )
    assert fused({"a": 0.3}, {}) == {"a": MODEL_SHARE}


@pytest.fixture
def judged(tmp_path):
    documents = {"1": "A cat purrs.", "2": "Cats, cats and dogs.", "3": "An owl hoots.", "4": "The river."}
    return write_beir(tmp_path / "set", {"a": "cats", "b": "hooting"}, documents, {"a": ["1"], "b": ["3"]})


def test_bm25_is_scored_compared_and_shown_beside_a_model(judged, finished, run_json, capsys):
    where, expected = f"data.validation={judged}", pytest.approx((1 / math.log2(3) + 1) / 2)
    assert run_json("evaluate", "bm25", where)["ndcg@10"] == expected
    assert run_json("evaluate", "bm25", where, "search.language=none")["ndcg@10"] == 0
    alone, both = (run_json("evaluate", finished.folder, where, f"search.mode={mode}") for mode in ("dense", "hybrid"))
    assert alone["bm25_ndcg@10"] == both["bm25_ndcg@10"] == expected and both["ndcg@10"] > alone["ndcg@10"]
    found = run_json("compare", "bm25", finished.folder, where, "search.mode=hybrid")
    assert (found["a"], found["b"]) == (expected, both["ndcg@10"])
    assert run_json("compare", finished.folder, finished.folder, where)["bm25_ndcg@10"] == expected
    for arguments, message in [
        ((), "name the data"),
        ((where, "task=similarity"), "can only search"),
        ((where, "search.language=klingon"), "language must be one of"),
        ((where, "search.mode=fuzzy"), "search.mode"),
        ((where, "--step=3"), "not a run"),
    ]:
        assert main(["evaluate", "bm25", *arguments]) == 2 and message in capsys.readouterr().err


def test_bm25_mines_the_documents_that_share_a_querys_terms(judged):
    [part] = open_examples(Source(str(judged)), format_of("embed"), ("train",), mining_from("bm25", 2, Silent())).parts
    expected = [["cats", "A cat purrs.", "Cats, cats and dogs."], ["hooting", "An owl hoots."]]
    assert [list(example.texts) for example in part.read(ReadStats())] == expected
