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
from jax_mlm.utils.errors import http_status
from jax_mlm.utils.storage import Path

HUB_PREFIX = "hf://"
PAUSES = (1, 2, 4, 8, 16, 32)  # Seconds between the attempts at one request.
STALL_SECONDS = 30
_ADDRESS = re.compile(
    r"hf://datasets/(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/\w+|[^/]+))?"
    r"(?:/(?P<pattern>.*))?"
)
_WILDCARD = re.compile(r"[*?[]")
Result = TypeVar("Result")


class HubUnreachableError(TrainingError):
    """The Hub did not answer. The data set itself may be fine."""


class HubDataset:
    """The files that an address matches. The revision is resolved once, so that all files come from one commit.

    Attributes:
        pinned: the address with that commit as its revision.
        root: the folder that the address names, or in which its glob begins.
        is_folder: whether the address names a folder, and not a file or a glob.
        versions: each file's size and content hash, by its `hf://` path without a revision.
    """

    def __init__(self, address: str) -> None:
        from huggingface_hub import HfApi

        match = _ADDRESS.fullmatch(address)
        if not match:
            raise InputError(f"{address}: a data set on the Hub is named hf://datasets/OWNER/NAME[@REVISION][/GLOB]")
        self._address = address
        self._repository = match["repository"]
        self._top = Path(f"hf://datasets/{self._repository}")
        revision = unquote(match["revision"] or "main")
        pattern = (match["pattern"] or "").strip("/")

        info = self._retried(lambda: HfApi().dataset_info(self._repository, revision=revision, timeout=STALL_SECONDS))
        self._commit = info.sha
        self.pinned = f"{self._top}@{self._commit}/{pattern}"
        folder, entries = self._find(pattern)
        self.root = self._top / folder
        self.is_folder = folder == pattern
        files = sorted(filter(_is_file, entries), key=lambda entry: entry.path)
        self.versions = {self._top / file.path: (file.size, file.blob_id) for file in files}

    @contextmanager
    def downloaded(self, file: Path) -> Iterator[Path]:
        """A temporary copy of one file. None is kept, because a corpus may be larger than the disk."""
        from huggingface_hub import hf_hub_download

        name = str(file.relative_to(self._top))
        download = partial(hf_hub_download, self._repository, name, repo_type="dataset", revision=self._commit)
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(self._retried(lambda: download(local_dir=scratch)))

    def _find(self, pattern: str) -> tuple[str, list[Any]]:
        """The deepest folder that holds all that `pattern` names, and the entries that it names.

        A large data set has tens of thousands of files, so the listing starts as deep as the pattern allows.
        """
        if not pattern:
            return "", self._list("", recursive=True)
        parent = _WILDCARD.split(pattern)[0].rpartition("/")[0]
        if _WILDCARD.search(pattern):
            glob = re.compile(glob_translate(pattern))
            goes_deeper = "/" in pattern[len(parent) + 1 :] or "**" in pattern
            return parent, [entry for entry in self._list(parent, goes_deeper) if glob.match(entry.path)]
        entries = [entry for entry in self._list(parent, recursive=False) if entry.path == pattern]
        if entries and not _is_file(entries[0]):
            return pattern, self._list(pattern, recursive=True)
        return parent, entries

    def _list(self, folder: str, recursive: bool) -> list[Any]:
        from huggingface_hub import HfApi

        def request() -> list[Any]:
            listing = HfApi().list_repo_tree(
                self._repository, folder, recursive=recursive, repo_type="dataset", revision=self._commit
            )
            return _collected(listing)

        return self._retried(request)

    def _retried(self, request: Callable[[], Result]) -> Result:
        """Retries `request`. huggingface_hub retries only some requests, and one failure must not end hours of work."""
        pauses = iter(PAUSES)
        while True:
            try:
                return request()
            except Exception as error:  # Its HTTP client, and so its errors, differ between versions.
                self._raise_if_lasting(error)
                pause = next(pauses, None)
                if pause is None:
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
        if isinstance(error, errors.HFValidationError):
            reason = "that is not a valid name for a data set"
        elif isinstance(error, errors.RevisionNotFoundError):
            reason = "the data set has no such revision"
        elif isinstance(error, errors.RemoteEntryNotFoundError):
            reason = "the data set has no such file or folder"
        elif http_status(error) in (401, 403, 404):
            advice = "For access, accept its terms on the Hub and set HF_TOKEN"
            reason = f"the data set does not exist, or it is private or gated. {advice}"
        else:
            return
        raise InputError(f"{self._address}: {reason}") from error


def _is_file(entry: Any) -> bool:
    from huggingface_hub.hf_api import RepoFile

    return isinstance(entry, RepoFile)


def _collected(listing: Iterable[Result]) -> list[Result]:
    """Reads a listing in a thread, and raises `TimeoutError` if it stalls. huggingface_hub has no timeout for it."""
    entries: list[Result] = []
    errors: list[Exception] = []

    def read() -> None:
        try:
            entries.extend(listing)
        except Exception as error:
            errors.append(error)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    seen = -1
    while reader.is_alive():
        if seen == len(entries):
            raise TimeoutError(f"its listing stalled for {STALL_SECONDS} s")
        seen = len(entries)
        reader.join(STALL_SECONDS)
    if errors:
        raise errors[0]
    return entries
