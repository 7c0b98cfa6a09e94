"""Writes the vectors of `embed --output`, without holding them in memory."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from typing import IO, Any

import numpy as np

from jax_mlm.utils import require
from jax_mlm.utils.storage import as_path, naming

ROW_GROUP = 16_384


def write_vectors(name: str, chunks: Iterable[tuple[Sequence[Any], np.ndarray]]) -> tuple[int, int]:
    """Writes chunks of ids and `[texts, width]` vectors as one new file, and returns their shape.

    The vectors wait in a temporary file, because a .npy file begins with the shape, and Parquet with the ids' type.
    """
    path, suffix = as_path(name), as_path(name).suffix.lower()
    require(suffix in ("", ".npy", ".parquet"), f"{name}: vectors are written as .npy or .parquet, not as {suffix}")
    require(not path.exists(), f"{name} exists; name a new file")
    path.parent.mkdir(parents=True, exist_ok=True)
    ids, count, width = list[Any](), 0, 0
    with naming(path), tempfile.TemporaryFile(dir=path.parent if os.path.isdir(path.parent) else None) as body:
        for own_ids, vectors in chunks:
            body.write(vectors.astype("<f4").tobytes())
            ids += own_ids if suffix == ".parquet" else ()
            count, width = count + len(vectors), vectors.shape[1]
        body.seek(0)
        with path.open("wb") as file:
            if suffix == ".parquet":
                _write_parquet(file, body, ids, width)
            else:
                header = {"descr": "<f4", "fortran_order": False, "shape": (count, width)}
                np.lib.format.write_array_header_1_0(file, header)
                shutil.copyfileobj(body, file)
    return count, width


def _write_parquet(file: Any, body: IO[bytes], ids: list[Any], width: int) -> None:
    """The columns are `id` and `vector`. If no record has an id, they are numbered from 1."""
    import pyarrow as pa
    import pyarrow.parquet

    if all(own is None for own in ids):
        column = pa.array(range(1, len(ids) + 1))
    elif all(own is None or (type(own) is int and abs(own) < 1 << 63) for own in ids):
        column = pa.array(ids)
    else:
        column = pa.array([None if own is None else str(own) for own in ids])
    schema = pa.schema({"id": column.type, "vector": pa.list_(pa.float32(), width)})
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for start in range(0, len(ids), ROW_GROUP):
            values = np.frombuffer(body.read(4 * width * ROW_GROUP), "<f4")
            vectors = pa.FixedSizeListArray.from_arrays(values, width)
            writer.write_table(pa.table([column.slice(start, ROW_GROUP), vectors], schema=schema))
