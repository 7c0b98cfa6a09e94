"""Reads a folder's tokenizer as transformers' AutoTokenizer does.

Most of its tokenizer classes take only the vocabulary from `tokenizer.json`. They build the other steps from
`tokenizer_config.json`, so that file wins where the two disagree.
"""

import json
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, models, normalizers, processors

from jax_mlm.hub.families.base import FAMILIES, Family
from jax_mlm.hub.settings import Settings
from jax_mlm.text.tokenizer import Tokenizer, Usage
from jax_mlm.utils import InputError, require
from jax_mlm.utils.storage import Path, read_json

_SENTENCEPIECE_FILES = dict.fromkeys(
    family.sentencepiece_file for family in FAMILIES.values() if family.sentencepiece_file
)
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


class OwningModel(NamedTuple):
    """The model to which a tokenizer belongs."""

    family: Family
    config: Settings


def read_tokenizer_files(path: Path, model: OwningModel | None = None) -> tuple[Tokenizer, int | None]:
    """The tokenizer in a folder or a file, and its length limit.

    With a `model`, a setting that is not implemented is refused, because the model's weights depend on it.
    """
    if path.is_dir():
        path = _main_file(path)
    settings, tokens_by_role, added_tokens = [_settings(path.parent, name) for name in SETTINGS_FILES]
    if settings.get("added_tokens_decoder") is None:  # Otherwise transformers does not open the two older files.
        settings.values |= tokens_by_role.values
    try:
        backend = _stored_backend(path)
        usage = _usage(settings, backend)
        family = _tokenizer_family(backend, settings, path, model)
        if family and path.suffix == ".model":
            backend = _from_sentencepiece(path, family, settings)
        backend, roles = _rebuilt(backend, settings, added_tokens.values, path, family, model)
    except (InputError, OSError):
        raise
    except Exception as error:  # The tokenizers library raises nothing more specific.
        raise InputError(f"{path} is not a tokenizer that can be read: {error}") from error
    limit = settings.typed("model_max_length", int | float, settings.typed("max_len", int))
    if model:
        inputs = settings.typed("model_input_names", list, family.inputs if family else ())
        usage = usage._replace(token_types="token_type_ids" in inputs)
        settings.choice("split_special_tokens", False)
        settings.choice("sanitize_control_tokens", False)
        settings.choice("init_inputs", [])
        settings.choice("padding_side", "right")  # With left padding, a text's result would depend on its batch.
        settings.refuse_others(_HARMLESS)
        backend.post_processor = backend.post_processor or processors.TemplateProcessing("$A", "$A $B:1")
    return Tokenizer(backend, roles, usage), limit


def _main_file(folder: Path) -> Path:
    for name in MAIN_FILES:
        if (folder / name).exists():
            return folder / name
    advice = "transformers writes one with AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
    raise InputError(f"{folder} has no tokenizer.json, vocab.txt or SentencePiece model; {advice}")


def _settings(folder: Path, name: str) -> Settings:
    path = folder / name
    return Settings(name, read_json(path) if path.exists() else {})


def _stored_backend(path: Path) -> tokenizers.Tokenizer:
    if path.suffix == ".model":  # Its vocabulary depends on the tokenizer's class, which is not known yet.
        return tokenizers.Tokenizer(models.Unigram())
    text = path.read_bytes().decode("utf-8-sig")
    if path.suffix != ".txt":
        return tokenizers.Tokenizer.from_str(text)
    entries = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
    return tokenizers.Tokenizer(models.WordPiece({entry: i for i, entry in enumerate(entries)}))


