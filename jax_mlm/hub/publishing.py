"""Uploads an exported folder to the Hugging Face Hub."""

import re
from dataclasses import replace

from jax_mlm.models import Pretrained
from jax_mlm.utils import InputError, TrainingError, one_line, require
from jax_mlm.utils.storage import Path

# What an earlier model may have left. Beside the new weights, these would make a library give the old results.
_EARLIER_FILES = [
    # Weights in other forms.
    "model.safetensors.index.json",
    "model-?????-of-?????.safetensors",
    "tf_model.h5",
    "flax_model.msgpack",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model-?????-of-?????.bin",
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "onnx/model*.onnx",
    "onnx/model*.onnx_data",
    "openvino/openvino_model*",
    "generator/model.safetensors",
    # The files of sentence-transformers.
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "[0-9]_Pooling/config.json",
    "[0-9]_Dense/config.json",
    "[0-9]_Dense/model.safetensors",
    # The older files of a tokenizer.
    "added_tokens.json",
    "special_tokens_map.json",
]


def hub_name(address: str) -> str | None:
    """OWNER/NAME of an address on the Hub, and None for any other destination."""
    if not address.startswith("hf:"):
        return None
    match = re.fullmatch(r"hf://(?!datasets/)(\w[\w.-]*/\w[\w.-]*)/?", address)
    if match is None:
        raise InputError(f"{address}: a model on the Hub is named hf://OWNER/NAME")
    return match[1]


def without_private_names(model: Pretrained) -> Pretrained:
    """The model, with only those names of data sets and models in its history that anyone can look up."""
    history = model.history()
    hidden = [name for name in history.get("datasets", ()) if not _is_public(name, "dataset")]
    if hidden:
        addresses = tuple(f"hf://datasets/{name}" for name in hidden)
        history["datasets"] = [name for name in history["datasets"] if name not in hidden]
        for part in ("train", "validation"):
            history[part] = ["private data" if source.startswith(addresses) else source for source in history[part]]
    base = model.base_model if model.base_model and _is_public(model.base_model, "model") else None
    return replace(model, history=lambda: history, base_model=base)


def _is_public(name: str, kind: str) -> bool:
    from huggingface_hub import HfApi

    try:
        return not HfApi().repo_info(name, revision="main", repo_type=kind, token=False, timeout=30).private
    except Exception:  # In any doubt, the name is left out.
        return False


def publish(folder: Path, name: str, public: bool) -> None:
    """Creates the repository if it is new, and uploads the folder in one commit. Earlier commits stay."""
    from huggingface_hub import HfApi, errors

    api = HfApi()
    try:
        api.create_repo(name, private=not public, exist_ok=True)
        private = bool(api.model_info(name).private)
        require(private or public, f"{name} exists and is public. To publish there all the same, add --public")
        require(not (private and public), f"{name} exists and is private. Make it public in its settings on the Hub")
        message = "Upload a model from jax-mlm"
        api.upload_folder(repo_id=name, folder_path=str(folder), commit_message=message, delete_patterns=_EARLIER_FILES)
    except InputError:
        raise
    except errors.HFValidationError as error:
        raise InputError(f"{name} is not a valid name on the Hub: {error}") from error
    except Exception as error:  # Its HTTP client, and so its errors, differ between versions.
        response = getattr(error, "response", None)
        if response is not None and response.status_code in (401, 403):
            advice = "Set HF_TOKEN to a token that may write there, or run `hf auth login`"
            raise InputError(f"The Hub did not allow writing to {name}. {advice}") from error
        raise TrainingError(f"{name} could not be published ({one_line(error)}). Run the same command again") from error
