"""Each kind of data in memory is tokenized as the same data in a file is. It needs pandas and datasets."""

from pathlib import Path

import datasets
import pandas
import pyarrow
import pytest

import jax_mlm
from helpers import sentences, write_records
from jax_mlm.config.request import read_request
from jax_mlm.data import Cache

RECORDS = [{"text": text, "label": "cat" if "cat" in text else "other"} for text in dict.fromkeys(sentences(90))]


def frame(records):
    return pandas.DataFrame(records, index=[f"row {number}" for number in range(len(records))])


def dataset(records):
    """It is a selection, and its labels are numbers whose names it keeps beside them."""
    return datasets.Dataset.from_list(records * 2).class_encode_column("label").select(range(len(records)))


@pytest.mark.parametrize("make", [list, pyarrow.Table.from_pylist, frame, dataset])
def test_it_gives_the_files_tokens_and_finds_its_cache_again(make, finished, tmp_path):
    def cache_of(data):
        overrides = {"init_from": finished, "data.train": data, "data.length": 32, "run_dir": tmp_path / "run"}
        return Cache.open(Path(jax_mlm.prepare("classify", overrides)["caches"][0]))

    cache = cache_of(make(RECORDS))
    assert cache.content == cache_of(write_records(tmp_path / "a.jsonl", RECORDS)).content
    assert cache.folder == cache_of(make(RECORDS)).folder != cache_of(make(RECORDS[1:])).folder


def test_a_datasets_transform_is_applied():
    shouting = datasets.Dataset.from_list([{"text": "a b"}]).with_transform(lambda rows: {"text": ["A B"]})
    [source] = read_request(None, {"data.train": shouting}).draft.data.train
    assert Path(source.path).read_text() == '{"text": "A B"}\n'


def test_a_run_resumes_on_the_same_rows_in_another_file_but_not_on_other_rows(finished, tmp_path):
    overrides = {"init_from": finished, "data.length": 32, "run_dir": tmp_path / "run", "train.steps": 1}
    jax_mlm.train("classify", overrides | {"data.train": frame(RECORDS)})
    assert jax_mlm.train("classify", overrides | {"data.train": pyarrow.Table.from_pylist(RECORDS)}).step == 1
    with pytest.raises(jax_mlm.InputError, match="not the text that it was trained on"):
        jax_mlm.train("classify", overrides | {"data.train": frame(RECORDS[1:])})
