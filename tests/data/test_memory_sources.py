"""Data in memory gives what the same data in a file does."""

import io
import stat
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import jax_mlm
from helpers import logged, sentences, tuning, write_records
from jax_mlm import InputError
from jax_mlm.config.request import read_request

RECORDS = [{"text": text, "label": "cat" if "cat" in text else "other"} for text in dict.fromkeys(sentences(90))]


def source_of(data):
    return read_request("classify", {"data.train": data}).draft.data.train


def test_a_run_on_records_resumes_and_is_evaluated_and_compared_from_python(finished, tmp_path, run_json):
    training, test = RECORDS[:60], RECORDS[60:]
    overrides = tuning(finished, "", tmp_path / "run", data__validation=test, train__steps=2) | {"data.train": training}
    jax_mlm.train("classify", overrides)
    run = jax_mlm.train("classify", overrides | {"train.steps": 3})
    assert logged(run, name="step") == [2, 3]

    file = f"data.validation={write_records(tmp_path / 'test.jsonl', test)}"
    assert jax_mlm.evaluate(run, {"data.validation": test}) == run_json("evaluate", run.folder, file)
    from_python = jax_mlm.compare(run, run, {"data.validation": test}, step_a=3)
    assert from_python == run_json("compare", run.folder, run.folder, "--step-a=3", file)


def test_records_can_be_mixed_with_files_and_given_to_a_stage():
    texts = [{"text": "One."}, {"text": "Two."}]
    mixed = source_of([{"path": texts, "weight": 3}, {"path": "b.txt", "weight": 1}])
    assert [source.weight for source in mixed] == [3, 1] and mixed[1].path == "b.txt"
    assert Path(mixed[0].path).read_text() == '{"text": "One."}\n{"text": "Two."}\n'
    request = read_request(None, {"stages": [{"data": {"train": texts}}, {}], "stages.stage2.data.train": texts})
    assert [stage["data.train"] for stage in request.stages] == [mixed[0].path] * 2


def test_the_saved_file_is_private_and_takes_numpy_values():
    [source] = source_of([{"text": np.str_("One."), "label": np.int64(3), "path": "a/b.py"}])
    assert Path(source.path).read_text() == '{"text": "One.", "label": 3, "path": "a/b.py"}\n'
    assert stat.S_IMODE(Path(source.path).stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([{"text": "One."}, "Two."], "record 2 is not a dictionary"),
        (["The cat purrs in the barn.", "It barks."], "these are texts"),
        (np.array(["One.", "Two."]), "single column"),
        ({"text": ["One."], "label": ["a"]}, "dictionary of columns"),
        ([{"text": io.StringIO()}], "cannot be saved"),
        ({"train": pyarrow.table({"text": ["a"]}), "test": pyarrow.table({"text": ["b"]})}, "splits train, test"),
        ([{"path": "a.txt", "wieght": 1}], "the nearest is data.train.weight"),
    ],
)
def test_what_is_not_a_source_is_named(data, message):
    with pytest.raises(InputError, match=message):
        source_of(data)


def test_data_in_the_wrong_argument_is_refused(finished):
    table = pyarrow.Table.from_pylist(RECORDS)
    with pytest.raises(InputError, match="the config comes first"):
        jax_mlm.train({"data.train": RECORDS})
    with pytest.raises(InputError, match="a folder, and not a config"):
        jax_mlm.train(finished)
    for data in (RECORDS, table):
        with pytest.raises(InputError, match="overrides must be keys and values"):
            jax_mlm.evaluate(finished, data)
    for data in (RECORDS[0], table):
        with pytest.raises(InputError, match="give the texts alone"):
            jax_mlm.load(finished).embed(data)
