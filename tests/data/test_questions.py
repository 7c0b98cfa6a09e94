import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import format_of, write_records
from jax_mlm import InputError
from jax_mlm.data import Source
from jax_mlm.evaluation.examples import read_examples
from jax_mlm.utils import Silent

CONTEXT = "In 1950, Zoë had 5 cats.\nHer 5 dogs barked."
EXPECTED = [([CONTEXT, "How many dogs?", "5", "5 dogs"], ("29", "29")), ([CONTEXT, "Any cows?"], ())]
SPANS = [{"text": "5", "answer_start": 29}, {"text": " 5 dogs", "answer_start": 28}, {"text": "5", "answer_start": 29}]
FLAT = [
    {"context": CONTEXT, "question": " How many dogs?", "answers": {"text": ["5", "5 dogs"], "answer_start": [29, 29]}},
    {"context": CONTEXT, "question": "Any cows?", "answers": {"text": [], "answer_start": []}},
]


def read(path, **options):
    return [tuple(example) for example in read_examples(Source(str(path), **options), format_of("qa"), Silent())]


@pytest.mark.parametrize("indent", [None, 2])
def test_squads_own_layout(indent, tmp_path):
    impossible = {"question": "Any cows?", "answers": [], "plausible_answers": SPANS, "is_impossible": True}
    paragraph = {"context": CONTEXT, "qas": [{"id": "a", "question": "How many dogs?", "answers": SPANS}, impossible]}
    whole = {"version": "v2.0", "data": [{"title": "Zoë", "paragraphs": [paragraph]}]}
    (tmp_path / "a.json").write_text(json.dumps(whole, indent=indent))
    assert read(tmp_path / "a.json") == EXPECTED


def test_one_record_for_each_question(tmp_path):
    pq.write_table(pa.Table.from_pylist(FLAT), tmp_path / "a.parquet")
    assert read(write_records(tmp_path / "a.jsonl", FLAT)) == read(tmp_path / "a.parquet") == EXPECTED


@pytest.mark.parametrize(("start", "expected"), [("29", "29"), ("31.0", "29"), ("", "17"), ("-1", "17")])
def test_an_answer_is_its_nearest_whole_occurrence(start, expected, tmp_path):
    rows = f'Q,Passage,Answer,answer_start\r\nHow many?,"{CONTEXT}",5,{start}\r\nAny cows?,"{CONTEXT}",,\r\n'
    (tmp_path / "a.csv").write_bytes(rows.encode("utf-8-sig"))
    assert read(tmp_path / "a.csv", field=("q", "passage")) == [([CONTEXT, "How many?", "5"], (expected,)), EXPECTED[1]]


@pytest.mark.parametrize(
    ("fields", "answers", "starts"),
    [
        ({"answer": "Cats. Her"}, ["cats.\nHer"], ("19",)),
        ({"answer": 1950}, ["1950"], ("3",)),
        ({"answer": float("nan"), "context": "financial"}, [], ()),
        ({"is_impossible": True}, [], ()),
        ({"answer": "北京", "answer_start": 3, "context": "他在北京工作。北京。"}, ["北京"], ("2",)),
    ],
)
def test_answers_as_people_save_them(fields, answers, starts, tmp_path):
    record = {"context": CONTEXT, "question": "What?"} | fields
    assert read(write_records(tmp_path / "a.jsonl", [record])) == [([record["context"], "What?", *answers], starts)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"answers": ["six"]}, "line 1: question q7: the answer 'six' is not in its context"),
        ({"answers": ["ARK"]}, "'ARK' is not in its context"),
        ({"answers": str(FLAT[0]["answers"])}, "saved as one text"),
        ({"answers": "['5 dogs']"}, "saved as one text"),
        ({"answers": [{"answer_start": 3}]}, "no field 'text'"),
        ({"context": ["a", "b"]}, "list, not a string"),
    ],
)
def test_a_broken_question_is_named_or_skipped(changes, message, tmp_path):
    path = write_records(tmp_path / "a.jsonl", [FLAT[0] | {"id": "q7"} | changes, FLAT[1]])
    with pytest.raises(InputError, match=message):
        read(path)
    assert read(path, skip_broken=True) == EXPECTED[1:]


def test_questions_without_a_field_for_answers_are_not_taken_as_unanswerable(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"context": CONTEXT, "question": "Who?", "reply": "Zoë"}])
    with pytest.raises(InputError, match="no field 'answers'"):
        read(path)
    assert read(path, label="reply") == [([CONTEXT, "Who?", "Zoë"], ("9",))]
