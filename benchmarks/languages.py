"""How often each mode of `search` puts the right document first, in the seven languages of Parallel UD.

    python benchmarks/languages.py DATA OUT

The queries are phrases of four words and single words, drawn from the documents. A hit is right if it is in a document
that has the query. BM25's figure is the best of no stemmer, English's, and the language's own.
"""

import argparse
import contextlib
import gzip
import io
import json
import random
from pathlib import Path

from jax_mlm import build_index
from jax_mlm.search.index import Index
from jax_mlm.text.words import word_spans

STEMMERS = {"ar": "arabic", "de": "german", "hi": "hindi", "ko": "none", "ru": "russian", "th": "none", "zh": "none"}


def drawn(texts: list[str], words: int, count: int, draws: random.Random) -> list[str]:
    """Runs of so many words, each of which at most three documents have."""
    queries = list[str]()
    while len(queries) < count:
        text = draws.choice(texts)
        spans = [span for span in word_spans(text) if text[span[0]].isalnum()]
        first = draws.randrange(max(len(spans) - words, 1))
        query = text[spans[first][0] : spans[min(first + words, len(spans)) - 1][1]]
        if sum(query in own for own in texts) <= 3:
            queries.append(query)
    return queries


def found_first(index: Index, queries: list[str], texts: list[str], mode: str | None = None) -> int:
    with contextlib.redirect_stderr(io.StringIO()):  # Each query in a script that the model cannot read gets a note.
        hits = [index.search(query, 1, mode=mode) for query in queries]
    return sum(
        query in texts[int(hit.record or 0) - 1] for query, own in zip(queries, hits, strict=True) for hit in own
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--languages", nargs="+", default=list(STEMMERS))
    parser.add_argument("--queries", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for code in args.languages:
        source = args.data / f"multilingual_pud/{code}.jsonl.gz"
        texts = [json.loads(line)["text"] for line in gzip.decompress(source.read_bytes()).splitlines()]
        default = build_index(args.model, source, args.out / code)
        languages = sorted({STEMMERS[code], "english", "none"})
        keywords = [build_index("bm25", source, args.out / f"{code}-{name}", language=name) for name in languages]
        for kind, words in (("phrases", 4), ("words", 1)):
            queries = drawn(texts, words, args.queries, random.Random(args.seed))
            ours, best = found_first(default, queries, texts), max(found_first(x, queries, texts) for x in keywords)
            print(f"{code} {kind}: the default finds {ours}, and BM25 {best} of {len(queries)}: {ours / best:.1%}")


if __name__ == "__main__":
    main()
