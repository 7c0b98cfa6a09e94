"""The files of a model: in a folder, or fetched from the Hub as they are asked for."""

import os
import re
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from jax_mlm.hub.families.bert import wordpiece_tokenizer
from jax_mlm.text.tokenizer import FILES, Tokenizer, read_tokenizer
from jax_mlm.utils import InputError, require
from jax_mlm.utils.storage import Path, as_path, read_json

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FLOATS = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
}


class Repository:
    def __init__(self, name: str) -> None:
        self.name, path = name, as_path(name)
        self.folder = path if path.exists() else None
        # "runs/typo" is a mistyped folder, not a request to the Hub.
        local = ("/" in name and os.path.isdir(name.partition("/")[0])) or name.endswith((".json", ".txt"))
        require(self.folder or (_HUB_NAME.fullmatch(name) and not local), f"{name}: no such file or folder")

    def file(self, name: str) -> Path | None:
        if self.folder is not None:
            return self.folder / name if (self.folder / name).exists() else None
        from huggingface_hub import constants, errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, name))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.HFValidationError:
            raise InputError(f"{self.name}: no such file or folder") from None
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            # A mirror's 404 lacks the Hub's error header, so the client reports a missing file as a failed request.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if ((status == 404 or constants.HF_HUB_OFFLINE) and name != "config.json") or self._known_absent(name):
                return None
            reason = str(error).strip().splitlines()[0]
            raise InputError(f"{self.name} is not a folder, and the Hub did not give its {name}: {reason}") from error

    def _known_absent(self, name: str) -> bool:
        """Offline, the Hub's cache still remembers which files a model lacks."""
        from huggingface_hub import try_to_load_from_cache

        return not isinstance(try_to_load_from_cache(self.name, name), str | None)

    def json(self, name: str) -> Any:
        """The file's content; {} if there is no such file."""
        path = self.file(name)
        return {} if path is None else read_json(path)

    def tokenizer(self) -> Tokenizer:
        if self.folder is not None:
            return read_tokenizer(self.folder, wordpiece_tokenizer)
        main, *_ = [self.file(FILES[0]) or self.file(FILES[1]), *map(self.file, FILES[2:])]
        if main is None:
            raise InputError(f"{self.name} has no {FILES[0]} or {FILES[1]}")
        return read_tokenizer(main, wordpiece_tokenizer)

    def weights(self) -> dict[str, np.ndarray]:
        """Every float tensor, as float32. Integer tensors are left out; a quantised weight is reported as missing."""
        if single := self.file("model.safetensors"):
            return _read_tensors(single)
        shards = sorted(set(self.json("model.safetensors.index.json").get("weight_map", {}).values()))
        if not shards:
            advice = "load the model in transformers, and its save_pretrained writes safetensors"
            raise InputError(f"{self.name} has no model.safetensors. Pickled weights can run code, so {advice}")
        weights: dict[str, np.ndarray] = {}
        for shard in shards:
            path = None if "/" in shard else self.file(shard)
            if path is None:
                raise InputError(f"{self.name} lacks {shard}, which its index names")
            weights |= _read_tensors(path)
        return weights


def _read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        tensors = safetensors.deserialize(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged, or is a Git LFS pointer: {error}") from error
    floats = [(name, tensor) for name, tensor in tensors if tensor["dtype"] in _FLOATS]
    arrays = {name: np.frombuffer(t["data"], _FLOATS[t["dtype"]]).reshape(t["shape"]) for name, t in floats}
    return {name: array.astype(np.float32, copy=False) for name, array in arrays.items()}
