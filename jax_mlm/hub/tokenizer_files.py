"""Reads a folder's tokenizer as transformers' AutoTokenizer does.

Most of its tokenizer classes take only the vocabulary from `tokenizer.json`. They build the other steps from
`tokenizer_config.json`, so that file wins where the two disagree.
"""

import json
from typing import Any

import tokenizers
from tokenizers import AddedToken, models, normalizers, processors

from jax_mlm.hub.families.base import FAMILIES, Family
from jax_mlm.hub.settings import Settings
from jax_mlm.text.tokenizer import Tokenizer, Usage
from jax_mlm.utils import InputError, require
from jax_mlm.utils.storage import Path, read_json

_SENTENCEPIECE_FILES = dict.fromkeys(filter(None, (family.sentencepiece_file for family in FAMILIES.values())))
MAIN_FILES = ("tokenizer.json", "vocab.txt", *_SENTENCEPIECE_FILES)  # The first of these that exists is read.
SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
PLAIN_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")  # These use `tokenizer.json` as it is.
# Bookkeeping, chat templates, options that a call overrides, and options that only other classes read.
_HARMLESS = """
    _.* name_or_path .*_file backend is_local local_files_only files_loaded processor_class verbose use_fast
    chat_.* response_.* max_length stride truncation truncation_strategy padding pad_to_multiple_of pad_token_type_id
    return_.* add_bos_token add_eos_token do_basic_tokenize never_split errors extra_ids sp_model_kwargs legacy
    do_lower_case strip_accents tokenize_chinese_chars add_prefix_space trim_offsets from_slow keep_accents
    split_by_punct vocab_type unk_id add_special_tokens model_type max_seq_length cache_dir
    trust_remote_code use_auth_token
"""


def read_tokenizer_files(path: Path, model: tuple[Family, Settings] | None = None) -> tuple[Tokenizer, int | None]:
    """The tokenizer in a folder or a file, and its length limit.

    With a `model`'s family and config, a setting that is not implemented is refused, because the weights depend on it.
    """
    folder = path if path.is_dir() else path.parent
    if path.is_dir():
        found = [path / name for name in MAIN_FILES if (path / name).exists()]
        advice = "transformers writes one with AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        require(found, f"{path} has no tokenizer.json, vocab.txt or SentencePiece model; {advice}")
        path = found[0]
    settings, by_role, added = (
        Settings(n, read_json(folder / n) if (folder / n).exists() else {}) for n in SETTINGS_FILES
    )
    if settings.get("added_tokens_decoder") is None:  # Otherwise transformers does not open the two older files.
        settings.values |= by_role.values
    try:
        backend = _stored_backend(path)
        usage, recipe = _usage(settings, backend), _recipe(backend, settings, path, model)
        if recipe and path.suffix == ".model":
            backend = _from_sentencepiece(path, recipe, settings)
        backend, roles = _rebuilt(backend, settings, added.values, path, recipe, model)
    except (InputError, OSError):
        raise
    except Exception as error:  # The tokenizers library raises nothing more specific.
        raise InputError(f"{path} is not a tokenizer that can be read: {error}") from error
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
    if path.suffix == ".model":  # Its vocabulary depends on the tokenizer's class, which is not known yet.
        return tokenizers.Tokenizer(models.Unigram())
    text = path.read_bytes().decode("utf-8-sig")
    if path.suffix != ".txt":
        return tokenizers.Tokenizer.from_str(text)
    entries = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
    return tokenizers.Tokenizer(models.WordPiece({entry: i for i, entry in enumerate(entries)}))


def _from_sentencepiece(path: Path, recipe: Family, settings: Settings) -> tokenizers.Tokenizer:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    stored = ModelProto.FromString(path.read_bytes())
    require(stored.trainer_spec.model_type == stored.trainer_spec.UNIGRAM, f"{path} is not a Unigram model")
    pieces = recipe.sentencepiece_vocabulary([(piece.piece, piece.score) for piece in stored.pieces], settings)
    controls = [piece.piece for piece in stored.pieces if piece.type == piece.CONTROL]
    settings.values["additional_special_tokens"] = settings.typed("additional_special_tokens", list, []) + controls
    unknown = [name for name, _ in pieces].index(stored.pieces[stored.trainer_spec.unk_id].piece)
    backend = tokenizers.Tokenizer(models.Unigram(pieces, unknown))
    if table := stored.normalizer_spec.precompiled_charsmap:
        backend.normalizer = normalizers.Precompiled(table)
    return backend


