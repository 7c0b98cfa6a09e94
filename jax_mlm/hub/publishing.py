"""Uploads an exported folder to the Hugging Face Hub."""

import re

from jax_mlm.utils import InputError, TrainingError, one_line, require
from jax_mlm.utils.storage import Path

# What an earlier export may have left. With new weights, its pooling or its ONNX file would give wrong results.
_EARLIER_FILES = ["*.safetensors", "*.safetensors.index.json", "modules.json", "sentence_*_config.json", "onnx/*"]
_EARLIER_FILES += ["config_sentence_transformers.json", "[0-9]*_*/*", "generator/*", "added_tokens.json"]
_EARLIER_FILES += ["special_tokens_map.json"]


def hub_name(address: str) -> str | None:
    """OWNER/NAME of an address on the Hub, and None for any other destination."""
    if not address.startswith("hf://"):
        return None
    match = re.fullmatch(r"hf://(?!datasets/)(\w[\w.-]*/\w[\w.-]*)/?", address)
    require(match, f"{address}: a model on the Hub is named hf://OWNER/NAME")
    return match[1] if match else None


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
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            advice = "Set HF_TOKEN to a token that may write there, or run `hf auth login`"
            raise InputError(f"The Hub did not allow writing to {name}. {advice}") from error
        raise TrainingError(f"{name} could not be published ({one_line(error)}). Run the same command again") from error
