import json
import random
import sys
import unicodedata
from pathlib import Path

import pytest

from helpers import arguments, assert_same_weights, settings
from jax_mlm import InputError, train
from jax_mlm.cli.main import main
from jax_mlm.data import Cache
from jax_mlm.data.cleaning.job import CleaningJob
from jax_mlm.data.sources import base
from jax_mlm.text.tokenizer import read_tokenizer
from jax_mlm.text.words import words_of

pytest.importorskip("datatrove")
STOP_WORDS = ["the", "of", "and", "to"]


def article(seed, lines=12):
    """Made-up prose that passes every filter, and shares no run of words with any other seed's."""
    rng = random.Random(seed)
    words = ["".join(rng.choices("bcdfgklmnprst", k=2) + rng.choices("aeiou", k=2) + ["n"]) for _ in range(24 * lines)]
    words[::6] = rng.choices(STOP_WORDS, k=4 * lines)
    return "\n".join(" ".join(words[start : start + 24]) + "." for start in range(0, len(words), 24))


def edited(text):
    words = text.split(" ")
    return " ".join([*words[:100], "changed", *words[101:]])


ARTICLES = list(map(article, range(30)))


@pytest.fixture
def write(tmp_path):
    def write_file(name, texts):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return str(path)

    return write_file


@pytest.fixture
def prepare(run_json, tmp_path):
    """It gives the result, and under "texts" and "held" the documents that each cache holds."""

    def run(source, **changes):
        overrides = settings("", tmp_path / "run", data__cache_dir=str(tmp_path / "cache"), **changes)
        result = run_json("prepare", *arguments(overrides | {"data.train": source}))
        tokenizer = read_tokenizer(Path(result["tokenizer"])).backend

        def texts(cache, held_out):
            blocks = [cache.read(block) for block in cache.blocks if block.held_out == held_out]
            return [tokenizer.decode(ids.tolist()).strip() for block in blocks for ids in block.documents()]

        caches = [Cache.open(Path(folder)) for folder in result["caches"]]
        result["texts"] = [texts(cache, held_out=False) for cache in caches]
        result["held"] = [texts(cache, held_out=True) for cache in caches]
        return result

    return run


@pytest.mark.parametrize(("kind", "removed"), [("exact", 5), ("near", 10)])
def test_duplicates_go_across_files_and_sources_and_never_straddle_the_splits(
    kind, removed, write, prepare, tmp_path, monkeypatch
):
    monkeypatch.setattr(base, "PART_BYTES", 100)
    write("a/1.jsonl", ARTICLES[:10] + ARTICLES[:2])
    write("a/2.jsonl", ARTICLES[10:20] + list(map(edited, ARTICLES[5:10])))
    sources = [str(tmp_path / "a"), write("b.jsonl", ARTICLES[17:])]
    result = prepare(sources, data__dedup=kind, data__holdout=0.4)
    kept = [text for texts in result["texts"] + result["held"] for text in texts]
    assert result["removed"] == {"dedup": removed}
    assert len(kept) == len(set(kept)) == 40 - removed
    assert not set(ARTICLES[17:20]) & {*result["texts"][1], *result["held"][1]}  # The first source keeps its copies.
    assert set(ARTICLES) <= set(kept)
    assert result["validation"]["documents"] > 5


@pytest.mark.parametrize(("kind", "change"), [("exact", str), ("near", edited)])
def test_a_validation_source_keeps_its_documents(kind, change, write, prepare):
    validation = [*map(change, ARTICLES[:4]), ARTICLES[29], ARTICLES[29]]
    result = prepare(write("a.jsonl", ARTICLES[:20]), data__validation=write("v.jsonl", validation), data__dedup=kind)
    assert result["texts"] == [ARTICLES[4:20], validation]


def test_a_copy_of_a_validation_document_is_found_after_a_filter_has_dropped_its_lines(write, prepare):
    titled = [f"A title\n{text}" for text in ARTICLES[:3]]
    cleaning = {"data__validation": write("v.jsonl", titled), "data__dedup": "exact", "data__filters": "c4_quality"}
    assert prepare(write("a.jsonl", titled + ARTICLES[3:9]), **cleaning)["texts"] == [ARTICLES[3:9], titled]


def test_a_command_that_another_overtakes_does_not_undo_its_work(write, prepare, monkeypatch):
    path = write("a.jsonl", ARTICLES[:9] * 2)
    find = CleaningJob._write_duplicates

    def overtaken(job, report):
        monkeypatch.setattr(CleaningJob, "_write_duplicates", find)
        prepare(path, data__dedup="exact")
        find(job, report)

    monkeypatch.setattr(CleaningJob, "_write_duplicates", overtaken)
    assert prepare(path, data__dedup="exact", model__vocab_size=377)["removed"] == {"dedup": 9}


