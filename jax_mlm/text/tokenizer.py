"""A tokenizer together with the roles of its special tokens."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from jax_mlm.text.batch import Vocabulary
from jax_mlm.text.words import UNSPACED
from jax_mlm.utils import InputError
from jax_mlm.utils.storage import Path, digest, read_json, write_bytes, write_json

PIECE = 1 << 20  # Tokenizing takes about 100 bytes of memory a character, so a longer text is taken in pieces.
# These names are tried when a tokenizer's files do not say which token has a role.
USUAL_NAMES = {
    "pad": ("[PAD]", "<pad>"),
    "cls": ("[CLS]", "<s>", "<cls>"),
    "sep": ("[SEP]", "</s>"),
    "mask": ("[MASK]", "<mask>"),
    "unk": ("[UNK]", "<unk>"),
    "eos": ("</s>", "[SEP]", "<eos>", "<|endoftext|>"),
}
_WORD_GAP = re.compile(r"(?<=\w) (?=\w)")


class Usage(NamedTuple):
    """The settings of a tokenizer that its `tokenizer.json` does not hold."""

    tidy: bool = False  # In decoded text, punctuation loses the space before it.
    cut_left: bool = False  # A text that is too long loses its start, and not its end.
    token_types: bool = True  # The model is told which text of a pair each token is in.


class Tokenizer:
    """Attributes: `backend`, the `tokenizers.Tokenizer`; `roles`, such as {"mask": "[MASK]"}; `usage`; `vocabulary`."""

    def __init__(
        self, backend: tokenizers.Tokenizer, roles: dict[str, str] | None = None, usage: Usage | None = None
    ) -> None:
        usage = usage or Usage()
        backend.no_padding()
        backend.no_truncation()
        self.backend, self.usage, self.roles = backend, usage, {}
        for role, names in USUAL_NAMES.items():
            known = [name for name in ((roles or {}).get(role), *names) if name and self.id(name) is not None]
            if known:
                self.roles[role] = known[0]
        ids: dict[str, Any] = {role: backend.token_to_id(name) for role, name in self.roles.items()}
        sentinels: list[int] = []
        while (sentinel := self.id(f"<extra_id_{len(sentinels)}>")) is not None:
            sentinels.append(sentinel)
        if backend.post_processor is None and {"cls", "sep"} <= ids.keys():
            cls, sep = self.roles["cls"], self.roles["sep"]
            backend.post_processor = pair_template(backend, f"{cls} $A {sep}", f"$B:1 {sep}:1")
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
            pair_type=max(pair.type_ids, default=0) * usage.token_types,
            cut_left=usage.cut_left,
        )
        self.unknown_id = ids.get("unk")
        self._controls = np.zeros(self.vocabulary.size, bool)
        self._controls[[i for i in self.vocabulary.special if i != self.unknown_id]] = True

    def __reduce__(self) -> tuple[type, tuple]:
        """A worker builds its own copy, because pickling `_literal` would lose its one setting."""
        return Tokenizer, (self.backend, self.roles, self.usage)

    def id(self, token: str) -> int | None:
        return self.backend.token_to_id(token)

    def decode(self, ids: Iterable[int]) -> str:
        text = self.backend.decode([int(i) for i in ids], skip_special_tokens=False)
        return re.sub(r" (?=[.?!,]|n't|'(m|s|ve|re))", "", text.replace(" ' ", "'")) if self.usage.tidy else text

    @cached_property
    def fingerprint(self) -> str:
        return digest([json.loads(self.backend.to_str()), self.roles])

    @cached_property
    def is_character_level(self) -> bool:
        """Whether no ordinary token is longer than one character."""
        ordinary = set(range(self.vocabulary.size)) - set(self.vocabulary.special)
        return all(len(self.decode([number]).strip().removeprefix("##")) <= 1 for number in ordinary)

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

        def encode(texts: list[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for text, encoding in zip(texts, self._literal.encode_batch(texts, add_special_tokens=False), strict=True):
                ids = np.array(encoding.ids, np.int32)
                starts = np.diff(np.array(encoding.word_ids, np.int64), prepend=-1) != 0
                if len(ids) and not (splits_words and text.isascii()) and breaks.search(text):
                    starts |= _starts_at(breaks, text, encoding.offsets)
                yield self._spell_out(ids, starts) if self._controls[ids].any() else (ids, starts)

        return _in_pieces(encode, texts)

    def encode(self, texts: Sequence[str], words: bool = False) -> list[np.ndarray]:
        """Each text's ids. As in transformers, a "[SEP]" in it is that token. With `words`, no result is empty."""
        distinct = list(dict.fromkeys(texts))
        unknown = [self.vocabulary.pad if self.unknown_id is None else self.unknown_id] * words

        def encode(texts: list[str]) -> Iterator[tuple[np.ndarray]]:
            return (
                (np.array(x.ids, np.int32),) for x in self.backend.encode_batch_fast(texts, add_special_tokens=False)
            )

        encoded = (ids if len(ids) else np.array(unknown, np.int32) for (ids,) in _in_pieces(encode, distinct))
        known = dict(zip(distinct, encoded, strict=True))
        return [known[text] for text in texts]

    def prompt_length(self, prompt: str) -> int:
        """How many tokens at the start of a sequence belong to `prompt`, with the special tokens before it."""
        return len(self.vocabulary.prefix) + len(self.encode([prompt])[0]) if prompt else 0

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
        copy.post_processor = pair_template(copy, f"$A {eos}", f"$B {eos}")
        return Tokenizer(copy, self.roles, self.usage)

    def for_words(self) -> "Tokenizer":
        """A copy for texts that are split into words. Byte-level BPE then encodes each word with a leading space."""
        copy = tokenizers.Tokenizer.from_str(self.backend.to_str())
        if isinstance(copy.pre_tokenizer, pre_tokenizers.ByteLevel):
            copy.pre_tokenizer.add_prefix_space = True
        return Tokenizer(copy, self.roles, self.usage)

    def lowercased(self) -> "Tokenizer":
        """A tokenizer that lowers a text first, but still finds special tokens in it."""
        stored = json.loads(self.backend.to_str())["normalizer"] or {}
        if {"type": "Lowercase"} in stored.get("normalizers", [stored]):
            return self
        copy = tokenizers.Tokenizer.from_str(self.backend.to_str())
        copy.normalizer = normalizers.Sequence([normalizers.Lowercase(), *[copy.normalizer] * bool(stored)])
        return Tokenizer(copy, self.roles, self.usage)

    def save(self, folder: Path, **settings: Any) -> None:
        """Writes files that transformers' AutoTokenizer reads too."""
        names = {f"{role}_token": name for role, name in self.roles.items()}
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": self.usage.tidy}
        config |= {"truncation_side": "left"} if self.usage.cut_left else {}
        config |= {} if self.usage.token_types else {"model_input_names": ["input_ids", "attention_mask"]}
        write_json(folder / "tokenizer_config.json", config | names | settings)
        write_bytes(folder / "tokenizer.json", self.backend.to_str().encode())


