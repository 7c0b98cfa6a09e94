import numpy as np
import pytest

from helpers import sentences, tokenizer_of, tuning, write_records
from jax_mlm import InputError, build_index, compare, load, report, train
from jax_mlm.cli.main import main
from jax_mlm.text import tokenizer
from jax_mlm.text.answers import best_span, f1_and_match
from jax_mlm.text.examples import pair_windows

QUESTION = "Where?"
PLAIN = "The cat purrs. "


def records(count):
    """The answer is the context's one place, and a third of the contexts have none."""
    for number, text in enumerate(sentences(count)):
        sentence = text.partition(".")[0] + "."
        answers = [sentence.removesuffix(".").split()[-1]] if number % 3 else []
        context = PLAIN * (number % 7) + (sentence if answers else "It hums.") + " It barks." * (number // 21)
        yield {"id": f"q{number}", "question": QUESTION, "context": context, "answers": answers}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("questions") / "questions.jsonl", records(84))


@pytest.fixture(scope="module")
def run(finished, data, tmp_path_factory):
    changes = {"data__validation": None, "data__holdout": 0.2, "train__steps": 80, "evaluation__every": 80}
    return train("qa", tuning(finished, data, tmp_path_factory.mktemp("qa") / "run", **changes))


def test_a_run_learns_to_answer_and_to_abstain(run, data, tmp_path, run_json):
    assert run.metrics["f1"] == run.metrics["exact_match"] == run_json("evaluate", run.folder)["f1"] == 1
    run_json("export", run.folder, tmp_path / "out")
    for model in (run.folder, tmp_path / "out"):
        scores = run_json("evaluate", model, f"data.validation={data}")
        assert [scores[name] for name in ("task", "examples", "exact_match", "f1")] == ["qa", 84, 1, 1]
        assert load(model).answer(QUESTION, PLAIN).text == ""
    assert load(run).answer(QUESTION, PLAIN, may_abstain=False).text


def test_an_answer_has_offsets_into_a_context_of_any_length(run):
    contexts = [PLAIN * before + "The owl hoots in the barn. " + PLAIN * (40 - before) for before in (0, 17, 40)]
    *found, empty = load(run).answer(QUESTION, [*contexts, ""])
    assert [(x.text, x.start, x.end) for x in found] == [
        ("barn", x.index("barn"), x.index("barn") + 4) for x in contexts
    ]
    assert all(0.5 < answer.score <= 1 for answer in found)
    assert (empty.text, empty.start, empty.end) == ("", 0, 0)


def test_the_command_takes_a_context_a_document_or_a_file_of_questions(run, data, tmp_path, run_json, capsys):
    text = f"{PLAIN}\nThe owl hoots in the barn.\n"
    (tmp_path / "a.txt").write_text(text)
    assert run_json("answer", run.folder, QUESTION, text)["start"] == text.index("barn")
    assert main(["answer", run.folder, QUESTION, text]) == 0 and capsys.readouterr().out.endswith("\tbarn\n")
    [whole] = run_json("answer", run.folder, QUESTION, "--input", tmp_path / "a.txt")
    assert whole["start"] == text.index("barn")
    found = run_json("answer", run.folder, "--input", data)
    assert [(x["id"], x["text"]) for x in found] == [(x["id"], "".join(x["answers"])) for x in records(84)]


def test_search_marks_the_answer(run, tmp_path, run_json, capsys):
    build_index("bm25", write_records(tmp_path / "a.jsonl", ["The owl hoots in the barn.", PLAIN]), tmp_path / "index")
    arguments = ["search", str(tmp_path / "index"), "Where? owl", "--answer", run.folder]
    assert [hit["answer"]["text"] for hit in run_json(*arguments)] == ["barn"]
    assert main(arguments) == 0 and "The owl hoots in the [[barn]]." in capsys.readouterr().out


def test_a_run_can_be_reported_and_compared(run, tmp_path):
    report([run.folder], tmp_path / "report.html")
    assert QUESTION in (tmp_path / "report.html").read_text()
    load(run).export(tmp_path / "out")
    assert compare(run.folder, tmp_path / "out")["metric"] == "f1"


def test_a_file_without_any_answer_is_refused(finished, tmp_path):
    data = write_records(tmp_path / "a.jsonl", [record | {"answers": []} for record in records(9)])
    with pytest.raises(InputError, match="no question has an answer"):
        train("qa", tuning(finished, data, tmp_path / "run", data__validation=None))


def test_wrong_calls_are_refused(run, finished):
    with pytest.raises(InputError, match="no head that answers"):
        load(finished).answer(QUESTION, PLAIN)
    with pytest.raises(InputError, match="use `answer`"):
        load(run).predict(PLAIN)
    with pytest.raises(InputError, match="2 questions, but 3 contexts"):
        load(run).answer([QUESTION] * 2, [PLAIN] * 3)
    with pytest.raises(InputError, match="must not be empty"):
        load(run).answer(" ", PLAIN)


@pytest.mark.parametrize(("question", "text"), [(3, 0), (3, 10), (3, 100), (50, 100), (50, 2)])
@pytest.mark.parametrize("length", [20, 21])
def test_the_best_span_is_that_of_a_search_through_all_windows(question, text, length):
    vocabulary = tokenizer_of(sentences(5), 384).vocabulary
    windows = pair_windows(vocabulary, length, np.full(question, 7), 1000 + np.arange(text))
    assert {token for window in windows for token in window.sequence.ids if token >= 1000} == set(
        range(1000, 1000 + text)
    )
    logits = [np.random.default_rng(n).normal(size=(len(window.sequence.ids), 2)) for n, window in enumerate(windows)]
    spans = [(-np.inf, 0, 0)]
    for window, own in zip(windows, logits, strict=True):
        ids = window.sequence.ids
        inside = np.flatnonzero(ids >= 1000)
        spans += [
            (own[a, 0] + own[b, 1], ids[a] - 1000, ids[b] - 999) for a in inside for b in inside if 0 <= b - a < 4
        ]
    assert best_span(windows, logits, 4, may_abstain=False)[:2] == max(spans)[1:]


def test_offsets_hold_where_a_long_text_is_tokenized_in_pieces(monkeypatch):
    own = tokenizer_of(sentences(5), 384)
    text = " ".join(sentences(10))
    whole = own.backend.encode(text, add_special_tokens=False)
    monkeypatch.setattr(tokenizer, "PIECE", 64)
    [(ids, offsets), _] = own.encode_with_offsets([text, ""])
    assert ids.tolist() == whole.ids and offsets.tolist() == list(map(list, whole.offsets))


@pytest.mark.parametrize(
    ("guess", "truths", "expected"),
    [
        ("The  Cat.", ["a cat"], (1, 1)),
        ("1,200 people", ["1200", "two"], (2 / 3, 0)),
        ("cat cat dog", ["cat dog dog bee"], (4 / 7, 0)),
        ("then", ["n"], (0, 0)),
        ("“café”", ["café"], (0, 0)),  # SQuAD removes only ASCII's punctuation.
        ("", ["cat", "the"], (0, 0)),
        ("", [], (1, 1)),
        ("cat", [], (0, 0)),
    ],
)
def test_the_scores_follow_squads_rules(guess, truths, expected):
    assert f1_and_match(guess, truths) == pytest.approx(expected)
