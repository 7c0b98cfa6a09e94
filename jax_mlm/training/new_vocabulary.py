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
    config, spellings = replace(model.config, vocab_size=size), old_spellings(model.tokenizer, tokenizer)
    params = dict(model.params)
    for name in params.keys() & TABLES:
        old = np.asarray(params[name][: model.tokenizer.vocabulary.size])
        params[name] = np.broadcast_to(old.mean(0), (config.padded_vocab, *old.shape[1:])).copy()
        for number, pieces in spellings.items():
            params[name][number] = old[pieces].mean(0)
    kept = sum(len(pieces) == 1 for pieces in spellings.values())
    unknown = len(tokenizer.backend.get_vocab()) - len(spellings)
    monitor.note(
        f"Vocabulary: {kept:,} tokens take the row of an old token, {len(spellings) - kept:,} the mean of the old "
        f"tokens that spell them, and {unknown:,} the mean of all."
    )
    generator = model.generator and with_tokenizer(model.generator, tokenizer, size, Silent())
    return replace(model, config=config, params=params, tokenizer=tokenizer, generator=generator)


def old_spellings(old: Tokenizer, new: Tokenizer) -> dict[int, list[int]]:
    """For each new id, the old ids that stand for the same text. An id that `old` cannot spell is left out."""
    known, tokens = old.backend.get_vocab(), new.backend.get_vocab()
    alike = _notation(old) == _notation(new)
    special = {*new.vocabulary.special}
    found = {n: [known[name]] for name, n in tokens.items() if name in known and (alike or n in special)}
    roles = [role for role in new.roles if role in old.roles and tokens[new.roles[role]] not in found]
    found |= {tokens[new.roles[role]]: [known[old.roles[role]]] for role in reversed(roles)}
    by_text = {text: number for number, text in reversed(_texts(old).items())}
    uncased = len({ids.tobytes() for ids in old.encode(["The", "the"])}) == 1
    for number, text in _texts(new).items():
        if number not in found and (pieces := _spelled(text.lower() if uncased else text, old, by_text)):
            found[number] = pieces
    return found


def _notation(tokenizer: Tokenizer) -> object:
    """If this is the same for two tokenizers, so is the meaning of a token's name, such as "##ing"."""
    decoder = json.loads(tokenizer.backend.to_str())["decoder"] or {}
    return decoder.get("type"), decoder.get("decoders")


def _texts(tokenizer: Tokenizer) -> dict[int, str]:
    """The text that each ordinary token adds after a word, such as " cat" or "ing". Parts of a character have none."""
    numbers = sorted(set(tokenizer.backend.get_vocab().values()) - {*tokenizer.vocabulary.special})
    word = tokenizer.encode(["a"])[0].tolist()
    before, *texts = tokenizer.backend.decode_batch([word, *([*word, n] for n in numbers)], skip_special_tokens=False)
    return {n: text[len(before) :] for n, text in zip(numbers, texts, strict=True) if "\ufffd" not in text}


def _spelled(text: str, old: Tokenizer, by_text: dict[str, int]) -> list[int]:
    """The old tokens for `text`. A tokenizer cannot be asked for the inside of a word, so there the longest match is
    taken again and again."""
    pieces, rest = list[int](), text
    while rest and (rest in by_text or not text[0].isspace()):
        starts = (rest[:stop] for stop in range(len(rest), 0, -1))
        if (start := next((start for start in starts if start in by_text), None)) is None:
            break
        pieces, rest = [*pieces, by_text[start]], rest[len(start) :]
    if rest:
        pieces = old.encode_documents([text])[0][0].tolist()
    return [piece for piece in pieces if piece != old.unknown_id]