def test_a_thai_word_is_no_overlap_but_a_passage_is(write, prepare):
    rng = random.Random(0)
    words = words_of(GOOD_TEXT["th"])
    one, two, three = ("".join(rng.choices(words, k=90)) for _ in range(3))
    texts = [two[:100] + one[50:65] + two[100:], three[:101] + one[33:150] + three[101:]]
    result = prepare(write("a.jsonl", texts), data__exclude=write("test.jsonl", [one]), data__holdout=0)
    assert result["texts"] == [texts[:1]]


def test_exclude_reads_a_beir_folders_queries_and_says_what_it_guessed(write, prepare, tmp_path, capsys):
    query = article(99, 1)
    write("beir/corpus.jsonl", ARTICLES[:1])
    write("beir/queries.jsonl", [query])
    (tmp_path / "beir/qrels").mkdir()
    (tmp_path / "beir/qrels/test.tsv").write_text("1\t1\t1\n")
    path = write("a.jsonl", [f"{ARTICLES[9]} {query}", *ARTICLES[:5]])
    assert prepare(path, data__exclude=str(tmp_path / "beir"))["removed"] == {"exclude": 2}
    overrides = settings(path, tmp_path / "run", data__exclude=write("t.jsonl", ["", query]))
    assert main(["prepare", *arguments(overrides)]) == 0
    assert "t.jsonl: 1 empty record(s) skipped" in capsys.readouterr().err
    for command, excluded, message in (("prepare", path, "after cleaning"), ("plan", "nope.jsonl", "no such file")):
        assert main([command, *arguments(settings(path, tmp_path / "run", data__exclude=excluded))])
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("later", [["b"], ["a", "b"], ["b", "a"]])
def test_no_stage_trains_on_a_near_copy_of_what_a_later_one_holds_out(later, write, run_json, tmp_path):
    paths = {
        "a": write("a.jsonl", ARTICLES),
        "b": write("b.jsonl", [*map(edited, ARTICLES[:20]), *map(article, range(40, 60))]),
    }
    stages = [{"name": "first"}, {"name": "last", "data.train": [paths[name] for name in later]}]
    overrides = settings(paths["a"], tmp_path / "run", data__dedup="near", data__holdout=0.3, stages=stages)
    first, last = run_json("prepare", *arguments(overrides))["stages"]

    def beginnings(stage, held_out):
        caches = [Cache.open(Path(folder)) for folder in stage["caches"]]
        blocks = [cache.read(block) for cache in caches for block in cache.blocks if block.held_out == held_out]
        return {ids[:30].tobytes() for block in blocks for ids in block.documents()}

    assert len(beginnings(last, True)) > 3
    assert not beginnings(last, True) & beginnings(first, False)
    assert len(beginnings(first, True)) > 3
    assert not beginnings(first, True) & beginnings(first, False)


def test_a_short_question_is_found_where_a_document_quotes_it(write, prepare):
    questions = ["Which river is the longest one in all of Europe?", "ฉันชอบกินข้าวผัดกุ้งมากกว่าก๋วยเตี๋ยว", "Of the"]
    texts = [f"{ARTICLES[0]} She asked: {questions[0].lower()} Nobody knew.", f"เขาพูดว่า{questions[1]}เสมอ"]
    kept = [f"{ARTICLES[1]} Which river is the longest one in Asia?", *ARTICLES[2:5]]
    result = prepare(write("a.jsonl", texts + kept), data__exclude=write("test.jsonl", questions), data__holdout=0)
    assert result["texts"] == [kept]


GOOD_TEXT = {
    "de": "Am Morgen fuhr die Familie mit dem Zug ans Meer, wo sie bis zum späten Abend am Strand spazieren ging.",
    "hi": "सुबह परिवार रेलगाड़ी से समुद्र के किनारे गया और शाम तक वहाँ रेत पर टहलता रहा।",
    "ko": "아침에 가족은 기차를 타고 바다로 가서 늦은 저녁까지 해변을 함께 걸었다.",
    "zh": "早上全家人坐火车去了海边，他们在沙滩上一直散步到很晚才回家。",
    "th": "ตอนเช้าครอบครัวนั่งรถไฟไปทะเลและเดินเล่นบนชายหาดจนถึงค่ำ",
}


def test_quality_rules_keep_good_text_in_other_languages(write, prepare):
    texts = ["\n".join(f"{day} {text}" for day in range(8)) for text in GOOD_TEXT.values()]
    filters = ["gopher_quality", "fineweb_quality", "c4_quality"]
    result = prepare(write("a.jsonl", [*texts, *GOOD_TEXT.values()]), data__filters=filters, data__holdout=0)
    assert result["texts"] == [texts]


def test_near_duplicates_in_a_script_without_spaces_and_short_texts(write, prepare):
    rng = random.Random(0)
    chinese = ["".join(chr(rng.randrange(0x4E00, 0x5200)) for _ in range(400)) for _ in range(6)]
    short = ["Yes.", "No.", "Thank you very much", "Thank you", "1984", "!!!"]
    texts = [*chinese, *short, chinese[0][:200] + "变" + chinese[0][201:], "Thank you"]
    result = prepare(write("a.jsonl", texts), data__dedup="near", data__holdout=0)
    assert result["texts"] == [chinese + short]


