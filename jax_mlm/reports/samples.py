"""A run's predictions for a few held-out texts, to show what it has learned."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from jax_mlm.data import Cache, CachedBlock, Corpus, sentences_of
from jax_mlm.inference.generate import visible
from jax_mlm.inference.load import read_model
from jax_mlm.inference.model import Model, reporting_truncation
from jax_mlm.runs import RunDir
from jax_mlm.utils import Monitor, Silent
from jax_mlm.utils.storage import as_path

DOCUMENTS, COUNT, CANDIDATES = 200, 5, 20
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
    tokens, lengths, _ = cached[0].read(cached[1])
    texts = [folder.tokenizer.decode(ids[:2000]) for ids in np.split(tokens, np.cumsum(lengths)[:-1])[:DOCUMENTS]]
    lines = [line for text in texts for line in text.splitlines()]
    sentences = [s for line in lines for s in sentences_of(line) if 30 <= len(s) <= 100]
    plain = [s for s in dict.fromkeys(sentences) if s.isprintable() and not re.search(r"[\[<>]", s)]
    for text in (plain[i] for i in random.permutation(len(plain))[: 4 * COUNT]):
        encoding = model.tokenizer.encode(text, add_special_tokens=False)
        spans = [(start + text[start:end].startswith(" "), end) for start, end in encoding.offsets]
        words = [(a, b) for a, b in spans if text[a:b].isalpha()]
        whole = [(a, b) for a, b in words if not re.search(r"[\w'’]", text[a - 1 : a] + text[b : b + 1], re.ASCII)]
        if whole and len(encoding) + 4 <= folder.config.data.length:
            start, end = whole[random.integers(len(whole))]
            masked = f"{text[:start]}[MASK]{text[end:]}"
            guesses = [visible(candidate.text) for candidate in model.fill(masked, 3)[0]]
            yield {"text": masked, "answer": text[start:end], "guesses": guesses}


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
