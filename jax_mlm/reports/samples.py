"""A run's predictions for a few held-out texts, to show what it has learned."""

import re
import textwrap
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import regex

from jax_mlm.data import CachedBlock
from jax_mlm.inference.generate import visible
from jax_mlm.inference.load import read_model
from jax_mlm.inference.model import Model, reporting_truncation
from jax_mlm.runs import RunDir
from jax_mlm.search.scores import similarities
from jax_mlm.text.words import sentences_of, word_spans
from jax_mlm.utils import Monitor, Silent

SAMPLES = 5
GUESSES = 3  # For a masked word.
CANDIDATES = 20  # A query picks from the documents of this many examples.
# Sentences are taken from the starts of a block's first documents.
DOCUMENTS = 200
DOCUMENT_TOKENS = 2000
SHORTEST_SENTENCE_BYTES = 30
LONGEST_SENTENCE_CHARACTERS = 100
SPECIAL_TOKENS = 4  # A row keeps room for so many.
BYTES_OF_A_CHARACTER = 4  # The most in UTF-8.
NO_ANSWER = "(no answer)"
_CONFUSING = re.compile(r"[\[<>\ufffd]")  # What looks like a mask or a special token, and a character that was cut.

Sample = dict[str, Any]
Span = tuple[int, int]  # The start and the end of some characters in a text.


def held_out_examples(folder: RunDir) -> list[Sample]:
    """Samples, each with a `text`, its `answer` and the model's `guesses`. There are none if the cache is gone."""
    config = folder.config
    block = _first_held_out_block(folder)
    if block is None or not folder.started:
        return []
    model = Model(read_model(str(folder.path), None, Monitor()), "float32")
    random = np.random.default_rng(0)
    with reporting_truncation(model, Silent()):
        if config.example_format:
            return _task_samples(model, folder, block, random)
        has_mask = config.model.decoder_layers or folder.tokenizer.vocabulary.mask is not None
        if not (model.pretrained.predicts_tokens and has_mask) or config.model.causal:
            return []
        return list(islice(_masked_samples(model, folder, block, random), SAMPLES))


def _first_held_out_block(folder: RunDir) -> CachedBlock | None:
    corpus = folder.cached_corpus()
    blocks = corpus.validation_blocks if corpus else []
    return blocks[0] if blocks else None


def _masked_samples(model: Model, folder: RunDir, block: CachedBlock, random: np.random.Generator) -> Iterator[Sample]:
    """Short sentences, each with one word masked at random."""
    sentences = _plain_sentences(folder, block)
    room = folder.config.data.length - SPECIAL_TOKENS
    for number in random.permutation(len(sentences))[: 4 * SAMPLES]:  # Some of them have no word to mask.
        text = sentences[number]
        token_spans = model.tokenizer.encode(text, add_special_tokens=False).offsets
        if len(token_spans) > room:
            text = text[: token_spans[room][0]]
            # The last few tokens may be bytes of the character at which the text was cut.
            token_spans = token_spans[: max(room - BYTES_OF_A_CHARACTER, 0)]
        spans = _maskable_spans(text, token_spans)
        if not spans:
            continue
        start, end = spans[random.integers(len(spans))]
        masked = f"{text[:start]}[MASK]{text[end:]}"
        [candidates] = model.fill(masked, GUESSES)
        guesses = [visible(candidate.text) for candidate in candidates]
        yield {"text": masked, "answer": text[start:end], "guesses": guesses}


def _plain_sentences(folder: RunDir, block: CachedBlock) -> list[str]:
    """Distinct sentences of the block that are easy to read in a terminal. A long one is cut after a word."""
    cache, name = block
    sentences = []
    for ids in cache.read(name).documents()[:DOCUMENTS]:
        for line in folder.tokenizer.decode(ids[:DOCUMENT_TOKENS]).splitlines():
            sentences += [textwrap.wrap(sentence, LONGEST_SENTENCE_CHARACTERS)[0] for sentence in sentences_of(line)]
    return [sentence for sentence in dict.fromkeys(sentences) if _is_plain(sentence)]


def _is_plain(sentence: str) -> bool:
    if not sentence.isprintable() or _CONFUSING.search(sentence):
        return False
    return len(sentence.encode()) >= SHORTEST_SENTENCE_BYTES


def _maskable_spans(text: str, token_spans: list[Span]) -> list[Span]:
    """The spans of the tokens that are whole words. If there are none, those of any that hold whole letters."""
    of_letters = []
    for number, (start, end) in enumerate(token_spans):
        others = token_spans[:number] + token_spans[number + 1 :]
        if any(other_start < end and other_end > start for other_start, other_end in others):
            continue  # It shares a character's bytes with another token.
        if text[start:end].startswith(" "):
            start += 1
        if regex.fullmatch(r"\p{L}[\p{L}\p{M}]*", text[start:end]):
            of_letters.append((start, end))
    words = set(word_spans(text))
    whole_words = [span for span in of_letters if span in words]
    return whole_words or of_letters


def _task_samples(model: Model, folder: RunDir, block: CachedBlock, random: np.random.Generator) -> list[Sample]:
    """A fine-tuning task's examples, with the model's answers."""
    cache, name = block
    stored = cache.read_examples(name)
    examples = [stored[number] for number in random.permutation(len(stored))[:CANDIDATES]]
    inputs = [[folder.tokenizer.decode(ids).strip() for ids in example.texts] for example in examples]
    documents = [texts[1] for texts in inputs if len(texts) > 1]
    example_format = folder.config.example_format

    if example_format and example_format.answers:
        return [_answered(model, *texts) for texts in inputs[:SAMPLES]]

    samples = []
    for texts, example in zip(inputs[:SAMPLES], examples, strict=False):
        if example.labels:
            text, guess = _predicted_labels(model, texts)
        elif example_format and example_format.ranked:
            text = texts[0]
            guess = _best_document(model, text, documents)
        else:
            text = texts[0]
            guess = model.generate(text)
        answer = " ".join(example.labels) or texts[1]
        samples.append({"text": text, "answer": answer, "guesses": [guess]})
    return samples


def _answered(model: Model, context: str, question: str, answer: str = "", *_: str) -> Sample:
    guess = model.answer(question, context).text
    return {"text": question, "answer": answer or NO_ANSWER, "guesses": [guess or NO_ANSWER]}


def _predicted_labels(model: Model, texts: list[str]) -> tuple[str, str]:
    """An example as one text, and what a tagger or a classifier says of it."""
    [prediction] = model.predict([texts])
    if isinstance(prediction, list):  # The texts are the words of a sentence.
        return " ".join(texts), " ".join(word.label for word in prediction)
    guess = f"{prediction.score:.2f}" if prediction.label is None else prediction.label
    return " | ".join(texts), guess


def _best_document(model: Model, query: str, documents: list[str]) -> str:
    if model.labels:  # It is a reranker.
        return documents[model.rerank(query, documents)[0].index]
    scores = similarities(model.embed([query]), model.embed(documents), model.similarity)
    return documents[np.argmax(scores[0])]
