"""Each kind of data in memory is tokenized as the same data in a file is. It needs pandas and datasets."""

from pathlib import Path

import datasets
import pandas
import pyarrow
import pytest

import jax_mlm
from helpers import sentences, write_records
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
