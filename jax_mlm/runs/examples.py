"""Filled masks on held-out sentences, to show what a run has learned."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_mlm.runs.job import Job
from jax_mlm.runs.loading import load

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n")
DOCUMENTS = 200


def held_out_examples(job: Job, count: int = 5) -> list[dict[str, Any]]:
    """Each has the `text` with one word masked at random, the `answer`, and the model's `guesses`."""
    if job.config.is_task or job.config.model.causal or not job.corpus.validation_blocks:
        return []
    model, random, examples = load(job.config.run_dir), np.random.default_rng(0), []
    for text in _sentences(job, random):
        encoding = model.tokenizer.encode(text, add_special_tokens=False)
        spans = [(start + text[start:end].startswith(" "), end) for start, end in encoding.offsets]
        whole = [
            (a, b)
            for a, b in spans
            if text[a:b].isalpha() and not re.search(r"\w", text[a - 1 : a] + text[b : b + 1], re.ASCII)
        ]
        if whole and len(encoding) + 4 <= job.config.data.length:
            start, end = whole[random.integers(len(whole))]
            masked = f"{text[:start]}[MASK]{text[end:]}"
            examples.append(
                {"text": masked, "answer": text[start:end], "guesses": [c.text for c in model.fill(masked, 3)[0]]}
            )
        if len(examples) == count:
            break
    return examples


def _sentences(job: Job, random: np.random.Generator) -> Iterator[str]:
    """Short held-out sentences, in a random order."""
    cache, block = job.corpus.validation_blocks[0]
    tokens, lengths, _ = cache.read(block)
    documents = np.split(tokens, np.cumsum(lengths)[:-1])[:DOCUMENTS]
    texts = [job.tokenizer.decode(document[:2000]) for document in documents]
    sentences = [s.strip() for text in texts for s in _SENTENCE_END.split(text) if 30 <= len(s) <= 100]
    plain = [s for s in dict.fromkeys(sentences) if s.isprintable() and not re.search(r"[\[<>]", s)]
    return (plain[i] for i in random.permutation(len(plain)))
