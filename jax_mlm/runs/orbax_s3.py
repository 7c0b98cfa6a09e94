"""Lets Orbax keep checkpoints under `s3://`.

TensorStore, which holds Orbax's arrays, has a driver for S3, but Orbax builds specs only for disks and `gs://`. So one
private function of Orbax is wrapped. Orbax's version is pinned, and tests/slow/test_s3.py checks the result.
"""

import os
from functools import cache, wraps
from typing import Any

import fsspec

from jax_mlm.utils.storage import Path


def is_on_s3(path: str | Path) -> bool:
    return os.fspath(path).startswith("s3://")


@cache
def teach_orbax_s3() -> None:
    """It is called only for a checkpoint on S3. Any other path gets the same spec as before."""
    from orbax.checkpoint._src.serialization import tensorstore_utils

    original = tensorstore_utils.build_kvstore_tspec

    @wraps(original)
    def build(directory: str, *args: Any, **options: Any) -> Any:
        if not is_on_s3(directory):
            return original(directory, *args, **options)
        return _moved_to_s3(original(directory.replace("s3://", "gs://", 1), *args, **options))

    tensorstore_utils.build_kvstore_tspec = build


def _moved_to_s3(spec: dict[str, Any]) -> dict[str, Any]:
    if "base" in spec:
        return spec | {"base": _moved_to_s3(spec["base"])}
    for variable, name in (("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")):
        if not os.path.exists(os.path.expanduser(f"~/.aws/{name}")):  # TensorStore would log errors at each save.
            os.environ.setdefault(variable, os.devnull)
    # s3fs has read the user's variables and profile. For Amazon's own servers, TensorStore finds the bucket's region.
    client = fsspec.filesystem("s3").s3.meta
    moved = {"driver": "s3", "bucket": spec["bucket"], "path": spec["path"]}
    if not client.endpoint_url.endswith(".amazonaws.com"):
        moved |= {"endpoint": client.endpoint_url, "aws_region": client.region_name or "us-east-1"}
    return moved
