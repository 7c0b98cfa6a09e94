"""TensorFlow Datasets, named as `tfds:NAME[/CONFIG][:VERSION][@SPLIT]` or `tfds:FOLDER[@SPLIT]`."""

import importlib.util
from collections.abc import Iterator
from typing import Any

from jax_mlm.errors import InputError, require
from jax_mlm.monitor import Monitor
from jax_mlm.storage import as_path, is_remote

PREFIX = "tfds:"
READ_BATCH = 256


def names_tfds(path: str) -> bool:
    if path.startswith(PREFIX):
        return True
    folder = as_path(path.partition("@")[0])
    return (folder / "dataset_info.json").exists() and (folder / "features.json").exists()


class TfdsSplit:
    """A split, or a slice of one, whose records are read by range."""

    def __init__(self, path: str, monitor: Monitor) -> None:
        name, _, split = path.removeprefix(PREFIX).partition("@")
        self.split = split or "train"
        try:
            self.builder = _builder(name, monitor)
            self.size: int = self.builder.info.splits[self.split].num_examples
        except InputError:
            raise
        except Exception as error:  # TFDS raises many kinds, from KeyError to AssertionError.
            raise InputError(f"{path}: {str(error).strip().splitlines()[0][:500]}") from error
        self.format = getattr(self.builder.info.file_format, "value", "tfrecord")
        require(
            self.format != "tfrecord" or importlib.util.find_spec("tensorflow"),
            f"{path} is stored as TFRecord, which needs TensorFlow: install the `tfrecord` extra",
        )
        require(
            self.format != "array_record" or not is_remote(self.builder.data_dir),
            f"{path}: ArrayRecord cannot be read from gs://; mount the bucket, or prepare it as Parquet",
        )

    def records(self, start: int, stop: int) -> Iterator[tuple[int, Any]]:
        """(number from 1, features) for this range of the split."""
        if self.format == "tfrecord":
            yield from enumerate(self._tfrecords(start, stop), start + 1)
            return
        source = self.builder.as_data_source(self.split)
        for first in range(start, stop, READ_BATCH):
            yield from enumerate(source.__getitems__(range(first, min(first + READ_BATCH, stop))), first + 1)

    def _tfrecords(self, start: int, stop: int) -> Iterator[Any]:
        import tensorflow as tf
        import tensorflow_datasets as tfds

        for kind in ("GPU", "TPU"):  # TensorFlow would otherwise claim the accelerator's memory.
            tf.config.set_visible_devices([], kind)
        in_order = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
        return (
            self.builder.as_dataset(self.split, read_config=in_order)
            .skip(start)
            .take(stop - start)
            .as_numpy_iterator()
        )


def _builder(name: str, monitor: Monitor) -> Any:
    import tensorflow_datasets as tfds

    if (as_path(name) / "dataset_info.json").exists():
        return tfds.builder_from_directory(as_path(name))
    require(not name.startswith(("/", ".", "~", "gs://")), f"{name} holds no dataset_info.json")
    builder = tfds.builder(name)
    if not builder.is_prepared():
        monitor.note(f"TFDS is downloading and preparing {name} in {builder.data_dir}; that can take hours.")
        builder.download_and_prepare(file_format="parquet" if is_remote(builder.data_dir) else "array_record")
    return builder
