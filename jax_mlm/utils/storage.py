"""Files on a disk or in a bucket. A bucket has no renames, appends, locks or memory maps."""

import hashlib
import importlib.util
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import fsspec
import fsspec.config
from etils.epath import Path as Path

from jax_mlm.utils.errors import InputError, TrainingError, one_line, require
from jax_mlm.utils.plugins import require_extra

_NETWORK_CLIENTS = ("gcsfs", "s3fs", "aiohttp", "aiobotocore", "botocore", "requests", "google.auth")


def is_remote(path: str | os.PathLike) -> bool:
    return "://" in os.fspath(path)


def user_cache() -> Path:
    return as_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jax_mlm"


def as_path(path: str | os.PathLike) -> Path:
    """An absolute local path, or one in a bucket."""
    text = os.fspath(path)
    if not is_remote(text):
        return Path(os.path.abspath(os.path.expanduser(text)))
    hint = "; a data set is named hf://datasets/OWNER/NAME/GLOB" if "huggingface.co/datasets" in text else ""
    require(text.startswith(("gs://", "s3://")), f"{text}: only local, gs:// and s3:// paths are supported{hint}")
    if text.startswith("gs://"):
        require(importlib.util.find_spec("gcsfs"), f"{text}: gs:// paths need the `tpu` or `gcs` extra")
    else:
        require_extra("s3", text, "s3fs")
        os.environ.setdefault("AWS_MAX_ATTEMPTS", "12")  # botocore's three tries would not outlast a server's restart.
    # Use only the standard clients, which the tests cover. Turn off TensorFlow's, and gcsfs's experimental one.
    os.environ.setdefault("EPATH_USE_TF", "0")
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    for protocol in ("gcs", "s3"):  # The clients remember listings for ever, which would hide what other hosts write.
        fsspec.config.conf.setdefault(protocol, {}).setdefault("use_listings_cache", False)
    return Path(text)


def _scheme(path: Path) -> str:
    return os.fspath(path).partition("://")[0]


@contextmanager
def explained_network_faults() -> Iterator[None]:
    """Turns the error of a storage client that has run out of retries into a `TrainingError`."""
    try:
        yield
    except Exception as error:
        # s3fs turns the server's answer into an OSError with a bare message, such as "Forbidden".
        answered = type(error.__cause__).__module__.startswith("botocore") and isinstance(error, OSError)
        if answered and isinstance(error, PermissionError | FileNotFoundError):
            advice = "Check the bucket's name, your AWS credentials and AWS_ENDPOINT_URL"
            raise InputError(f"the S3 server refused a request ({error}). {advice}") from error
        if not answered and not type(error).__module__.startswith(_NETWORK_CLIENTS):
            raise
        raise TrainingError(f"Storage could not be reached ({one_line(error)}). Run the same command again") from error


def exists(path: Path) -> bool:
    """Whether the path exists. Unlike `Path.exists`, this raises a network error instead of returning False."""
    try:
        size_and_version(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


@contextmanager
def naming(path: os.PathLike) -> Iterator[None]:
    """Adds `path` to an `OSError` that names no file, such as the error of a write to a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    """Writes a file atomically, so that no reader sees a part of it. Writes to a bucket are always atomic."""
    if is_remote(path):
        path.write_bytes(bytes(data))
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with naming(path), open(draft, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2) + "\n").encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error


def size_and_version(path: Path) -> tuple[int, str]:
    """A file's size, and a version that changes with each write. epath's stat is too coarse: it has whole seconds."""
    if not is_remote(path):
        status = os.stat(path)
        return status.st_size, str(status.st_mtime_ns)
    info = fsspec.filesystem(_scheme(path)).info(os.fspath(path))
    return info["size"], str(info.get("crc32c") or info.get("generation") or info.get("ETag"))


def digest(value: Any) -> str:
    """A short hash of any value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def check_format(path: Path, stored: Any, supported: int) -> None:
    if stored != supported:
        raise InputError(f"{path} is in format {stored}, and this version reads format {supported}: upgrade jax-mlm")


def walk(folder: Path, depth: int | None = None) -> list[Path]:
    """The files below `folder`, in order. A bucket is listed with one request."""
    if is_remote(folder):
        names = fsspec.filesystem(_scheme(folder)).find(os.fspath(folder), maxdepth=depth)
        return sorted(Path(f"{_scheme(folder)}://{name}") for name in names if not name.endswith("/"))
    files = []
    for child in sorted(folder.iterdir()):
        if not child.is_dir():
            files.append(child)
        elif depth != 1 and not folder.resolve().is_relative_to(child.resolve()):  # A link upward would never end.
            files += walk(child, None if depth is None else depth - 1)
    return files
