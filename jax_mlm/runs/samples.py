"""A run's predictions for a few held-out texts, to show what it has learned."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_mlm.data.cache import Cache
from jax_mlm.data.corpus import Corpus
from jax_mlm.data.readers.passages import sentences_of
from jax_mlm.data.rows import Shelved
from jax_mlm.monitor import Silent
from jax_mlm.runs.filling import visible
from jax_mlm.runs.folder import RunFolder
from jax_mlm.runs.loading import load
from jax_mlm.runs.model import Model, counting_cuts
from jax_mlm.storage import as_path

DOCUMENTS, COUNT, CANDIDATES = 200, 5, 20
Shown = dict[str, Any]


def held_out_examples(folder: RunFolder) -> list[Shown]:
    """Each has a `text`, the right `answer` and the model's `guesses`. There are none once the cache is gone."""
    config, caches = folder.config, [Cache.open(as_path(source["cache"])) for source in folder.record["sources"]]
    kept = [cache for cache in caches if cache]
    blocks = Corpus(config.data, kept).validation_blocks if len(kept) == len(caches) else []
    if not blocks or not folder.started or config.objective.kind == "next_token":
        return []
    model, random = load(folder.path), np.random.default_rng(0)
    with counting_cuts(model, Silent()):
        return list((_answers if config.is_task else _filled)(model, folder, blocks[0], random))[:COUNT]


def _filled(model: Model, folder: RunFolder, shelved: Shelved, random: np.random.Generator) -> Iterator[Shown]:
    """Short sentences, each with one word masked at random."""
    tokens, lengths, _ = shelved[0].read(shelved[1])
    texts = [folder.tokenizer.decode(ids[:2000]) for ids in np.split(tokens, np.cumsum(lengths)[:-1])[:DOCUMENTS]]
    lines = [line for text in texts for line in text.splitlines()]
    sentences = [s for line in lines for s in sentences_of(line) if 30 <= len(s) <= 100]
    plain = [s for s in dict.fromkeys(sentences) if s.isprintable() and not re.search(r"[\[<>]", s)]
    for text in (plain[i] for i in random.permutation(len(plain))[: 4 * COUNT]):
        encoding = model.tokenizer.encode(text, add_special_tokens=False)
        spans = [(start + text[start:end].startswith(" "), end) for start, end in encoding.offsets]
        whole = [
            (a, b)
            for a, b in spans
            if text[a:b].isalpha() and not re.search(r"[\w'’]", text[a - 1 : a] + text[b : b + 1], re.ASCII)
        ]
        if whole and len(encoding) + 4 <= folder.config.data.length:
            start, end = whole[random.integers(len(whole))]
            masked = f"{text[:start]}[MASK]{text[end:]}"
            guesses = [visible(candidate.text) for candidate in model.fill(masked, 3)[0]]
            yield {"text": masked, "answer": text[start:end], "guesses": guesses}


def _answers(model: Model, folder: RunFolder, shelved: Shelved, random: np.random.Generator) -> Iterator[Shown]:
    """A task's examples. A query picks from the documents of `CANDIDATES` examples."""
    stored, kind = shelved[0].read_examples(shelved[1]), folder.config.objective.kind
    chosen = [stored[number] for number in random.permutation(len(stored))[:CANDIDATES]]
    inputs = [[folder.tokenizer.decode(ids).strip() for ids in example.texts] for example in chosen]
    documents = [document for texts in inputs for document in texts[1:2]]
    for texts, (_, labels) in zip(inputs[:COUNT], chosen, strict=False):
        text, answer = texts[0], " ".join(labels) or texts[1]
        if kind == "tag":
            text, guess = " ".join(texts), " ".join(word.label for word in model.predict([texts])[0])
        elif labels:
            [found] = model.predict([texts])
            text, guess = " | ".join(texts), f"{found.score:.2f}" if found.label is None else found.label
        elif kind == "seq2seq":
            guess = model.generate(text)
        elif kind == "embed":
            guess = documents[np.argmax(model.embed(documents) @ model.embed(text))]
        else:
            guess = documents[model.rerank(text, documents)[0].index]
        yield {"text": text, "answer": answer, "guesses": [guess]}
