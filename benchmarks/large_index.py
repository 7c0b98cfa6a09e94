"""An index of a million passages: the memory that building takes, a query's time, and the recall of exact search.

    python benchmarks/large_index.py DATA OUT [--passages 1000000]

A passage is a window of 40 words from DATA/wikipedia_en, and the queries are SciFact's. Embedding a million passages
takes a CPU many hours, so a passage's vector is the sum of all-MiniLM-L6-v2's vectors for its words, and its tokens'
signs are random. All else is what `jax-mlm index` and `search` do, and the model itself embeds the queries.
"""

import argparse
import gzip
import json
import multiprocessing
import resource
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from jax_mlm import load, open_index
from jax_mlm.inference.model import Model
from jax_mlm.search import indexing, part_writer
from jax_mlm.search.scores import unit
from jax_mlm.search.vectors import Vector
from jax_mlm.utils import Silent

MODEL, WORDS, STRIDE, VOCABULARY, QUERIES = "sentence-transformers/all-MiniLM-L6-v2", 40, 8, 20_000, 200


def write_corpus(data: Path, out: Path, sizes: list[int]) -> None:
    with gzip.open(data / "wikipedia_en/train.jsonl.gz", "rt") as file:
        articles = [json.loads(line)["text"].lower().split() for line in file]
    for size in sizes:
        windows = (" ".join(words[at : at + WORDS]) for words in articles for at in range(0, len(words), STRIDE))
        with open(out / f"{size}.jsonl", "w") as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in islice(windows, size))
    words, counts = zip(*Counter(word for own in articles for word in own).most_common(VOCABULARY), strict=True)
    weights = np.log(sum(counts) / np.array(counts, np.float32))[:, None]
    np.savez(out / "words.npz", words=words, vectors=weights * load(MODEL).embed(words))


def build(out: Path, size: int) -> str:
    stored = np.load(out / "words.npz")
    numbers, table = {str(word): n for n, word in enumerate(stored["words"])}, stored["vectors"]

    def summed(model: Model, texts: list[str], with_tokens: bool) -> list[Vector]:
        places = [(row, numbers.get(word, 0)) for row, text in enumerate(texts) for word in text.split()]
        counts = sparse.csr_array((np.ones(len(places), np.float32), np.array(places).T), (len(texts), len(table)))
        vectors = []
        for values, ids in zip(unit(counts @ table), model.pretrained.tokenizer.encode(texts), strict=True):
            tokens = np.unique([*ids, *model.pretrained.tokenizer.vocabulary.prefix]).astype(np.uint32)
            vectors.append(Vector(values.astype(np.float32), tokens=tokens, signs=signs[tokens]))
        return vectors

    signs = np.random.default_rng(0).integers(256, size=(1 << 15, table.shape[1] // 8), dtype=np.uint8)
    part_writer.passage_vectors = summed
    start = time.perf_counter()
    folder = out / f"index{size}"
    done = indexing.update_index(indexing.IndexSettings(MODEL, str(out / f"{size}.jsonl")), str(folder), Silent())
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    disk, codes = (sum(path.stat().st_size for path in folder.glob(f"parts/*{end}")) / 1e6 for end in ("", ".faiss"))
    sizes = f"{peak:,.0f} MB of memory, and {disk:,.0f} MB on disk, of which {codes:.0f} MB are codes"
    return f"{done.passages:,} passages: {seconds:.0f} s, {sizes}"


def in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--passages", type=int, default=1_000_000)
    args = parser.parse_args()
    sizes = [args.passages // 10, args.passages]
    if not args.out.exists():  # A second call only times the queries.
        args.out.mkdir(parents=True)
        in_a_new_process(write_corpus, args.data, args.out, sizes)
        for size in sizes:
            print(in_a_new_process(build, args.out, size), flush=True)

    with open(args.data / "scifact/queries.jsonl") as file:
        queries = [json.loads(line)["text"] for line in islice(file, QUERIES)]
    index = open_index(args.out / f"index{args.passages}")
    for mode in ("dense", "bm25", "hybrid"):
        for _ in range(2):  # The first pass compiles the model for each length, and pages the index in.
            times = []
            for query in queries:
                start = time.perf_counter()
                index.search(query, mode=mode)
                times.append(1e3 * (time.perf_counter() - start))
        print(f"{mode}: a median of {np.median(times):.0f} ms, and {np.quantile(times, 0.95):.0f} ms for 95%")
    vectors = unit(load(MODEL).embed(queries))
    best = np.concatenate([np.partition(vectors @ part.vectors.T, -10)[:, -10:] for part in index._parts], 1)
    tenth = np.sort(best)[:, -10] - 1e-6
    found = np.array([[hit.score for hit in index.search(query, mode="dense")] for query in queries])
    print(f"Of exact search's top ten, dense search finds {(found >= tenth[:, None]).mean():.3f}")


if __name__ == "__main__":
    main()
