"""TensorFlow Datasets, named as `tfds:NAME[/CONFIG][:VERSION][@SPLIT]` or `tfds:FOLDER[@SPLIT]`."""

import importlib.util
import itertools
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from jax_mlm.data.sources.hub_datasets import HUB_PREFIX
from jax_mlm.utils import InputError, Monitor, require
from jax_mlm.utils.storage import Path, as_path, is_remote, read_json

TFDS_PREFIX = "tfds:"
READ_BATCH = 256


def names_tfds(path: str) -> bool:
    """Whether `path` has the prefix `tfds:`, or is a folder that TFDS has prepared."""
    if path.startswith((TFDS_PREFIX, HUB_PREFIX)):
        return path.startswith(TFDS_PREFIX)
    folder = as_path(path.partition("@")[0])
    return (folder / "dataset_info.json").exists() and (folder / "features.json").exists()


def has_tensorflow() -> bool:
    return importlib.util.find_spec("tensorflow") is not None


class TfdsSplit:
    """A split of a TFDS dataset, or a slice of one. `shards` lists the files and record ranges that it covers.

    Where the path names no split, it is the first of `splits` that the dataset has.
    """

    def __init__(self, path: str, monitor: Monitor, splits: tuple[str, ...] = ("train",)) -> None:
        name, _, split = path.removeprefix(TFDS_PREFIX).partition("@")
        try:
            self.builder = _builder(name, monitor)
            present = [known for known in splits if known in self.builder.info.splits]
            self.split = split or (present or splits)[0]
            self.shards = self.builder.info.splits[self.split].file_instructions
        except InputError:
            raise
        except Exception as error:  # TFDS raises many kinds, from KeyError to AssertionError.
            raise InputError(f"{path}: {str(error).strip().splitlines()[0][:500]}") from error
        self.format = getattr(self.builder.info.file_format, "value", "tfrecord")
        if self.format == "tfrecord" and not has_tensorflow():
            raise InputError(f"{path} is stored as TFRecord, which needs TensorFlow: install the `tfrecord` extra")

    def records(self, shard: Any) -> Iterator[tuple[int, Any]]:
        """(number in its file, features) for one of `shards`."""
        # TFDS's `as_data_source` is not used, because its Parquet reader ignores a slice's offsets.
        readers = {"array_record": _array_records, "parquet": _parquet_records, "tfrecord": _tfrecords}
        numbered = enumerate(readers[self.format](shard.filename), 1)
        chosen = itertools.islice(numbered, shard.skip, shard.skip + shard.take)
        return ((number, self.builder.info.features.deserialize_example_np(raw)) for number, raw in chosen)

    def plain(self, record: Any) -> Any:
        """A record as a JSON file would hold it. A label is its name, or None for TFDS's -1."""
        return _plain(record, self.builder.info.features)


def _plain(value: Any, feature: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item, feature[name]) for name, item in value.items()}
    names = getattr(feature, "names", None)
    if isinstance(value, np.ndarray | np.generic) and (names or value.dtype.kind in "OS" or value.ndim == 0):
        # These are labels, strings ("OS") and scalars. Other arrays, such as images, are never text.
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(item, feature) for item in value]
    if names:
        return names[value] if value >= 0 else None
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value


def _array_records(path: str) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    with _on_disk(path) as local, closing(ArrayRecordReader(local)) as reader:
        for first in range(0, reader.num_records(), READ_BATCH):
            yield from reader.read(first, min(first + READ_BATCH, reader.num_records()))


@contextmanager
def _on_disk(path: str) -> Iterator[str]:
    """ArrayRecord reads only local files, so one in a bucket is copied into the temporary folder first."""
    if not is_remote(path):
        yield path
        return
    with tempfile.NamedTemporaryFile() as copy, as_path(path).open("rb") as stored:
        shutil.copyfileobj(stored, copy)
        copy.flush()
        yield copy.name


def _parquet_records(path: str) -> Iterator[bytes]:
    import pyarrow.parquet

    with as_path(path).open("rb") as file:
        for batch in pyarrow.parquet.ParquetFile(file).iter_batches(READ_BATCH):
            yield from batch.column(0).to_pylist()


def _tfrecords(path: str) -> Iterator[bytes]:
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")  # TensorFlow would otherwise take the GPU's memory.
    return tf.data.TFRecordDataset(path).as_numpy_iterator()


def _builder(name: str, monitor: Monitor) -> Any:
    import tensorflow_datasets as tfds

    if (as_path(name) / "dataset_info.json").exists():
        _check_features(as_path(name) / "features.json")
        return tfds.builder_from_directory(as_path(name))
    require(not name.startswith(("/", ".", "~")) and not is_remote(name), f"{name} holds no dataset_info.json")
    builder = tfds.builder(name)
    if not builder.is_prepared():
        monitor.note(f"TFDS is downloading and preparing {name} in {builder.data_dir}; that can take hours.")
        builder.download_and_prepare(file_format="parquet" if is_remote(builder.data_dir) else "array_record")
    return builder


def _check_features(path: Path) -> None:
    """TFDS imports the module of each feature's class. A folder may come from a stranger, so it may not choose one."""
    stored = json.dumps(read_json(path)) if path.exists() else ""
    for module in re.findall(r'"(?:pythonClassName|python_class_name|type)": "([^"]+)\.[^".]*"', stored):
        is_known = module in sys.modules or module.startswith("tensorflow_datasets.")
        advice = f"If you trust it, name it with --plugin {module}"
        require(is_known, f"{path} needs the module {module}, and importing a module runs its code. {advice}")
