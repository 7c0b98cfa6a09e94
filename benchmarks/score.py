"""Pseudo-log-likelihoods: `model.score` beside a plain loop over transformers, on BLiMP's sentences and on abstracts.

    python benchmarks/score.py DATA MODEL...

The loop takes each text's masked copies in batches of about 2,048 tokens. Both sides run in float32, and each has
scored one word before its clock starts. Ours is timed twice, because its first call compiles.
"""

import gzip
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from harness import parser_for, use_cpu

BATCH_TOKENS = 2048


def plain_loop(model: Any, tokenizer: Any, text: str) -> float:
    import torch

    encoding = tokenizer(text)
    ids = torch.tensor(encoding.input_ids)
    words = torch.tensor([-1 if word is None else word for word in encoding.word_ids()])
    places = torch.nonzero(words >= 0)[:, 0]
    total = 0.0
    for batch in places.split(max(BATCH_TOKENS // len(ids), 1)):
        is_masked = (words == words[batch, None]) & (torch.arange(len(ids)) >= batch[:, None])
        with torch.inference_mode():
            logits = model(torch.where(is_masked, tokenizer.mask_token_id, ids)).logits
        rows = torch.arange(len(batch))
        total += logits[rows, batch].log_softmax(-1)[rows, ids[batch]].double().sum().item()
    return total


def read_texts(data: Path, sentences: int, abstracts: int) -> dict[str, list[str]]:
    """Evenly spaced ones."""
    with gzip.open(data / "blimp/test.jsonl.gz", "rt") as file:
        good = [json.loads(line)["sentence_good"] for line in file]
    papers = [json.loads(line)["text"] for line in (data / "cranfield/corpus.jsonl").read_text().splitlines()]
    return {
        "sentences": good[:: len(good) // sentences][:sentences],
        "abstracts": papers[:: len(papers) // abstracts][:abstracts],
    }


def timed(function: Callable[[Any], Any], argument: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(argument), time.perf_counter() - start


def race(name: str, texts_by_kind: dict[str, list[str]]) -> None:
    import transformers

    import jax_mlm

    ours = jax_mlm.load(name)
    model = transformers.AutoModelForMaskedLM.from_pretrained(name)
    theirs = partial(plain_loop, model, transformers.AutoTokenizer.from_pretrained(name))
    ours.score("The")
    theirs("The")
    for kind, texts in texts_by_kind.items():
        _, first = timed(ours.score, texts)
        expected, peer = timed(list, map(theirs, texts))
        found, second = timed(ours.score, texts)
        difference = np.abs(np.array([scored.log_likelihood for scored in found]) - expected).max()
        tokens = sum(len(scored.tokens) for scored in found)
        times = f"{first:.1f} s and then {second:.1f} s, against {peer:.1f} s"
        ratios = f"{peer / first:.2f} and {peer / second:.2f} times as fast"
        print(
            f"{name}, {len(texts)} {kind} of {tokens:,} tokens: {times}: {ratios}; they differ by {difference:.1e}",
            flush=True,
        )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--sentences", type=int, default=200)
    parser.add_argument("--abstracts", type=int, default=2)
    args = parser.parse_args()
    use_cpu()
    for name in args.models:
        race(name, read_texts(args.data, args.sentences, args.abstracts))


if __name__ == "__main__":
    main()
