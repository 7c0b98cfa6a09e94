"""A run's predictions for a few held-out texts, to show what it has learned."""

import re
import textwrap
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import regex

from jax_mlm.data import Cache, CachedBlock, Corpus
from jax_mlm.inference.generate import visible
from jax_mlm.inference.load import read_model
from jax_mlm.inference.model import Model, reporting_truncation
from jax_mlm.runs import RunDir
from jax_mlm.text.words import sentences_of, word_spans
from jax_mlm.utils import Monitor, Silent
from jax_mlm.utils.storage import as_path

DOCUMENTS, COUNT, CANDIDATES = 200, 5, 20
SHORTEST, LONGEST = 30, 100  # A sentence's fewest bytes, and the characters after which it is cut.
SPECIAL_TOKENS, BYTES_OF_A_CHARACTER = 4, 4
Shown = dict[str, Any]


def held_out_examples(folder: RunDir) -> list[Shown]:
    """Samples, each with a `text`, its `answer` and the model's `guesses`. There are none if the cache is gone."""
    config, caches = folder.config, [Cache.open(as_path(source["cache"])) for source in folder.record["sources"]]
    kept = [cache for cache in caches if cache]
    blocks = Corpus(config.data, kept).validation_blocks if len(kept) == len(caches) else []
    if not blocks or not folder.started:
        return []
    pretrained = read_model(str(folder.path), None, Monitor())
    model, random = Model(pretrained, "float32"), np.random.default_rng(0)
    with reporting_truncation(model, Silent()):
        if config.example_format:
            return list(_answers(model, folder, blocks[0], random))
        has_mask = config.model.decoder_layers or folder.tokenizer.vocabulary.mask is not None
        fills = pretrained.predicts_tokens and has_mask and not config.model.causal
        return list(islice(_filled(model, folder, blocks[0], random), COUNT)) if fills else []


def _filled(model: Model, folder: RunDir, cached: CachedBlock, random: np.random.Generator) -> Iterator[Shown]:
    """Short sentences, each with one word masked at random."""
    documents = cached[0].read(cached[1]).documents()
    texts = [folder.tokenizer.decode(ids[:2000]) for ids in documents[:DOCUMENTS]]
    lines = [line for text in texts for line in text.splitlines()]
    sentences = [textwrap.wrap(own, LONGEST)[0] for line in lines for own in sentences_of(line)]
    plain = [own for own in dict.fromkeys(sentences) if own.isprintable() and not re.search(r"[\[<>\ufffd]", own)]
    plain = [own for own in plain if len(own.encode()) >= SHORTEST]
    for text in (plain[i] for i in random.permutation(len(plain))[: 4 * COUNT]):
        offsets = model.tokenizer.encode(text, add_special_tokens=False).offsets
        if len(offsets) > (room := folder.config.data.length - SPECIAL_TOKENS):
            text, offsets = text[: offsets[room][0]], offsets[: max(room - BYTES_OF_A_CHARACTER, 0)]
        if places := _maskable(text, offsets):
            start, end = places[random.integers(len(places))]
            masked = f"{text[:start]}[MASK]{text[end:]}"
            guesses = [visible(candidate.text) for candidate in model.fill(masked, 3)[0]]
            yield {"text": masked, "answer": text[start:end], "guesses": guesses}


def _maskable(text: str, offsets: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The places of the tokens that are whole words. If there are none, those of any that hold whole letters."""
    alone = [
        (start + text[start:end].startswith(" "), end)
        for number, (start, end) in enumerate(offsets)
        if all(other[1] <= start or other[0] >= end for other in offsets[:number] + offsets[number + 1 :])
    ]
    letters = [(start, end) for start, end in alone if regex.fullmatch(r"\p{L}[\p{L}\p{M}]*", text[start:end])]
    words = set(word_spans(text))
    return [span for span in letters if span in words] or letters


def _answers(model: Model, folder: RunDir, cached: CachedBlock, random: np.random.Generator) -> Iterator[Shown]:
    """A task's examples with the model's answers. A query picks from the documents of `CANDIDATES` examples."""
    stored, wanted = cached[0].read_examples(cached[1]), folder.config.example_format
    chosen = [stored[number] for number in random.permutation(len(stored))[:CANDIDATES]]
    inputs = [[folder.tokenizer.decode(ids).strip() for ids in example.texts] for example in chosen]
    documents = [document for texts in inputs for document in texts[1:2]]
    for texts, (_, labels) in zip(inputs[:COUNT], chosen, strict=False):
        if labels and isinstance(found := model.predict([texts])[0], list):
            text, guess = " ".join(texts), " ".join(word.label for word in found)
        elif labels:
            text, guess = " | ".join(texts), f"{found.score:.2f}" if found.label is None else found.label
        elif not (wanted and wanted.ranked):
            text, guess = texts[0], model.generate(texts[0])
        elif model.labels:
            text, guess = texts[0], documents[model.rerank(texts[0], documents)[0].index]
        else:
            text, guess = texts[0], documents[np.argmax(model.embed(documents) @ model.embed(texts[0]))]
        yield {"text": text, "answer": " ".join(labels) or texts[1], "guesses": [guess]}
