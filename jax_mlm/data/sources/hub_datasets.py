"""Data sets on the Hugging Face Hub, named as `hf://datasets/OWNER/NAME[@REVISION][/GLOB]`."""

import errno
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote

from fsspec.utils import glob_translate

from jax_mlm.utils import InputError, TrainingError
from jax_mlm.utils.storage import Path

HUB_PREFIX = "hf://"
PAUSES = (1, 2, 4, 8, 16, 32)  # Seconds between the attempts at one request.
STALL_SECONDS = 30
_ADDRESS = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/(?:convert|pr)/\w+|[^/]+))?(?:/(.*))?")
Result = TypeVar("Result")


class HubUnreachableError(TrainingError):
    """The Hub did not answer. The data set itself may be fine."""


class HubDataset:
    """The files that an address matches. The revision is resolved once, so that all files come from one commit.

    Attributes:
        pinned: the address with that commit as its revision.
        root: the folder that the address names, or in which its glob begins.
        is_folder: whether the address names a folder, and not a file or a glob.
        stamps: each file's size and content hash, by its `hf://` path without a revision.
    """

    def __init__(self, address: str) -> None:
        from huggingface_hub.hf_api import HfApi, RepoFile

        if not (match := _ADDRESS.fullmatch(address)):
            raise InputError(f"{address}: a data set on the Hub is named hf://datasets/OWNER/NAME[@REVISION][/GLOB]")
        self._address, self._repository, pattern = address, match[1], (match[3] or "").strip("/")
        self._top, api = Path(f"hf://datasets/{self._repository}"), HfApi()
        revision = unquote(match[2] or "main")
        commit = self._retried(lambda: api.dataset_info(match[1], revision=revision, timeout=STALL_SECONDS).sha)
        self.pinned = f"{self._top}@{commit}/{pattern}"
        self._where: dict[str, Any] = {"revision": commit, "repo_type": "dataset"}

        # A large data set has tens of thousands of files, so the listing starts as deep as the pattern allows.
        folder = re.split(r"[*?[]", pattern)[0].rpartition("/")[0]

        def listed(folder: str, recursive: bool) -> list[Any]:
            listing = partial(api.list_repo_tree, match[1], folder, recursive=recursive, **self._where)
            return self._retried(lambda: _collected(listing()))

        if re.search(r"[*?[]", pattern):
            matches, deep = re.compile(glob_translate(pattern)), "/" in pattern[len(folder) + 1 :] or "**" in pattern
            entries = [entry for entry in listed(folder, deep) if matches.match(entry.path)]
        else:
            entries = [entry for entry in listed(folder, False) if entry.path == pattern] if pattern else []
            if not pattern or (entries and not isinstance(entries[0], RepoFile)):
                folder, entries = pattern, listed(pattern, True)
        self.is_folder, self.root = folder == pattern, self._top / folder
        files = sorted((entry for entry in entries if isinstance(entry, RepoFile)), key=lambda entry: entry.path)
        self.stamps = {self._top / file.path: (file.size, file.blob_id) for file in files}

    @contextmanager
    def downloaded(self, file: Path) -> Iterator[Path]:
        """A temporary copy of one file. None is kept, because a corpus may be larger than the disk."""
        from huggingface_hub import hf_hub_download

        name, where = str(file.relative_to(self._top)), self._where
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(self._retried(lambda: hf_hub_download(self._repository, name, local_dir=scratch, **where)))

    def _retried(self, request: Callable[[], Result]) -> Result:
        """Retries `request`. huggingface_hub retries only some requests, and one failure must not end hours of work."""
        pauses = iter(PAUSES)
        while True:
            try:
                return request()
            except Exception as error:  # Its HTTP client, and so its errors, differ between versions.
                self._raise_if_lasting(error)
                if (pause := next(pauses, None)) is None:
                    cause = str(error.__cause__ or error).strip().partition("\n")[0]
                    problem = f"{self._address}: the Hub failed {len(PAUSES) + 1} times ({cause})"
                    raise HubUnreachableError(f"{problem}. Run the same command again to resume") from error
                time.sleep(pause)

    def _raise_if_lasting(self, error: Exception) -> None:
        from huggingface_hub import constants, errors

        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise error
        if constants.HF_HUB_OFFLINE:
            raise HubUnreachableError(f"{self._address}: the Hub is not asked while HF_HUB_OFFLINE is set") from error
        responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
        status = next((response.status_code for response in responses if response is not None), None)
        reasons = {
            "that is not a valid name for a data set": isinstance(error, errors.HFValidationError),
            "the data set has no such revision": isinstance(error, errors.RevisionNotFoundError),
            "the data set has no such file or folder": isinstance(error, errors.RemoteEntryNotFoundError),
            "the data set does not exist, or it is private or gated. For access, accept its terms on the Hub and set "
            "HF_TOKEN": status in (401, 403, 404),
        }
        if reason := next((reason for reason, holds in reasons.items() if holds), None):
            raise InputError(f"{self._address}: {reason}") from error


def _collected(listing: Iterable[Result]) -> list[Result]:
    """Reads a listing in a thread, and raises `TimeoutError` if it stalls. huggingface_hub has no timeout for it."""
    entries: list[Result] = []
    errors: list[Exception] = []

    def read() -> None:
        try:
            entries.extend(listing)
        except Exception as error:
            errors.append(error)

    reader, seen = threading.Thread(target=read, daemon=True), -1
    reader.start()
    while reader.is_alive():
        if seen == len(entries):
            raise TimeoutError(f"its listing stalled for {STALL_SECONDS} s")
        seen = len(entries)
        reader.join(STALL_SECONDS)
    if errors:
        raise errors[0]
    return entries