def _in_pieces(encode: Callable[[list[str]], Iterable[Any]], texts: Sequence[str]) -> list[Any]:
    """A tuple of arrays for each text, from calls of `encode` that each get a bounded number of characters."""
    results: list[list[Any]] = [[] for _ in texts]
    pieces = [(number, piece) for number, text in enumerate(texts) for piece in _pieces(text)]
    calls = np.cumsum([len(piece) for _, piece in pieces]) // (4 * PIECE)
    for start, stop in pairwise([*np.flatnonzero(np.diff(calls, prepend=-1)), len(pieces)]):
        batch = pieces[start:stop]
        for (number, _), arrays in zip(batch, encode([piece for _, piece in batch]), strict=True):
            results[number].append(arrays)
    return [own[0] if len(own) == 1 else tuple(map(np.concatenate, zip(*own, strict=True))) for own in results]


def _pieces(text: str) -> Iterator[str]:
    """Cuts before a space between two words, which changes no token. Text without spaces is cut at `PIECE`."""
    start = 0
    while len(text) - start > PIECE:
        gap = _WORD_GAP.search(text, start + PIECE // 2, start + PIECE)
        yield text[start : (start := gap.start() if gap else start + PIECE)]
    yield text[start:]


def _starts_at(breaks: re.Pattern, text: str, offsets: list[tuple[int, int]]) -> np.ndarray:
    """Marks tokens that begin at a break or right after one, unless they continue a character's bytes."""
    near = np.zeros(len(text) + 1, bool)
    for match in breaks.finditer(text):
        near[match.start() : match.end() + (not match.group().isspace())] = True
    begin, end = np.array(offsets).T
    return near[begin] & (begin >= np.append(0, end[:-1]))


def pair_template(backend: tokenizers.Tokenizer, first: str, second: str) -> processors.PostProcessor:
    """Adds the special tokens of the template `first` to a text, and those of `second` to a pair's second text."""
    names = dict.fromkeys(name for name in first.split() if name != "$A")
    return processors.TemplateProcessing(
        first, f"{first} {second}", [(name, backend.token_to_id(name)) for name in names]
    )


def read_tokenizer(folder: Path) -> Tokenizer:
    """Reads what `Tokenizer.save` wrote."""
    settings, text = read_json(folder / "tokenizer_config.json"), (folder / "tokenizer.json").read_bytes()
    try:
        backend = tokenizers.Tokenizer.from_buffer(text)
    except Exception as error:  # The tokenizers library raises nothing more specific.
        raise InputError(f"{folder / 'tokenizer.json'} is damaged: {error}") from error
    roles = {role: settings.get(f"{role}_token") for role in USUAL_NAMES}
    tidy, cut_left = settings["clean_up_tokenization_spaces"], settings.get("truncation_side") == "left"
    return Tokenizer(backend, roles, Usage(tidy, cut_left, "model_input_names" not in settings))
