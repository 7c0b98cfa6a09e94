"""Checks what a caller gives to a model's methods."""

from collections.abc import Iterable, Mapping
from typing import Any

from jax_mlm.text.examples import SURROGATE
from jax_mlm.text.words import tagged_word_spans
from jax_mlm.utils import require


def as_words(sentence: str | Iterable[str]) -> list[str]:
    """A list is taken as the words, and a string is split at spaces and punctuation."""
    if not isinstance(sentence, str):
        return as_strings(sentence)
    [text] = as_strings(sentence)
    return [text[start:end] for start, end in tagged_word_spans(text)]


def as_list(inputs: str | Iterable[Any]) -> list[Any]:
    # Iterating over a dictionary or a pandas frame would give the names of its columns, and those are strings too.
    is_table = isinstance(inputs, Mapping) or hasattr(inputs, "columns")
    require(not is_table, f"give the texts alone, as in list(table['text']), and not a {type(inputs).__name__}")
    return [inputs] if isinstance(inputs, str) else list(inputs)


def as_strings(texts: str | Iterable[str]) -> list[str]:
    """One text or several as a list, checked to be strings that a tokenizer can read."""
    texts = as_list(texts)
    for number, text in enumerate(texts):
        require(isinstance(text, str), f"text {number} is {type(text).__name__}, not a string")
        require(not SURROGATE.search(text), f"text {number} is not valid Unicode; check that the terminal uses UTF-8")
    return texts


def as_pairs(questions: str | Iterable[str], contexts: str | Iterable[str]) -> tuple[list[str], list[str]]:
    """Two lists of one length. A single string goes with each text of the other side."""
    first = as_strings(questions)
    second = as_strings(contexts)
    if isinstance(questions, str):
        first *= len(second)
    elif isinstance(contexts, str):
        second *= len(first)
    require(len(first) == len(second), f"there are {len(first):,} questions, but {len(second):,} contexts")
    return first, second
