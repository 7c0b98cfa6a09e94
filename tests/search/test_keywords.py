"""BM25 as a model, its terms, and hybrid search."""

import math

import bm25s
import pytest
import Stemmer

from helpers import format_of, sentences, write_beir, write_records
from jax_mlm import build_index
from jax_mlm.cli.main import main
from jax_mlm.data import ReadStats, Source, open_examples
from jax_mlm.search.mining import mining_from
from jax_mlm.search.retrieval import keyword_search
from jax_mlm.search.scores import MODEL_SHARE, fused
from jax_mlm.search.terms import Analyser
from jax_mlm.utils import Silent


def test_the_scores_are_those_of_bm25s_with_its_own_tokenizer():
    documents = sentences(40)
    query = "Are the cats purring in gardens? Cats!"
    stemmer = Stemmer.Stemmer("english")
    peer = bm25s.BM25()
    peer.index(bm25s.tokenize(documents, stopwords="en", stemmer=stemmer, show_progress=False), show_progress=False)
    [terms] = bm25s.tokenize(query, stopwords="en", stemmer=stemmer, return_ids=False, show_progress=False)
    expected = {str(n): score for n, score in enumerate(peer.get_scores(terms)) if score > 0}
    numbered = [(str(number), text) for number, text in enumerate(documents)]
    found = keyword_search({"q": query, "none": "the zebra"}, numbered, 99, Silent())
    assert found == {"q": pytest.approx(expected), "none": {}}
    assert 0 < len(expected) < 40


@pytest.mark.parametrize(
    ("language", "text", "terms"),
    [
        ("english", "The ﬁnal CAFE\u0301S of a city's", ["final", "café", "cafe", "citi"]),
        ("german", "Die Häuser daß Straßen", ["haus", "=häuser", "strass", "=strassen"]),
        ("none", "The cats", ["the", "cats"]),
        ("none", "हिन्दी भाषा", ["हिन्दी", "भाषा"]),
        ("english", "東京都cats", ["東", "京", "都", "東京", "京都", "cat"]),
    ],
)
def test_terms(language, text, terms):
    assert Analyser(language).content_terms(text) == terms


# A query, and the text that it must find first among all of them.
FOUND = {
    "Москва": "Он живёт в Москве.",
    "서울": "그는 서울에서 일한다.",
    "cafe": "A small café.",
    "Łodz": "She lives in Łódź.",
    "ISTANBUL": "İstanbul büyük.",
    "international": "An inter\u00adnational treaty.",
    "كتاب": "هذا الْكِتَابُ جديد",
    "ירושלים": "הוא גר בירושלים",
    "Αθήνα": "Η ΑΘΗΝΑ είναι μεγάλη",
    "किताब": "ये किताबें नई हैं",
    "ข้าวผัด": "ฉันชอบกินข้าวผัดกุ้ง",
    "C++": "A book on C++ templates.",
    "C#": "A book on C# generics.",
    "IT": "Ask the IT desk, which is downstairs.",
    "7": "Room 7 is free.",
    "to be or not to be": "To be, or not to be, that is the question.",
    "vitamin C": "Oranges and lemons hold vitamin C.",
    "vitamin a": "Carrots and spinach hold vitamin A.",
}


def test_a_query_finds_its_text_in_any_script_with_no_flag(tmp_path):
    others = ["Take vitamin D.", "It is what it is.", "Room 77 is taken."]
    index = build_index("bm25", write_records(tmp_path / "a.jsonl", [*others, *FOUND.values()]), tmp_path / "index")
    assert {query: index.search(query)[0].text for query in FOUND} == FOUND


def test_the_language_of_an_index_is_detected(tmp_path):
    texts = ["Die Häuser am Fluss wurden im vergangenen Jahr von der Stadt verkauft, weil niemand darin wohnen wollte."]
    texts += ["Am Abend gehen wir mit den Kindern durch den Wald, und danach essen wir zusammen in der kleinen Küche."]
    index = build_index("bm25", write_records(tmp_path / "a.jsonl", texts), tmp_path / "index")
    assert [hit.text for hit in index.search("Haus")] == texts[:1]


def test_a_model_that_cannot_read_a_query_leaves_it_to_the_keywords(finished, tmp_path, capsys):
    texts = ["Он живёт в Москве.", "Кошка спит дома.", "Завтра будет дождь."]
    index = build_index(finished, write_records(tmp_path / "a.jsonl", texts), tmp_path / "index")
    assert "cannot read Cyrillic" in capsys.readouterr().err
    assert index.search("кошки") == index.search("кошки", mode="bm25") != []
    assert "only keywords are matched" in capsys.readouterr().err
    assert len(index.search("A cat")) == 3
    assert not capsys.readouterr().err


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
    where = f"data.validation={judged}"
    expected = pytest.approx((1 / math.log2(3) + 1) / 2)
    assert run_json("evaluate", "bm25", where)["ndcg@10"] == expected
    assert run_json("evaluate", "bm25", where, "search.language=none")["ndcg@10"] == 0
    alone, both = (run_json("evaluate", finished.folder, where, f"search.mode={mode}") for mode in ("dense", "hybrid"))
    assert alone["bm25_ndcg@10"] == both["bm25_ndcg@10"] == expected
    assert both["ndcg@10"] > alone["ndcg@10"]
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
        assert main(["evaluate", "bm25", *arguments]) == 2
        assert message in capsys.readouterr().err


def test_bm25_mines_the_documents_that_share_a_querys_terms(judged):
    [part] = open_examples(Source(str(judged)), format_of("embed"), ("train",), mining_from("bm25", 2, Silent())).parts
    expected = [["cats", "A cat purrs.", "Cats, cats and dogs."], ["hooting", "An owl hoots."]]
    assert [list(example.texts) for example in part.read(ReadStats())] == expected


def test_a_minority_language_that_comes_first_decides_nothing(finished, tmp_path, capsys):
    german = "Die Häuser am Fluss wurden im vergangenen Jahr von der Stadt verkauft, weil niemand darin wohnen wollte."
    english = "The houses by the river were sold by the city last year, because nobody wanted to live in them."
    texts = [f"{text} {number}" for text, count in ((german, 40), (english, 120)) for number in range(count)]
    index = build_index(finished, write_records(tmp_path / "a.jsonl", texts), tmp_path / "index")
    assert index.search("zebra")
    assert index.search("selling housing", mode="bm25")
    assert "cannot read" not in capsys.readouterr().err


def test_a_compound_name_matches_whole_and_by_its_parts(tmp_path):
    texts = ["The server 10.0.1.2 is up.", "The server 10.0.2.1 is up.", "It failed with ERR_CONN_RESET."]
    index = build_index("bm25", write_records(tmp_path / "a.jsonl", texts), tmp_path / "index")
    assert [index.search(query)[0].text for query in ("10.0.1.2", "10.0.2.1", "CONN_RESET")] == texts
