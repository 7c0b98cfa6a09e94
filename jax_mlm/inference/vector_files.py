"""Writes the vectors of `embed --output`, without holding them in memory."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from typing import IO, Any

import numpy as np

from jax_mlm.utils import require
from jax_mlm.utils.storage import as_path, naming

ROW_GROUP = 16_384  # The vectors in one row group of a Parquet file.
FLOAT32 = "<f4"  # Little-endian on every machine.


def write_vectors(name: str, chunks: Iterable[tuple[Sequence[Any], np.ndarray]]) -> tuple[int, int]:
    """Writes chunks of ids and `[texts, width]` vectors as one new file, and returns their shape.

    The vectors wait in a temporary file, because a .npy file begins with the shape, and Parquet with the ids' type.
    """
    path = as_path(name)
    suffix = path.suffix.lower()
    require(suffix in ("", ".npy", ".parquet"), f"{name}: vectors are written as .npy or .parquet, not as {suffix}")
    require(not path.exists(), f"{name} exists; name a new file")
    path.parent.mkdir(parents=True, exist_ok=True)
    # The output's own disk must have room for the vectors anyway. A bucket cannot hold a temporary file.
    scratch = path.parent if os.path.isdir(path.parent) else None

    ids: list[Any] = []
    count = 0
    width = 0
    with naming(path), tempfile.TemporaryFile(dir=scratch) as body:  # `naming` puts the path into a write error.
        for chunk_ids, vectors in chunks:
            body.write(vectors.astype(FLOAT32).tobytes())
            count += len(vectors)
            width = vectors.shape[1]
            if suffix == ".parquet":
                ids += chunk_ids
        body.seek(0)
        with path.open("wb") as file:
            if suffix == ".parquet":
                _write_parquet(file, body, ids, width)
            else:
                _write_npy(file, body, (count, width))
    return count, width


def _write_npy(file: Any, body: IO[bytes], shape: tuple[int, int]) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": FLOAT32, "fortran_order": False, "shape": shape})
    shutil.copyfileobj(body, file)


def _write_parquet(file: Any, body: IO[bytes], ids: list[Any], width: int) -> None:
    """The columns are `id` and `vector`."""
    import pyarrow as pa
    import pyarrow.parquet

    id_column = pa.array(_of_one_type(ids))
    schema = pa.schema({"id": id_column.type, "vector": pa.list_(pa.float32(), width)})
    group_bytes = ROW_GROUP * width * np.dtype(FLOAT32).itemsize
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for start in range(0, len(ids), ROW_GROUP):
            values = np.frombuffer(body.read(group_bytes), FLOAT32)
            vectors = pa.FixedSizeListArray.from_arrays(values, width)
            writer.write_table(pa.table([id_column.slice(start, ROW_GROUP), vectors], schema=schema))


def _of_one_type(ids: list[Any]) -> Sequence[Any]:
    """The ids as 64-bit integers if all of them fit, and otherwise as text. If there are none, numbers from 1."""
    given = [value for value in ids if value is not None]
    if not given:
        return range(1, len(ids) + 1)
    if all(type(value) is int and abs(value) < 1 << 63 for value in given):
        return ids
    return [None if value is None else str(value) for value in ids]