def _from_sentencepiece(path: Path, family: Family, settings: Settings) -> tokenizers.Tokenizer:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    stored = ModelProto.FromString(path.read_bytes())
    require(stored.trainer_spec.model_type == stored.trainer_spec.UNIGRAM, f"{path} is not a Unigram model")
    pieces = family.sentencepiece_vocabulary([(piece.piece, piece.score) for piece in stored.pieces], settings)
    controls = [piece.piece for piece in stored.pieces if piece.type == piece.CONTROL]
    settings.values["additional_special_tokens"] = settings.typed("additional_special_tokens", list, []) + controls
    unknown_piece = stored.pieces[stored.trainer_spec.unk_id].piece
    unknown = [name for name, _ in pieces].index(unknown_piece)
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
    added_tokens: dict[str, int],
    path: Path,
    family: Family | None,
    model: OwningModel | None,
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer as the tokenizer class of `family` builds it, and the text of its special tokens by role."""
    # A class adds a default token that the vocabulary lacks. That is of use only if the model has a row for it.
    has_room = path.suffix == ".model"
    if model:
        has_room = model.config.typed("vocab_size", int, 0) > backend.get_vocab_size()
    by_role = _tokens_by_role(backend, settings, family, has_room)
    roles = {role: token.content for role, token in by_role.items()}

    stored_added_tokens = backend.get_added_tokens_decoder()
    if family:
        if path.suffix == ".txt" and not model:
            # With no model to agree with, a cased vocabulary is best used as cased.
            cased = any(word.isalpha() and not word.islower() and word.isascii() for word in backend.get_vocab())
            settings.values.setdefault("do_lower_case", not cased)
        family.rebuild_tokenizer(backend, settings, roles)
        # The library cannot remove an added token, so the tokenizer is loaded again without them. They return below.
        without_added = json.loads(backend.to_str()) | {"added_tokens": []}
        backend = tokenizers.Tokenizer.from_str(json.dumps(without_added))

    # First come the added tokens whose ids are stored, and then the special tokens that are still missing.
    special = [*by_role.values(), *_extra_special_tokens(settings)]
    listed = settings.get("added_tokens_decoder")
    if listed is None:
        special_texts = {token.content for token in special}
        by_id = {
            token_id: AddedToken(text, special=text in special_texts) for text, token_id in added_tokens.items()
        } | stored_added_tokens
    else:
        by_id = {int(token_id): AddedToken(**options) for token_id, options in listed.items()}
    for token_id, token in sorted(by_id.items()):
        token.special = token.special or token.content in roles.values()
        backend.add_tokens([token])
        has_its_id = backend.token_to_id(token.content) == token_id
        require(has_its_id, f"the added token {token.content!r} cannot have the id {token_id}")
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_tokens([token for token in special if token.content not in present])
    return backend, roles


def _tokens_by_role(
    backend: tokenizers.Tokenizer, settings: Settings, family: Family | None, has_room: bool
) -> dict[str, AddedToken]:
    """The tokens that keys such as `mask_token` name, and then the family's defaults for the other roles."""
    tokens = {}
    for key in settings.values:
        if key.endswith("_token"):
            value = settings.get(key)
            if isinstance(value, str | dict):
                tokens[key.removesuffix("_token")] = _token(value)
    defaults = family.special_tokens if family else {}
    for role, text in defaults.items():
        if role not in tokens and (has_room or backend.token_to_id(text) is not None):
            tokens[role] = _token(text)
    return tokens


def _extra_special_tokens(settings: Settings) -> list[AddedToken]:
    """The special tokens that have no role. A list under the newer key replaces the list under the older one."""
    older = settings.typed("additional_special_tokens", list, [])
    newer = settings.typed("extra_special_tokens", list | dict)
    tokens = [*newer.values(), *older] if isinstance(newer, dict) else newer or older
    return [_token(token) for token in tokens]


def _tokenizer_family(
    backend: tokenizers.Tokenizer, settings: Settings, path: Path, model: OwningModel | None
) -> Family | None:
    """The family whose tokenizer class builds this tokenizer. With None, `tokenizer.json` is used as it is."""
    in_config = model.config.typed("tokenizer_class", str, "") if model else ""
    class_name = settings.typed("tokenizer_class", str, in_config).removesuffix("Fast")
    only_vocabulary = path.suffix in (".txt", ".model")
    if class_name in PLAIN_CLASSES or (model and not model.family.tokenizer_classes):
        require(not only_vocabulary, "tokenizer.json is missing, and this kind of tokenizer needs it")
        return None

    fitting = [family for family in FAMILIES.values() if isinstance(backend.model, family.tokenizer_model)]
    if not class_name:
        return _default_family(fitting, path, model)
    for family in fitting:
        if class_name in family.tokenizer_classes:
            return family
    if not model and not only_vocabulary:
        return None
    message = f"tokenizer_class={class_name} is not implemented for a {type(backend.model).__name__} model"
    if not only_vocabulary:
        message += ". If tokenizer.json describes it fully, set the class to PreTrainedTokenizerFast"
    raise InputError(message)


def _default_family(fitting: list[Family], path: Path, model: OwningModel | None) -> Family | None:
    """The family for a tokenizer that names no class. The `fitting` families use the same algorithm as it does."""
    if model and model.family in fitting:
        return model.family
    if path.suffix == ".txt":
        return fitting[0]
    if path.suffix == ".model":
        by_file = [family for family in fitting if family.sentencepiece_file == path.name]
        advice = "needs a tokenizer_config.json with its tokenizer_class, which sets the special tokens"
        require(len(by_file) == 1, f"{path} {advice}")
        return by_file[0]
    return None


def _token(token: Any) -> AddedToken:
    """A special token, which the files give as its text or as the arguments of `AddedToken`."""
    if isinstance(token, str):
        return AddedToken(token, special=True)
    options = {key: value for key, value in token.items() if key != "__type"}
    options["special"] = True
    return AddedToken(**options)