def test_what_overlaps_an_evaluation_set_is_removed(write, prepare):
    passages = [article(100 + n, 1) for n in range(3)]
    planted = [f"{ARTICLES[0]} {passages[0]} More.", passages[1].upper().replace(" ", ",  "), "A short question?"]
    near_miss = ARTICLES[1] + " " + " ".join(passages[2].split()[:11])
    excluded = write("test.jsonl", [*passages, "A short question?"])
    result = prepare(write("a.jsonl", [*planted, near_miss, *ARTICLES[2:]]), data__exclude=excluded, data__holdout=0)
    assert result["texts"] == [[near_miss, *ARTICLES[2:]]]
    assert result["removed"] == {"exclude": 3}
    assert " ".join(passages[0].split()[:12]) in result["removed_examples"]["exclude"][0]["reason"]


def test_each_filter_removes_its_kind_and_a_source_can_do_without(write, prepare, tmp_path, capsys):
    bad = {
        "gopher_quality": "Too short.",
        "gopher_repetition": "\n".join([article(50, 3)] * 4),
        "fineweb_quality": article(51).replace(".", ""),
        "c4_quality": article(52) + "\nWe use lorem ipsum in all of these pages.",
    }
    with_menu = ARTICLES[0] + "\nPlease enable JavaScript to see the menu."
    path = write("a.jsonl", [*bad.values(), with_menu, *ARTICLES[1:9]])
    sources = [path, {"path": write("b.jsonl", ["Kurz.", "Auch kurz."]), "filters": []}]
    result = prepare(sources, data__filters=list(bad), data__holdout=0)
    assert result["texts"] == [ARTICLES[:9], ["Kurz.", "Auch kurz."]]
    assert result["removed"] == dict.fromkeys(bad, 1)
    first_examples = {name: examples[0]["text"] for name, examples in result["removed_examples"].items()}
    assert first_examples == {name: text[:160] for name, text in bad.items()}
    assert main(["prepare", *arguments(settings(path, tmp_path / "run", data__filters="gopher_quality"))]) == 0
    shown = capsys.readouterr().out
    assert "removed by gopher_quality  1 document" in shown
    assert "(gopher_short_doc) Too short." in shown


def test_an_accent_matches_however_it_is_saved(write, prepare):
    composed = [text.replace("a", "á") for text in ARTICLES[:4]]
    apart = [unicodedata.normalize("NFD", text) for text in composed]
    cleaning = {"data__dedup": "near", "data__exclude": write("test.jsonl", apart[:1])}
    assert prepare(write("a.jsonl", [*composed, apart[1]]), **cleaning)["removed"] == {"exclude": 1, "dedup": 1}


def test_the_cache_depends_on_each_setting_and_on_the_excluded_text(write, prepare):
    path = write("a.jsonl", ARTICLES[:6])
    excluded = write("test.jsonl", ARTICLES[:1])
    changes = [{}, {"data__dedup": "exact"}, {"data__dedup": "near"}, {"data__filters": "c4_quality"}]
    caches = [prepare(path, **change)["caches"][0] for change in [*changes, {"data__exclude": excluded}]]
    write("test.jsonl", ARTICLES[:2])
    again = prepare(path, data__exclude=excluded)
    assert len({*caches, *again["caches"]}) == 6
    assert again["removed"] == {"exclude": 2}


def test_training_on_a_prepared_cache_needs_no_datatrove_and_resumes(write, prepare, tmp_path, monkeypatch):
    path = write("a.jsonl", ARTICLES * 2)
    excluded = write("test.jsonl", ARTICLES[:1])
    cleaning = {"data__dedup": "near", "data__filters": "c4_quality", "data__exclude": excluded}
    assert prepare(path, **cleaning, prepare__executor="local", prepare__workers=1)["removed"]["dedup"] == 29
    monkeypatch.setitem(sys.modules, "datatrove", None)
    cleaning |= {"data__cache_dir": str(tmp_path / "cache"), "prepare__executor": "ray"}
    run = train(None, settings(path, tmp_path / "run", **cleaning))
    clean = train(None, settings(write("b.jsonl", ARTICLES[1:]), tmp_path / "clean"))
    assert_same_weights(run, clean)
    monkeypatch.undo()
    moved = {"data__exclude": str(Path(excluded).rename(tmp_path / "moved.jsonl")), "prepare__executor": None}
    assert train(None, settings(path, tmp_path / "run", **cleaning | moved, train__steps=11)).step == 11
    monkeypatch.setitem(sys.modules, "datatrove", None)
    assert train(None, settings(path, tmp_path / "run", **cleaning, train__steps=12)).step == 12
    with pytest.raises(InputError, match=r"data\.dedup"):
        train(None, settings(path, tmp_path / "run", **cleaning | {"data__dedup": "exact"}))
    with pytest.raises(InputError, match="cluster"):
        train(None, settings(path, tmp_path / "other", data__dedup="exact"))
