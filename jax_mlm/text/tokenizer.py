"""A tokenizer together with the roles of its special tokens."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain, islice, pairwise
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
_SPACE_BEFORE_PUNCTUATION = re.compile(r" (?=[.?!,]|n't|'(m|s|ve|re))")
_WORD_GAP = re.compile(r"(?<=\w) (?=\w)")


class Usage(NamedTuple):
    """The settings of a tokenizer that its `tokenizer.json` does not hold."""

    tidy: bool = False  # In decoded text, punctuation loses the space before it.
    cut_left: bool = False  # A text that is too long loses its start, and not its end.
    token_types: bool = True  # The model is told which text of a pair each token is in.


class Tokenizer:
    """Turns texts into ids and back.

    Attributes:
        backend: the `tokenizers.Tokenizer`.
        roles: the special token for each role that has one, such as {"mask": "[MASK]"}.
        usage: the settings that the backend does not hold.
        vocabulary: the ids that an objective needs.
        unknown_id: the id of the unknown token, if there is one.
    """

    def __init__(
        self, backend: tokenizers.Tokenizer, roles: dict[str, str] | None = None, usage: Usage | None = None
    ) -> None:
        backend.no_padding()
        backend.no_truncation()
        self.backend = backend
        self.usage = usage or Usage()
        self.roles = _find_roles(backend, roles or {})
        if backend.post_processor is None and "cls" in self.roles and "sep" in self.roles:
            cls = self.roles["cls"]
            sep = self.roles["sep"]
            backend.post_processor = pair_template(backend, f"{cls} $A {sep}", f"$B:1 {sep}:1")
        self.vocabulary = _vocabulary_of(backend, self.roles, self.usage)
        self.unknown_id = self.id(self.roles["unk"]) if "unk" in self.roles else None
        # The special tokens that no document may hold, which is all but the unknown token.
        self._is_control = np.zeros(self.vocabulary.size, bool)
        self._is_control[[token_id for token_id in self.vocabulary.special if token_id != self.unknown_id]] = True

    def __reduce__(self) -> tuple[type, tuple]:
        """A worker builds its own copy, because pickling `_literal` would lose its one setting."""
        return Tokenizer, (self.backend, self.roles, self.usage)

    def id(self, token: str) -> int | None:
        return self.backend.token_to_id(token)

    def decode(self, ids: Iterable[int]) -> str:
        text = self.backend.decode([int(i) for i in ids], skip_special_tokens=False)
        if not self.usage.tidy:
            return text
        return _SPACE_BEFORE_PUNCTUATION.sub("", text.replace(" ' ", "'"))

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
        copy = self._copy_backend()
        copy.encode_special_tokens = True
        return copy

    def encode_documents(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's ids, and which of them begin a word. A "[MASK]" or other special token is read as plain text."""
        # Where the backend does not find the words, each character of an unspaced script or each space begins one.
        splits_words = len(set(self._literal.encode("a b", add_special_tokens=False).word_ids)) > 1
        breaks = re.compile(f"[{UNSPACED}]" if splits_words else rf"[{UNSPACED}]|\s")

        def encode_batch(batch: list[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            encodings = self._literal.encode_batch(batch, add_special_tokens=False)
            for text, encoding in zip(batch, encodings, strict=True):
                ids = np.array(encoding.ids, np.int32)
                word_starts = np.diff(np.array(encoding.word_ids, np.int64), prepend=-1) != 0
                may_have_breaks = not (splits_words and text.isascii())
                if len(ids) and may_have_breaks and breaks.search(text):
                    word_starts |= _starts_at(breaks, text, encoding.offsets)
                if self._is_control[ids].any():
                    ids, word_starts = self._spell_out(ids, word_starts)
                yield ids, word_starts

        return _in_pieces(encode_batch, texts)

    def encode(self, texts: Sequence[str], words: bool = False) -> list[np.ndarray]:
        """Each text's ids. As in transformers, a "[SEP]" in it is that token. With `words`, no result is empty."""

        def encode_batch(batch: list[str]) -> Iterator[tuple[np.ndarray]]:
            for encoding in self.backend.encode_batch_fast(batch, add_special_tokens=False):
                yield (np.array(encoding.ids, np.int32),)

        placeholder = self.vocabulary.pad if self.unknown_id is None else self.unknown_id
        distinct = list(dict.fromkeys(texts))
        ids_by_text = {}
        for text, (ids,) in zip(distinct, _in_pieces(encode_batch, distinct), strict=True):
            ids_by_text[text] = np.array([placeholder], np.int32) if words and not len(ids) else ids
        return [ids_by_text[text] for text in texts]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's ids as from `encode`, and `[tokens, 2]`: the characters at which each token starts and ends."""

        def encode_batch(batch: list[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for encoding in self.backend.encode_batch(batch, add_special_tokens=False):
                yield np.array(encoding.ids, np.int32), np.array(encoding.offsets, np.int64).reshape(-1, 2)

        pieces = {text: list(_pieces(text)) for text in texts}
        encoded = iter(_in_pieces(encode_batch, list(chain.from_iterable(pieces.values()))))
        by_text = {}
        for text, own in pieces.items():
            shifts = accumulate(map(len, own[:-1]), initial=0)
            results = zip(shifts, islice(encoded, len(own)), strict=True)
            by_text[text] = _concatenated([(ids, offsets + shift) for shift, (ids, offsets) in results])
        return [(ids, offsets) for ids, offsets in map(by_text.__getitem__, texts)]

    def prompt_length(self, prompt: str) -> int:
        """How many tokens at the start of a sequence belong to `prompt`, with the special tokens before it."""
        return len(self.vocabulary.prefix) + len(self.encode([prompt])[0]) if prompt else 0

    def _spell_out(self, ids: np.ndarray, word_starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Replaces control tokens by their characters. A Unigram model can produce "</s>" from ordinary text."""
        model = self.backend.model
        new_ids = []
        new_starts = []
        for token_id, starts_word in zip(ids.tolist(), word_starts.tolist(), strict=True):
            spelling = [token_id]
            if self._is_control[token_id]:
                spelling = [token.id for letter in model.id_to_token(token_id) for token in model.tokenize(letter)]
            new_ids += spelling
            new_starts += [starts_word and position == 0 for position in range(len(spelling))]
        return np.array(new_ids, np.int32), np.array(new_starts, bool)

    def _copy_backend(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self.backend.to_str())

    def with_eos_suffix(self) -> "Tokenizer":
        """A copy for an encoder-decoder's inputs. The only special token that it adds is the end-of-sequence token."""
        copy = self._copy_backend()
        eos = self.roles["eos"]
        copy.post_processor = pair_template(copy, f"$A {eos}", f"$B {eos}")
        return Tokenizer(copy, self.roles, self.usage)

    def for_words(self) -> "Tokenizer":
        """A copy for texts that are split into words. Byte-level BPE then encodes each word with a leading space."""
        copy = self._copy_backend()
        if isinstance(copy.pre_tokenizer, pre_tokenizers.ByteLevel):
            copy.pre_tokenizer.add_prefix_space = True
        return Tokenizer(copy, self.roles, self.usage)

    def lowercased(self) -> "Tokenizer":
        """A tokenizer that lowers a text first, but still finds special tokens in it."""
        stored = json.loads(self.backend.to_str())["normalizer"] or {}
        if {"type": "Lowercase"} in stored.get("normalizers", [stored]):
            return self
        copy = self._copy_backend()
        steps: list[Any] = [normalizers.Lowercase()]
        if stored:
            steps.append(copy.normalizer)
        copy.normalizer = normalizers.Sequence(steps)
        return Tokenizer(copy, self.roles, self.usage)

    def save(self, folder: Path, **settings: Any) -> None:
        """Writes files that transformers' AutoTokenizer reads too."""
        names = {f"{role}_token": name for role, name in self.roles.items()}
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": self.usage.tidy}
        if self.usage.cut_left:
            config["truncation_side"] = "left"
        if not self.usage.token_types:
            config["model_input_names"] = ["input_ids", "attention_mask"]
        write_json(folder / "tokenizer_config.json", config | names | settings)
        write_bytes(folder / "tokenizer.json", self.backend.to_str().encode())


def _find_roles(backend: tokenizers.Tokenizer, named: dict[str, str]) -> dict[str, str]:
    """For each role, the first token that the backend has: the `named` one, or else one with a usual name."""
    roles = {}
    for role, usual_names in USUAL_NAMES.items():
        for name in (named.get(role), *usual_names):
            if name and backend.token_to_id(name) is not None:
                roles[role] = name
                break
    return roles


def _vocabulary_of(backend: tokenizers.Tokenizer, roles: dict[str, str], usage: Usage) -> Vocabulary:
    ids: dict[str, Any] = {role: backend.token_to_id(name) for role, name in roles.items()}
    sentinels: list[int] = []
    while (sentinel := backend.token_to_id(f"<extra_id_{len(sentinels)}>")) is not None:
        sentinels.append(sentinel)
    marked_special = [token_id for token_id, token in backend.get_added_tokens_decoder().items() if token.special]

    # Encoding a short text and a pair shows which special tokens the backend puts around and between texts.
    single = backend.encode("a")
    pair = backend.encode("a", "a")
    is_added = single.special_tokens_mask
    text_start = is_added.index(0) if 0 in is_added else len(is_added) // 2  # "a" may give no token.
    text_end = text_start + is_added.count(0)
    second_text_start = len(pair) - len(single) + text_start  # Both end with the text and the suffix.
    return Vocabulary(
        size=max(backend.get_vocab().values(), default=0) + 1,
        pad=ids.get("pad", ids.get("eos", 0)),
        mask=ids.get("mask"),
        eos=ids.get("eos"),
        special=tuple(sorted({*ids.values(), *sentinels, *marked_special})),
        sentinels=tuple(sentinels),
        prefix=tuple(single.ids[:text_start]),
        suffix=tuple(single.ids[text_end:]),
        middle=tuple(pair.ids[text_end:second_text_start]),
        pair_type=max(pair.type_ids, default=0) if usage.token_types else 0,
        cut_left=usage.cut_left,
    )


def _in_pieces(encode_batch: Callable[[list[str]], Iterable[Any]], texts: Sequence[str]) -> list[Any]:
    """A tuple of arrays for each text, from calls of `encode_batch` that each get a bounded number of characters."""
    pieces = [(number, piece) for number, text in enumerate(texts) for piece in _pieces(text)]
    call_of_piece = np.cumsum([len(piece) for _, piece in pieces]) // (4 * PIECE)
    call_starts = np.flatnonzero(np.diff(call_of_piece, prepend=-1))
    results_by_text: list[list[Any]] = [[] for _ in texts]
    for start, stop in pairwise([*call_starts, len(pieces)]):
        batch = pieces[start:stop]
        results = encode_batch([piece for _, piece in batch])
        for (number, _), arrays in zip(batch, results, strict=True):
            results_by_text[number].append(arrays)
    return [_concatenated(results) for results in results_by_text]


def _concatenated(results: list[tuple[np.ndarray, ...]]) -> tuple[np.ndarray, ...]:
    """Joins the first arrays of all results, then the second ones, and so on."""
    if len(results) == 1:
        return results[0]
    return tuple(np.concatenate(arrays) for arrays in zip(*results, strict=True))


def _pieces(text: str) -> Iterator[str]:
    """Cuts before a space between two words, which changes no token. Text without spaces is cut at `PIECE`."""
    start = 0
    while len(text) - start > PIECE:
        gap = _WORD_GAP.search(text, start + PIECE // 2, start + PIECE)
        stop = gap.start() if gap else start + PIECE
        yield text[start:stop]
        start = stop
    yield text[start:]


def _starts_at(breaks: re.Pattern, text: str, offsets: list[tuple[int, int]]) -> np.ndarray:
    """Marks tokens that begin at a break or right after one, unless they continue a character's bytes."""
    may_begin_word = np.zeros(len(text) + 1, bool)  # For each character.
    for match in breaks.finditer(text):
        may_begin_word[match.start() : match.end()] = True
        if not match.group().isspace():  # A space belongs to the word after it.
            may_begin_word[match.end()] = True
    begin, end = np.array(offsets).T
    previous_end = np.append(0, end[:-1])
    return may_begin_word[begin] & (begin >= previous_end)


def pair_template(backend: tokenizers.Tokenizer, first: str, second: str) -> processors.PostProcessor:
    """Adds the special tokens of the template `first` to a text, and those of `second` to a pair's second text."""
    names = dict.fromkeys(name for name in first.split() if name != "$A")
    special_tokens = [(name, backend.token_to_id(name)) for name in names]
    return processors.TemplateProcessing(first, f"{first} {second}", special_tokens)


def read_tokenizer(folder: Path) -> Tokenizer:
    """Reads what `Tokenizer.save` wrote."""
    settings = read_json(folder / "tokenizer_config.json")
    stored = (folder / "tokenizer.json").read_bytes()
    try:
        backend = tokenizers.Tokenizer.from_buffer(stored)
    except Exception as error:  # The tokenizers library raises nothing more specific.
        raise InputError(f"{folder / 'tokenizer.json'} is damaged: {error}") from error
    roles = {role: settings.get(f"{role}_token") for role in USUAL_NAMES}
    usage = Usage(
        tidy=settings["clean_up_tokenization_spaces"],
        cut_left=settings.get("truncation_side") == "left",
        token_types="model_input_names" not in settings,
    )
    return Tokenizer(backend, roles, usage)
