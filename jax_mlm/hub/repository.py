"""The files of a model: in a folder, or fetched from the Hub as they are asked for."""

import os
import re
from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from jax_mlm.hub.settings import Settings
from jax_mlm.hub.tokenizer_files import MAIN_FILES, SETTINGS_FILES, read_tokenizer_files
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.utils import InputError, require
from jax_mlm.utils.errors import http_status
from jax_mlm.utils.storage import Path, as_path, read_json, write_bytes

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_FIRST_FILES = ("config.json", "tokenizer_config.json", *MAIN_FILES)  # Any of them shows that a repository exists.
_CONVERTER = "SFconvertbot"
_CONVERSION_TITLE = "Adding `safetensors` variant of this model"
_PICKLES = ["pytorch_model.bin", "pytorch_model.bin.index.json"]
_FLOATS = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
}


class NotCachedError(InputError):
    """A file of a model on the Hub could be neither fetched nor found in the cache."""


class Repository:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision
        path = as_path(name)
        self.folder = path if path.exists() else None
        self._commit = revision if _COMMIT.fullmatch(revision or "") else None
        if self.folder:
            require(not revision, f"{name} is a folder, and only a model on the Hub has revisions")
        else:
            # "runs/typo" is a mistyped folder, not a request to the Hub.
            looks_local = ("/" in name and os.path.isdir(name.partition("/")[0])) or name.endswith((".json", ".txt"))
            require(_HUB_NAME.fullmatch(name) and not looks_local, f"{name}: no such file or folder")

    def file(self, name: str) -> Path | None:
        """The path of one of the model's files, or None if the model has no such file."""
        if self.folder is not None:
            return self.folder / name if (self.folder / name).exists() else None
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        # Once the first file has shown which commit is current, the cache can answer for the others without the Hub.
        if self._commit:
            # The answer is a path, a mark for a file that is known to be absent, or None if the cache does not know.
            cached = try_to_load_from_cache(self.name, name, revision=self._commit)
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None
        try:
            path = Path(hf_hub_download(self.name, name, revision=self.revision))
            self._commit = path.parts[-1 - len(Path(name).parts)]  # The path ends in snapshots/COMMIT/name.
            return path
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.RevisionNotFoundError:
            raise InputError(f"{self.name} has no revision {self.revision!r}") from None
        except errors.HFValidationError:
            raise InputError(f"{self.name}: no such file or folder") from None
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            status = http_status(error)
            if self._is_absent(name, status):
                return None
            raise NotCachedError(self._failure(name, status, error)) from error

    def _is_absent(self, name: str, status: int | None) -> bool:
        """Whether the model is known to lack this file. A file that could only not be fetched may hold settings."""
        from huggingface_hub import try_to_load_from_cache

        def in_cache(file: str) -> Any:
            return try_to_load_from_cache(self.name, file, revision=self.revision)

        fetched = [path for path in map(in_cache, _FIRST_FILES) if isinstance(path, str)]
        if status == 404 and fetched:
            # A mirror's 404 lacks the Hub's error header, so the client does not note the absence in its cache.
            snapshot = Path(fetched[0]).parent
            with suppress(OSError):
                write_bytes(snapshot.parent.parent / ".no_exist" / snapshot.name / name, b"")
            return True
        # Only a download of the whole repository brings its .gitattributes.
        if isinstance(in_cache(".gitattributes"), str) and not name.endswith("safetensors"):
            return True
        cached = in_cache(name)
        return cached is not None and not isinstance(cached, str)  # It is the cache's mark for an absent file.

    def _failure(self, name: str, status: int | None, error: Exception) -> str:
        if status in (401, 403, 404):
            advice = "Check the name. For access, accept its terms on the Hub and set HF_TOKEN"
            return f"{self.name} is not a folder, and on the Hub it does not exist, or is private or gated. {advice}"
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        return f"{self.name}: {name} is not in the cache, and the Hub did not give it ({reason}). Load it once online"

    def json(self, name: str) -> Any:
        """The file's content; {} if there is no such file."""
        path = self.file(name)
        return {} if path is None else read_json(path)

    def settings(self, name: str, optional: bool = False) -> Settings:
        """An `optional` file seldom exists and seldom matters, so it may be missing from the cache when offline."""
        try:
            return Settings(name, self.json(name))
        except NotCachedError:
            if not optional:
                raise
            return Settings(name, {})

    def tokenizer_path(self) -> Path:
        """The tokenizer's folder or main file, with its other files beside it."""
        if self.folder is not None:
            return self.folder
        main = None
        for name in MAIN_FILES:
            main = self.file(name)
            if main is not None:
                break
        for name in SETTINGS_FILES:
            self.file(name)  # This fetches it.
        if main is None:
            raise InputError(f"{self.name} has none of {', '.join(MAIN_FILES)}")
        return main

    def tokenizer(self) -> Tokenizer:
        """The tokenizer alone, for a new model."""
        # A mirror answers alike for a missing file and a missing repository, until one file has been fetched.
        for name in _FIRST_FILES:
            with suppress(NotCachedError):
                if self.file(name):
                    break
        return read_tokenizer_files(self.tokenizer_path())[0]

    def weights(self, folder: str = "") -> dict[str, np.ndarray]:
        """Every float tensor, as float32. Integer tensors are left out; a quantised weight is reported as missing.

        `folder` is a subfolder of the model with its final slash, such as "2_Dense/".
        """
        if single := self.file(f"{folder}model.safetensors"):
            return _read_tensors(single)
        weight_map = self.settings("model.safetensors.index.json").typed("weight_map", dict, {})
        shards = sorted({str(shard) for shard in weight_map.values()})
        if self.folder is None and not folder and not shards:
            conversion = self._conversion()
            if conversion:
                return conversion.weights()
        if folder or not shards:
            advice = "load it in transformers and call save_pretrained. Use AutoModel if its head is reported as new"
            raise InputError(f"{self.name} has no {folder}model.safetensors. Pickled weights can run code, so {advice}")
        weights: dict[str, np.ndarray] = {}
        for shard in shards:
            path = None if "/" in shard else self.file(shard)
            if path is None:
                raise InputError(f"{self.name} lacks {shard}, which its index names")
            weights |= _read_tensors(path)
        return weights

    def _conversion(self) -> "Repository | None":
        """The pull request in which the Hub's own converter offers this model's pickled weights as safetensors."""
        from huggingface_hub import HfApi, try_to_load_from_cache

        config = try_to_load_from_cache(self.name, "config.json", revision=self._commit)
        if not isinstance(config, str) or (self.revision or "").startswith("refs/pr/"):
            return None
        snapshot = Path(config).parent
        api = HfApi()
        noted = snapshot.parent.parent / "refs" / f"safetensors-of-{snapshot.name}"  # So that it opens offline too.
        if noted.exists():
            return Repository(self.name, noted.read_text())

        def pickle_ids(revision: str | None) -> set[str]:
            return {getattr(file, "blob_id", "") for file in api.get_paths_info(self.name, _PICKLES, revision=revision)}

        with suppress(Exception):  # A mirror may have no pull requests. Its HTTP client's errors differ by version.
            for offer in api.get_repo_discussions(self.name, author=_CONVERTER, discussion_status="open"):
                if offer.author != _CONVERTER or offer.title != _CONVERSION_TITLE or not offer.is_pull_request:
                    continue
                # The conversion counts only if it was made from the same pickled files.
                converted = pickle_ids(offer.git_reference)
                if converted and converted == pickle_ids(snapshot.name):
                    conversion = Repository(self.name, offer.git_reference)
                    conversion.file("config.json")
                    write_bytes(noted, str(conversion._commit).encode())
                    return conversion
        return None


def cached_commit(name: str) -> str | None:
    """The commit of a model on the Hub that was fetched last. Finding it needs no network."""
    if as_path(name).exists() or not _HUB_NAME.fullmatch(name):
        return None
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json")
    return Path(config).parent.name if isinstance(config, str) else None


def _read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        tensors = safetensors.deserialize(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged, or is a Git LFS pointer: {error}") from error
    arrays = {}
    for name, tensor in tensors:
        if tensor["dtype"] in _FLOATS:
            array = np.frombuffer(tensor["data"], _FLOATS[tensor["dtype"]]).reshape(tensor["shape"])
            arrays[name] = array.astype(np.float32, copy=False)
    return arrays
