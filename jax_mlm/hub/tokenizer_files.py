"""Reads a folder's tokenizer as transformers' AutoTokenizer does.

Most of its tokenizer classes take only the vocabulary from `tokenizer.json`. They build the other steps from
`tokenizer_config.json`, so that file wins where the two disagree.
"""

import json
from typing import Any

import tokenizers
from tokenizers import AddedToken, models, processors

from jax_mlm.hub.families.base import FAMILIES, Family
from jax_mlm.hub.settings import Settings
from jax_mlm.text.tokenizer import Tokenizer, Usage
from jax_mlm.utils import InputError, require
from jax_mlm.utils.storage import Path, read_json

FILES = ("tokenizer.json", "vocab.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
PLAIN_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")  # These use `tokenizer.json` as it is.
# Bookkeeping, chat templates, options that a call overrides, and options that only other classes read.
_HARMLESS = """
    _.* name_or_path .*_file backend is_local local_files_only files_loaded processor_class verbose use_fast
    chat_.* response_.* max_length stride truncation truncation_strategy padding pad_to_multiple_of pad_token_type_id
    return_.* add_bos_token add_eos_token do_basic_tokenize never_split errors extra_ids sp_model_kwargs legacy
    do_lower_case strip_accents tokenize_chinese_chars add_prefix_space trim_offsets from_slow keep_accents
"""


def read_tokenizer_files(path: Path, model: tuple[Family, Settings] | None = None) -> tuple[Tokenizer, int | None]:
    """The tokenizer in a folder or a file, and its length limit.

    With a `model`'s family and config, a setting that is not implemented is refused, because the weights depend on it.
    """
    folder = path if path.is_dir() else path.parent
    if path.is_dir():
        found = [path / name for name in FILES[:2] if (path / name).exists()]
        advice = "transformers writes one with AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        require(found, f"{path} has no tokenizer.json or vocab.txt; {advice}")
        path = found[0]
    settings, by_role, added = (Settings(n, read_json(folder / n) if (folder / n).exists() else {}) for n in FILES[2:])
    if settings.get("added_tokens_decoder") is None:  # Otherwise transformers does not open the two older files.
        settings.values |= by_role.values
    try:
        backend = _stored_backend(path)
        usage = _usage(settings, backend)
        backend, roles, recipe = _rebuilt(backend, settings, added.values, path.suffix == ".txt", model)
    except (InputError, OSError):
        raise
    except Exception as error:  # The tokenizers library raises nothing more specific.
        raise InputError(f"{path} is not a tokenizer.json or a WordPiece vocab.txt: {error}") from error
    limit = settings.typed("model_max_length", int | float, settings.typed("max_len", int))
    if model:
        typed = "token_type_ids" in settings.typed("model_input_names", list, recipe.inputs if recipe else ())
        usage = usage._replace(token_types=typed)
        settings.choice("split_special_tokens", False)
        settings.choice("sanitize_control_tokens", False)
        settings.choice("init_inputs", [])
        settings.choice("padding_side", "right")  # With left padding, a text's result would depend on its batch.
        settings.refuse_others(_HARMLESS)
        backend.post_processor = backend.post_processor or processors.TemplateProcessing("$A", "$A $B:1")
    return Tokenizer(backend, roles, usage), limit


def _stored_backend(path: Path) -> tokenizers.Tokenizer:
    text = path.read_bytes().decode("utf-8-sig")
    if path.suffix != ".txt":
        return tokenizers.Tokenizer.from_str(text)
    entries = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
    return tokenizers.Tokenizer(models.WordPiece({entry: i for i, entry in enumerate(entries)}))


def _usage(settings: Settings, backend: tokenizers.Tokenizer) -> Usage:
    side = settings.typed("truncation_side", str, (backend.truncation or {}).get("direction"))
    return Usage(bool(settings.get("clean_up_tokenization_spaces")), cut_left=side == "left")


def _rebuilt(
    backend: tokenizers.Tokenizer,
    settings: Settings,
    added: dict[str, int],
    only_vocabulary: bool,
    model: tuple[Family, Settings] | None,
) -> tuple[tokenizers.Tokenizer, dict[str, str], Family | None]:
    """The tokenizer as its class builds it, its special tokens by role, and the family that has that class."""
    recipe = _recipe(backend, settings, only_vocabulary, model)
    named = {key: settings.get(key) for key in settings.values if key.endswith("_token")}
    special = {key.removesuffix("_token"): token for key, token in named.items() if isinstance(token, str | dict)}
    for role, name in (recipe.special_tokens if recipe else {}).items():
        special |= {role: name} if role not in special and backend.token_to_id(name) is not None else {}
    roles = {role: _token(token).content for role, token in special.items()}

    stored, listed = backend.get_added_tokens_decoder(), settings.get("added_tokens_decoder")
    if recipe:
        if only_vocabulary and not model:  # With no model to agree with, a cased vocabulary is best used as cased.
            cased = any(word.isalpha() and not word.islower() and word.isascii() for word in backend.get_vocab())
            settings.values.setdefault("do_lower_case", not cased)
        recipe.rebuild_tokenizer(backend, settings, roles)
        backend = tokenizers.Tokenizer.from_str(json.dumps(json.loads(backend.to_str()) | {"added_tokens": []}))
    extra = settings.get("additional_special_tokens")
    extra = settings.get("extra_special_tokens") or extra or []
    wanted = list(map(_token, [*special.values(), *(extra.values() if isinstance(extra, dict) else extra)]))
    names = {token.content for token in wanted}
    numbered = {i: AddedToken(name, special=name in names) for name, i in added.items()} | stored
    if listed is not None:
        numbered = {int(i): AddedToken(**token) for i, token in listed.items()}
    for i, token in sorted(numbered.items()):
        token.special = token.special or token.content in roles.values()
        backend.add_tokens([token])
        require(backend.token_to_id(token.content) == i, f"the added token {token.content!r} cannot have the id {i}")
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_tokens([token for token in wanted if token.content not in known])
    return backend, roles, recipe


def _recipe(
    backend: tokenizers.Tokenizer, settings: Settings, only_vocabulary: bool, model: tuple[Family, Settings] | None
) -> Family | None:
    """The family whose tokenizer class builds this tokenizer. With None, `tokenizer.json` is used as it is."""
    in_config = model[1].typed("tokenizer_class", str, "") if model else ""
    name = settings.typed("tokenizer_class", str, in_config).removesuffix("Fast")
    fitting = [family for family in FAMILIES.values() if isinstance(backend.model, family.tokenizer_model)]
    if name in PLAIN_CLASSES or (model and not model[0].tokenizer_classes):
        require(not only_vocabulary, f"{FILES[0]} is missing, and this kind of tokenizer needs it")
        return None
    if not name:
        return model[0] if model and model[0] in fitting else fitting[0] if only_vocabulary else None
    recipe = next((family for family in fitting if name in family.tokenizer_classes), None)
    if recipe is None and (model or only_vocabulary):
        advice = f". If {FILES[0]} describes it fully, set the class to PreTrainedTokenizerFast" * (not only_vocabulary)
        raise InputError(
            f"tokenizer_class={name} is not implemented for a {type(backend.model).__name__} model{advice}"
        )
    return recipe


def _token(token: Any) -> AddedToken:
    """A special token, which the files give as its text or as the arguments of `AddedToken`."""
    options: dict[str, Any] = ({"content": token} if isinstance(token, str) else token) | {"special": True}
    return AddedToken(**{key: value for key, value in options.items() if key != "__type"})
