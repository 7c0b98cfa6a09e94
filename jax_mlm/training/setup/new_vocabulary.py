"""Moves a trained model to another tokenizer.

A token that the model knows keeps its row. Any other starts at the mean of the old tokens that spell it (Gee et al.,
2022, "Fast Vocabulary Transfer for Language Model Compression").
"""

import json
from dataclasses import replace

import numpy as np

from jax_mlm.models import Pretrained
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.utils import Monitor, Silent

TABLES = ("embeddings.tokens", "token_head.bias", "output")  # The parameters that have a row for each token.


def with_tokenizer(model: Pretrained, tokenizer: Tokenizer, size: int, monitor: Monitor) -> Pretrained:
    """`model` with a vocabulary of `size` rows for `tokenizer`."""
    config = replace(model.config, vocab_size=size)
    spellings = old_spellings(model.tokenizer, tokenizer)
    params = dict(model.params)
    for name in params.keys() & TABLES:
        old_rows = np.asarray(params[name][: model.tokenizer.vocabulary.size])
        rows = np.broadcast_to(old_rows.mean(0), (config.padded_vocab, *old_rows.shape[1:])).copy()
        for new_id, old_ids in spellings.items():
            rows[new_id] = old_rows[old_ids].mean(0)
        params[name] = rows

    kept = sum(len(old_ids) == 1 for old_ids in spellings.values())
    unknown = len(tokenizer.backend.get_vocab()) - len(spellings)
    monitor.note(
        f"Vocabulary: {kept:,} tokens take the row of an old token, {len(spellings) - kept:,} the mean of the old "
        f"tokens that spell them, and {unknown:,} the mean of all."
    )
    generator = with_tokenizer(model.generator, tokenizer, size, Silent()) if model.generator else None
    return replace(model, config=config, params=params, tokenizer=tokenizer, generator=generator)


def old_spellings(old: Tokenizer, new: Tokenizer) -> dict[int, list[int]]:
    """For each new id, the old ids that stand for the same text. An id that `old` cannot spell is left out."""
    old_ids = old.backend.get_vocab()
    new_ids = new.backend.get_vocab()
    spellings = {}

    # First, the tokens that have the same name and mean the same by it.
    has_same_notation = _notation(old) == _notation(new)
    special = set(new.vocabulary.special)
    for name, new_id in new_ids.items():
        if name in old_ids and (has_same_notation or new_id in special):
            spellings[new_id] = [old_ids[name]]

    # Then the special tokens that have the same role, such as <mask> and [MASK].
    for role, name in new.roles.items():
        if role in old.roles:
            spellings.setdefault(new_ids[name], [old_ids[old.roles[role]]])

    # The others are spelled by their text.
    old_id_of_text: dict[str, int] = {}
    for old_id, text in _texts(old).items():
        old_id_of_text.setdefault(text, old_id)
    capitalised, lowercase = old.encode(["The", "the"])
    is_uncased = np.array_equal(capitalised, lowercase)
    for new_id, text in _texts(new).items():
        if new_id not in spellings:
            pieces = _spelled(text.lower() if is_uncased else text, old, old_id_of_text)
            if pieces:
                spellings[new_id] = pieces
    return spellings


def _notation(tokenizer: Tokenizer) -> object:
    """If this is the same for two tokenizers, so is the meaning of a token's name, such as "##ing"."""
    decoder = json.loads(tokenizer.backend.to_str())["decoder"] or {}
    return decoder.get("type"), decoder.get("decoders")


def _texts(tokenizer: Tokenizer) -> dict[int, str]:
    """The text that each ordinary token adds after a word, such as " cat" or "ing". Parts of a character have none."""
    ids = sorted(set(tokenizer.backend.get_vocab().values()) - set(tokenizer.vocabulary.special))
    word = tokenizer.encode(["a"])[0].tolist()
    word_length = len(tokenizer.backend.decode(word, skip_special_tokens=False))
    texts = tokenizer.backend.decode_batch([[*word, token] for token in ids], skip_special_tokens=False)
    return {token: text[word_length:] for token, text in zip(ids, texts, strict=True) if "\ufffd" not in text}


def _spelled(text: str, old: Tokenizer, old_id_of_text: dict[str, int]) -> list[int]:
    """The old tokens for `text`."""
    pieces = None
    if text in old_id_of_text or not text[:1].isspace():  # A tokenizer cannot be asked for the inside of a word.
        pieces = _longest_matches(text, old_id_of_text)
    if pieces is None:
        ids, _ = old.encode_documents([text])[0]
        pieces = ids.tolist()
    return [piece for piece in pieces if piece != old.unknown_id]


def _longest_matches(text: str, id_of_text: dict[str, int]) -> list[int] | None:
    """Takes the longest token at the start of `text`, again and again. It is None if that gets stuck."""
    pieces = []
    while text:
        starts = (text[:stop] for stop in range(len(text), 0, -1))
        longest = next((start for start in starts if start in id_of_text), None)
        if longest is None:
            return None
        pieces.append(id_of_text[longest])
        text = text[len(longest) :]
    return pieces
