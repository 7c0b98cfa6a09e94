"""A tokenizer together with the roles of its special tokens."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors, trainers

from jax_mlm.text.batch import Vocabulary
from jax_mlm.utils import InputError, require
from jax_mlm.utils.storage import Path, digest, read_json, write_bytes, write_json

SENTINELS = 100
FILES = ("tokenizer.json", "vocab.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
# These names are tried when a tokenizer's files do not say which token has a role.
USUAL_NAMES = {
    "pad": ("[PAD]", "<pad>"),
    "cls": ("[CLS]", "<s>", "<cls>"),
    "sep": ("[SEP]", "</s>"),
    "mask": ("[MASK]", "<mask>"),
    "unk": ("[UNK]", "<unk>"),
    "eos": ("</s>", "[SEP]", "<eos>", "<|endoftext|>"),
}
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han: scripts in which spaces do not separate words.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"


class Tokenizer:
    """Attributes: `backend`, the `tokenizers.Tokenizer`; `roles`, such as {"mask": "[MASK]"}; `vocabulary`."""

    def __init__(self, backend: tokenizers.Tokenizer, roles: dict[str, str] | None = None, tidy: bool = False) -> None:
        backend.no_padding()
        backend.no_truncation()
        self.backend, self.tidy, self.roles = backend, tidy, {}
        for role, names in USUAL_NAMES.items():
            known = [name for name in ((roles or {}).get(role), *names) if name and self.id(name) is not None]
            if known:
                self.roles[role] = known[0]
        ids: dict[str, Any] = {role: backend.token_to_id(name) for role, name in self.roles.items()}
        sentinels: list[int] = []
        while (sentinel := self.id(f"<extra_id_{len(sentinels)}>")) is not None:
            sentinels.append(sentinel)
        if backend.post_processor is None and {"cls", "sep"} <= ids.keys():
            backend.post_processor = _template(*((self.roles[role], ids[role]) for role in ("cls", "sep")))
        probe = backend.encode("a")
        added = probe.special_tokens_mask
        start = added.index(0) if 0 in added else sum(added) // 2
        pair, size = backend.encode("a", "a"), added.count(0)
        marked = [i for i, token in backend.get_added_tokens_decoder().items() if token.special]
        self.vocabulary = Vocabulary(
            size=max(backend.get_vocab().values(), default=0) + 1,
            pad=ids.get("pad", ids.get("eos", 0)),
            mask=ids.get("mask"),
            eos=ids.get("eos"),
            special=tuple(sorted({*ids.values(), *sentinels, *marked})),
            sentinels=tuple(sentinels),
            prefix=tuple(probe.ids[:start]),
            suffix=tuple(probe.ids[start + size :]),
            middle=tuple(pair.ids[start + size : len(pair) - len(probe) + start]),
            pair_type=max(pair.type_ids, default=0),
        )
        self.unknown_id = ids.get("unk")
        self._controls = np.zeros(self.vocabulary.size, bool)
        self._controls[[i for i in self.vocabulary.special if i != self.unknown_id]] = True

    def id(self, token: str) -> int | None:
        return self.backend.token_to_id(token)

    def decode(self, ids: Iterable[int]) -> str:
        """With `tidy` (a model's clean_up_tokenization_spaces), punctuation loses the space before it."""
        text = self.backend.decode([int(i) for i in ids], skip_special_tokens=False)
        return re.sub(r" (?=[.?!,]|n't|'(m|s|ve|re))", "", text.replace(" ' ", "'")) if self.tidy else text

    @cached_property
    def fingerprint(self) -> str:
        return digest([json.loads(self.backend.to_str()), self.roles])

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        """A copy that reads "[MASK]" and the other special tokens as ordinary text."""
        copy = tokenizers.Tokenizer.from_str(self.backend.to_str())
        copy.encode_special_tokens = True
        return copy

    def encode_documents(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's ids, and which of them begin a word. A "[MASK]" or other special token is read as plain text."""
        splits_words = len(set(self._literal.encode("a b", add_special_tokens=False).word_ids)) > 1
        breaks = re.compile(f"[{UNSPACED}]" if splits_words else rf"[{UNSPACED}]|\s")
        documents = []
        for text, encoding in zip(texts, self._literal.encode_batch(texts, add_special_tokens=False), strict=True):
            ids = np.array(encoding.ids, np.int32)
            starts = np.diff(np.array(encoding.word_ids, np.int64), prepend=-1) != 0
            if len(ids) and not (splits_words and text.isascii()) and breaks.search(text):
                starts |= _starts_at(breaks, text, encoding.offsets)
            documents.append(self._spell_out(ids, starts) if self._controls[ids].any() else (ids, starts))
        return documents

    def encode(self, texts: Sequence[str], words: bool = False) -> list[np.ndarray]:
        """Each text's ids. As in transformers, a "[SEP]" in it is that token. With `words`, no result is empty."""
        distinct = list(dict.fromkeys(texts))
        unknown = [self.vocabulary.pad if self.unknown_id is None else self.unknown_id] * words
        encodings = self.backend.encode_batch_fast(distinct, add_special_tokens=False)
        known = dict(zip(distinct, (np.array(found.ids or unknown, np.int32) for found in encodings), strict=True))
        return [known[text] for text in texts]

    def _spell_out(self, ids: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Replaces control tokens by their characters. A Unigram model can produce "</s>" from ordinary text."""
        model, pieces = self.backend.model, [[i] for i in ids.tolist()]
        for at in np.flatnonzero(self._controls[ids]):
            pieces[at] = [token.id for letter in model.id_to_token(ids[at]) for token in model.tokenize(letter)]
        flags = [start and n == 0 for start, piece in zip(starts, pieces, strict=True) for n in range(len(piece))]
        return np.fromiter(chain(*pieces), np.int32), np.array(flags, bool)

    def with_eos_suffix(self) -> "Tokenizer":
        """A copy for an encoder-decoder's inputs. The only special token that it adds is the end-of-sequence token."""
        copy, eos = tokenizers.Tokenizer.from_str(self.backend.to_str()), self.roles["eos"]
        copy.post_processor = processors.TemplateProcessing(f"$A {eos}", f"$A {eos} $B {eos}", [(eos, self.id(eos))])
        return Tokenizer(copy, self.roles, self.tidy)

    def for_words(self) -> "Tokenizer":
        """A copy for texts that are split into words. Byte-level BPE then encodes each word with a leading space."""
        copy = tokenizers.Tokenizer.from_str(self.backend.to_str())
        if isinstance(copy.pre_tokenizer, pre_tokenizers.ByteLevel):
            copy.pre_tokenizer.add_prefix_space = True
        return Tokenizer(copy, self.roles, self.tidy)

    def save(self, folder: Path, **settings: Any) -> None:
        """Writes files that transformers' AutoTokenizer reads too."""
        names = {f"{role}_token": name for role, name in self.roles.items()}
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": self.tidy}
        write_json(folder / "tokenizer_config.json", config | names | settings)
        write_bytes(folder / "tokenizer.json", self.backend.to_str().encode())


def _starts_at(breaks: re.Pattern, text: str, offsets: list[tuple[int, int]]) -> np.ndarray:
    """Marks tokens that begin at a break or right after one, unless they continue a character's bytes."""
    near = np.zeros(len(text) + 1, bool)
    for match in breaks.finditer(text):
        near[match.start() : match.end() + (not match.group().isspace())] = True
    begin, end = np.array(offsets).T
    return near[begin] & (begin >= np.append(0, end[:-1]))


def _template(cls: tuple[str, int], sep: tuple[str, int]) -> processors.PostProcessor:
    single = f"{cls[0]} $A {sep[0]}"
    return processors.TemplateProcessing(single, f"{single} $B:1 {sep[0]}:1", [cls, sep])


def train_tokenizer(texts: Iterable[str], size: int) -> Tokenizer:
    """Byte-level BPE of at most `size` entries. It has every objective's tokens, so one cache serves all."""
    # A mask or sentinel includes the space before it, as the word that it replaces does.
    hidden = ["[MASK]", *(f"<extra_id_{i}>" for i in range(SENTINELS))]
    special = ["[PAD]", "[CLS]", "[SEP]", *(AddedToken(name, lstrip=True, special=True) for name in hidden)]
    least = 256 + len(special)
    require(size >= least, f"model.vocab_size must be at least {least} to train a tokenizer, got {size}")
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return Tokenizer(backend)


def read_tokenizer(path: Path, from_vocab: Callable[..., tokenizers.Tokenizer] | None = None) -> Tokenizer:
    """Reads a `tokenizer.json`, or a folder that holds one. With `from_vocab`, a `vocab.txt` will do too."""
    folder = path if path.is_dir() else path.parent
    if path.is_dir():
        found = [path / name for name in FILES[:2] if (path / name).exists()]
        advice = "transformers writes one with AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        require(found, f"{path} has no tokenizer.json or vocab.txt; {advice}")
        path = found[0]
    settings: dict[str, Any] = {}
    for name in FILES[2:4]:
        settings |= read_json(folder / name) if (folder / name).exists() else {}
    added = read_json(folder / FILES[4]) if (folder / FILES[4]).exists() else {}
    named = {role: settings.get(f"{role}_token") for role in USUAL_NAMES}
    roles = {role: name["content"] if isinstance(name, dict) else name for role, name in named.items() if name}
    try:
        text = path.read_bytes().decode("utf-8-sig")
        is_vocab = path.suffix == ".txt"
        backend = from_vocab(text, settings, added) if from_vocab and is_vocab else tokenizers.Tokenizer.from_str(text)
        return Tokenizer(backend, roles, bool(settings.get("clean_up_tokenization_spaces")))
    except Exception as error:  # The tokenizers library raises nothing more specific.
        raise InputError(f"{path} is not a tokenizer.json or a WordPiece vocab.txt: {error}") from error
