"""Embedding STS-B's sentences with all-MiniLM-L6-v2, beside sentence-transformers.

    python benchmarks/embedding.py stsb-en-test.csv

The first pass includes our compilation, and the second does not.
"""

import csv
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from harness import Figures, compare, parser_for

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def passes(embed: Callable[[list[str]], Any], path: str) -> Figures:
    with open(path, newline="", encoding="utf-8") as file:
        texts, figures = [text for row in csv.reader(file) for text in row[:2]], {}
    for name in ("first", "second"):
        start = time.perf_counter()
        assert len(embed(texts)) == len(texts)
        figures[f"sentences/s, {name} pass"] = len(texts) / (time.perf_counter() - start)
    return figures


def ours(path: str) -> Figures:
    from jax_mlm import load

    return passes(load(MODEL).embed, path)


def theirs(path: str) -> Figures:
    from sentence_transformers import SentenceTransformer

    return passes(partial(SentenceTransformer(MODEL).encode, batch_size=64), path)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("csv")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    compare(args, {"jax_mlm": partial(ours, args.csv), "sentence-transformers": partial(theirs, args.csv)}, args.rounds)