def _usage(settings: Settings, backend: tokenizers.Tokenizer) -> Usage:
    side = settings.typed("truncation_side", str, (backend.truncation or {}).get("direction"))
    return Usage(bool(settings.get("clean_up_tokenization_spaces")), cut_left=side == "left")


def _rebuilt(
    backend: tokenizers.Tokenizer,
    settings: Settings,
    added: dict[str, int],
    path: Path,
    recipe: Family | None,
    model: tuple[Family, Settings] | None,
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer as the class of the family `recipe` builds it, and its special tokens by role."""
    # A class adds a default token that the vocabulary lacks. That is of use only if the model has a row for it.
    has_room = model[1].typed("vocab_size", int, 0) > backend.get_vocab_size() if model else path.suffix == ".model"
    named = {key: settings.get(key) for key in settings.values if key.endswith("_token")}
    special = {key.removesuffix("_token"): token for key, token in named.items() if isinstance(token, str | dict)}
    for role, name in (recipe.special_tokens if recipe else {}).items():
        special |= {role: name} if role not in special and (has_room or backend.token_to_id(name) is not None) else {}
    roles = {role: _token(token).content for role, token in special.items()}

    stored, listed = backend.get_added_tokens_decoder(), settings.get("added_tokens_decoder")
    if recipe:
        if (
            path.suffix == ".txt" and not model
        ):  # With no model to agree with, a cased vocabulary is best used as cased.
            cased = any(word.isalpha() and not word.islower() and word.isascii() for word in backend.get_vocab())
            settings.values.setdefault("do_lower_case", not cased)
        recipe.rebuild_tokenizer(backend, settings, roles)
        backend = tokenizers.Tokenizer.from_str(json.dumps(json.loads(backend.to_str()) | {"added_tokens": []}))
    older, extra = (
        settings.typed("additional_special_tokens", list, []),
        settings.typed("extra_special_tokens", list | dict),
    )
    extra = [*extra.values(), *older] if isinstance(extra, dict) else extra or older
    wanted = list(map(_token, [*special.values(), *extra]))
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
    return backend, roles


def _recipe(
    backend: tokenizers.Tokenizer, settings: Settings, path: Path, model: tuple[Family, Settings] | None
) -> Family | None:
    """The family whose tokenizer class builds this tokenizer. With None, `tokenizer.json` is used as it is."""
    in_config = model[1].typed("tokenizer_class", str, "") if model else ""
    name = settings.typed("tokenizer_class", str, in_config).removesuffix("Fast")
    fitting = [family for family in FAMILIES.values() if isinstance(backend.model, family.tokenizer_model)]
    only_vocabulary = path.suffix in (".txt", ".model")
    if name in PLAIN_CLASSES or (model and not model[0].tokenizer_classes):
        require(not only_vocabulary, "tokenizer.json is missing, and this kind of tokenizer needs it")
        return None
    if not name:
        if model and model[0] in fitting:
            return model[0]
        by_file = [family for family in fitting if family.sentencepiece_file == path.name or path.suffix == ".txt"]
        sure = not only_vocabulary or path.suffix == ".txt" or len(by_file) == 1
        require(sure, f"{path} needs a tokenizer_config.json with its tokenizer_class, which sets the special tokens")
        return by_file[0] if only_vocabulary else None
    recipe = next((family for family in fitting if name in family.tokenizer_classes), None)
    if recipe is None and (model or only_vocabulary):
        advice = ". If tokenizer.json describes it fully, set the class to PreTrainedTokenizerFast" * (
            not only_vocabulary
        )
        raise InputError(
            f"tokenizer_class={name} is not implemented for a {type(backend.model).__name__} model{advice}"
        )
    return recipe


def _token(token: Any) -> AddedToken:
    """A special token, which the files give as its text or as the arguments of `AddedToken`."""
    options: dict[str, Any] = ({"content": token} if isinstance(token, str) else token) | {"special": True}
    return AddedToken(**{key: value for key, value in options.items() if key != "__type"})
