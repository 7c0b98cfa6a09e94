"""Embedding STS-B's sentences with all-MiniLM-L6-v2, beside sentence-transformers.

    python benchmarks/embedding.py stsb-en-test.csv

The first pass includes our compilation, and the second does not. We run equal texts once and the peer does not, so
the third pass has only the distinct ones.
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
    for name, given in (("first", texts), ("second", texts), ("third", list(dict.fromkeys(texts)))):
        start = time.perf_counter()
        assert len(embed(given)) == len(given)
        figures[f"sentences/s, {name} pass"] = len(given) / (time.perf_counter() - start)
    return figures


def ours(path: str) -> Figures:
    from jax_mlm import load

    return passes(load(MODEL).embed, path)


def theirs(path: str) -> Figures:
    from sentence_transformers import SentenceTransformer

    return passes(partial(SentenceTransformer(MODEL, device="cpu").encode, batch_size=64), path)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("csv")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    compare(args, {"jax_mlm": partial(ours, args.csv), "sentence-transformers": partial(theirs, args.csv)}, args.rounds)
