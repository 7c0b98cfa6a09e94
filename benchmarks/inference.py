"""Each inference call beside its peer, on one input and on many.

    python benchmarks/inference.py DATA [CALL ...] [--count 1000] [--dtype float32] [--rounds 1]

DATA holds the folders stsb, scifact, banking77 and wnut17. Every text is distinct, since we would run equal ones once.
The many inputs are timed after a first call on others, and that first call is timed with its compilation.
The peers are sentence-transformers and transformers, with batches of 32 texts of similar lengths.
"""

import csv
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from harness import Figures, compare, median_seconds, parser_for, seconds_of

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
MODELS = {
    "embed": MINI_LM,
    "embed-abstracts": MINI_LM,
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "predict": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "entities": "dslim/bert-base-NER",
    "fill": "distilbert/distilbert-base-uncased",
    "generate": "google-t5/t5-small",
}
QUERY, BATCH, FIRST_CALL, MAX_TOKENS = "Does aspirin lower the risk of a second stroke?", 32, 64, 64
Call = Callable[[list[str]], Any]


def texts_for(call: str, data: Path) -> list[str]:
    def column(name: str) -> list[str]:
        with open(data / name, newline="", encoding="utf-8") as file:
            return [row[0] for row in csv.reader(file)][1:]

    if call in ("embed-abstracts", "rerank"):
        with open(data / "scifact/corpus.jsonl", encoding="utf-8") as file:
            texts = [f"{record['title']} {record['text']}" for record in map(json.loads, file)]
        return texts if call == "embed-abstracts" else [text[:500] for text in texts]
    if call == "entities":
        blocks = (data / "wnut17/emerging.test.annotated").read_text(encoding="utf-8").strip().split("\n\n")
        return [" ".join(line.split("\t")[0] for line in block.splitlines()) for block in blocks]
    if call == "fill":
        words = [text.split() for text in column("banking77/test.csv")]
        return [" ".join([*own[: len(own) // 2], "[MASK]", *own[len(own) // 2 + 1 :]]) for own in words]
    if call == "predict":
        return column("banking77/test.csv")
    prefix = "translate English to German: " if call == "generate" else ""
    return [prefix + text for text in column("stsb/stsb-en-test.csv")]


def ours(call: str, dtype: str) -> Call:
    import warnings

    import jax_mlm

    warnings.simplefilter("ignore", jax_mlm.TruncationWarning)
    model = jax_mlm.load(MODELS[call], dtype=dtype)
    return partial(model.rerank, QUERY) if call == "rerank" else getattr(model, call.partition("-")[0])


def theirs(call: str, dtype: str) -> Call:
    import transformers as hf
    from sentence_transformers import CrossEncoder, SentenceTransformer

    name, options = MODELS[call], {"device": "cpu", "model_kwargs": {"dtype": dtype}}
    if call.startswith("embed"):
        return partial(SentenceTransformer(name, **options).encode, batch_size=BATCH)
    if call == "rerank":
        return partial(CrossEncoder(name, **options).rank, QUERY, batch_size=BATCH)
    if call == "generate":
        model = hf.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=dtype)
        tokenizer = hf.AutoTokenizer.from_pretrained(name)

        def generate(texts: list[str]) -> None:
            texts = sorted(texts, key=len)
            for start in range(0, len(texts), BATCH):
                inputs = tokenizer(texts[start : start + BATCH], padding=True, return_tensors="pt")
                tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=MAX_TOKENS), skip_special_tokens=True)

        return generate
    task = {"predict": "text-classification", "entities": "ner", "fill": "fill-mask"}[call]
    pipeline = hf.pipeline(task, name, **options, **({"aggregation_strategy": "first"} if task == "ner" else {}))
    return lambda texts: pipeline(sorted(texts, key=len), batch_size=BATCH)


def timed(side: Callable[[str, str], Call], args: Any) -> Figures:
    figures = {}
    for name in args.calls or MODELS:
        call, texts = side(name, args.dtype), list(dict.fromkeys(texts_for(name, args.data)))
        many, others = texts[: args.count], texts[-FIRST_CALL:]
        figures[f"{name}, a first call on {FIRST_CALL}, texts/s"] = FIRST_CALL / seconds_of(partial(call, others))
        figures[f"{name}, {len(many):,} texts, texts/s"] = len(many) / seconds_of(partial(call, many))
        figures[f"{name}, one text, calls/s"] = 1 / median_seconds(partial(call, texts[:1]), 1)
    return figures


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("calls", nargs="*", metavar="CALL", help=f"some of {', '.join(MODELS)} (default: all)")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="for both sides")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    compare(args, {"jax_mlm": partial(timed, ours, args), "peer": partial(timed, theirs, args)}, args.rounds)
