"""Trains a tokenizer. It is published with the model, so it must not spell out what only one document says."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, pre_tokenizers, trainers

from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.utils import require

SENTINELS = 100
FEWEST_DOCUMENTS = 3  # A learned token occurs in at least so many different documents.
SPARE_TOKENS = 1.5  # So many times the wanted tokens are learned, to replace those of too few documents.
TEXTS_AT_ONCE = 256
# A page has 2,000 characters and the rest of its last word.
_PAGE = re.compile(r".{1,2000}\S*", re.DOTALL)


class Piece(NamedTuple):
    """Some text to learn tokens from. All pieces of a document and of its copies have the same `document`."""

    text: str
    document: int


def with_enough_documents(sample: Sequence[Piece]) -> Sequence[Piece]:
    """The sample, unless it is one or two long texts, such as a book. Then each of its pages is a document."""
    if len({piece.document for piece in sample}) >= FEWEST_DOCUMENTS:
        return sample
    pages = (page for piece in sample for page in _PAGE.findall(piece.text))
    return [Piece(page, hash(page)) for page in pages]


def train_tokenizer(sample: Sequence[Piece], size: int) -> Tokenizer:
    """Byte-level BPE of at most `size` entries. It has every objective's tokens, so one cache serves all."""
    # A mask or sentinel includes the space before it, as the word that it replaces does.
    hidden = ["[MASK]", *(f"<extra_id_{i}>" for i in range(SENTINELS))]
    special = ["[PAD]", "[CLS]", "[SEP]", *(AddedToken(name, lstrip=True, special=True) for name in hidden)]
    least = 256 + len(special)  # Each byte has a token.
    require(size >= least, f"model.vocab_size must be at least {least} to train a tokenizer, got {size}")
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=round(SPARE_TOKENS * size),
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator((piece.text for piece in sample), trainer)

    stored = json.loads(backend.to_str())
    model = stored["model"]
    common = _common_tokens(backend, model["merges"], with_enough_documents(sample))
    _keep_first(model, common, least, size)
    return Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(stored)))


def character_tokenizer(sample: Sequence[Piece]) -> Tokenizer:
    """One token for each symbol of the sample, such as each amino acid or each base."""
    special = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]"]
    symbols = sorted(set().union(*(piece.text for piece in sample)))
    backend = tokenizers.Tokenizer(models.WordLevel())
    read_by_symbol(backend, {name: number for number, name in enumerate(special + symbols)}, "[UNK]")
    backend.add_special_tokens(special)
    return Tokenizer(backend)


def read_by_symbol(backend: tokenizers.Tokenizer, ids: dict[str, int], unknown: str) -> None:
    """Makes each symbol in `ids` a word of its own. Other white space is skipped, and a run of others is `unknown`."""
    known = "".join(f"\\x{{{ord(name):x}}}" for name in ids if len(name) == 1)
    backend.model = models.WordLevel(ids, unknown)
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(rf"[{known}]|[^{known}\s]+"), "removed", invert=True)
    backend.decoder = decoders.Fuse()


def _common_tokens(backend: tokenizers.Tokenizer, merges: list[list[str]], sample: Sequence[Piece]) -> set[str]:
    """The tokens that enough documents have, alone or as a part of a longer token."""
    documents_by_id: dict[int, set[int]] = defaultdict(set)
    common_ids: set[int] = set()  # These have enough documents, so no more are stored.
    for first in range(0, len(sample), TEXTS_AT_ONCE):
        pieces = sample[first : first + TEXTS_AT_ONCE]
        encodings = backend.encode_batch_fast([piece.text for piece in pieces])
        for piece, encoding in zip(pieces, encodings, strict=True):
            for token_id in set(encoding.ids) - common_ids:
                documents_by_id[token_id].add(piece.document)
                if len(documents_by_id[token_id]) == FEWEST_DOCUMENTS:
                    common_ids.add(token_id)

    documents_by_token: dict[str, set[int]] = defaultdict(set)
    for token_id, documents in documents_by_id.items():
        documents_by_token[str(backend.id_to_token(token_id))] = documents
    # From the last merge to the first, each token passes its documents on to its two parts.
    for left, right in reversed(merges):
        enough = sorted(documents_by_token[left + right])[:FEWEST_DOCUMENTS]
        documents_by_token[left].update(enough)
        documents_by_token[right].update(enough)
    return {token for token, documents in documents_by_token.items() if len(documents) >= FEWEST_DOCUMENTS}


def _keep_first(model: dict[str, Any], allowed: set[str], least: int, size: int) -> None:
    """Cuts a BPE `model` down to its first `least` entries, and the first merges that give `allowed` tokens."""
    vocabulary = {token: number for token, number in model["vocab"].items() if number < least}
    merges = []
    for left, right in model["merges"]:
        if len(vocabulary) < size and left + right in allowed and left in vocabulary and right in vocabulary:
            vocabulary.setdefault(left + right, len(vocabulary))
            merges.append([left, right])
    model.update(vocab=vocabulary, merges=merges)
