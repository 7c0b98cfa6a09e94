"""Embedding with all-MiniLM-L6-v2, beside sentence-transformers in float32 and in bfloat16.

    python benchmarks/embedding.py stsb-en-test.csv scifact/corpus.jsonl

Our side has `dtype="auto"`. Every text is distinct, since we would run equal ones once. Each kind of input is run
twice and the second pass is timed, so compilation is left out of all figures but the one that names it.
"""

import csv
import json
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from harness import Figures, compare, median_seconds, parser_for, seconds_of

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUERY, ABSTRACTS = "Does aspirin lower the risk of a second stroke?", 256


def passes(embed: Callable[[Any], Any], pairs_file: str, corpus_file: str) -> Figures:
    with open(pairs_file, newline="", encoding="utf-8") as file:
        pairs = list(csv.reader(file))
    with open(corpus_file, encoding="utf-8") as file:
        abstracts = [f"{record['title']} {record['text']}" for record in map(json.loads, islice(file, ABSTRACTS))]
    sentences, vectors = list(dict.fromkeys(text for pair in pairs for text in pair[:2])), {}
    first_pass = seconds_of(lambda: vectors.update(zip(sentences, embed(sentences), strict=True)))
    cosines = [vectors[a] @ vectors[b] / np.linalg.norm(vectors[a]) / np.linalg.norm(vectors[b]) for a, b, _ in pairs]
    return {
        "sentences/s with compilation": len(sentences) / first_pass,
        "sentences/s": len(sentences) / seconds_of(lambda: embed(sentences)),
        "abstracts/s": len(abstracts) / median_seconds(lambda: embed(abstracts), 0, warm_up=1, least=1),
        "one query, ms": 1e3 * median_seconds(lambda: embed(QUERY), 2),
        "STS-B Spearman": float(spearmanr(cosines, [float(score) for *_, score in pairs]).statistic),
    }


def ours(*files: str) -> Figures:
    from jax_mlm import load

    return passes(load(MODEL, dtype="auto").embed, *files)


def theirs(dtype: str, *files: str) -> Figures:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MODEL, device="cpu", model_kwargs={"dtype": dtype})
    return passes(partial(model.encode, batch_size=32), *files)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("files", nargs=2, metavar="FILE", help="STS-B's pairs, and a BEIR corpus")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--float32-only", action="store_true", help="spares a CPU without bfloat16 the slow side")
    args = parser.parse_args()
    dtypes = ["float32"] if args.float32_only else ["float32", "bfloat16"]
    peers = {f"sentence-transformers {dtype}": partial(theirs, dtype, *args.files) for dtype in dtypes}
    compare(args, {"jax_mlm": partial(ours, *args.files)} | peers, args.rounds)
