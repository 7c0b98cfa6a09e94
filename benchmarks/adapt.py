"""Continues a small BERT on SciFact's abstracts, and measures what that adds to the same fine-tuning.

    python benchmarks/adapt.py DATA OUT [--ways passages added_tokens masking] [--seeds 3]

DATA holds scifact/. Each way of continuing runs once, and sees no query or judgment. Each model is then fine-tuned on
the training queries, at the learning rate that is best for the model that was not continued.
"""

import argparse
from pathlib import Path

from jax_mlm import prepare, train
from jax_mlm.runs.checkpoints import read_progress
from jax_mlm.runs.run_dir import RunDir

from downstream import best_rate, described, gain, scifact, with_seeds

START = {"init_from": "google/bert_uncased_L-2_H-128_A-2"}
CONTINUING = {"data.field": "text", "data.length": 128, "evaluation.rows": 256}
CONTINUING |= {"train.steps": 1000, "optimizer.learning_rate": 5e-4}
WAYS = {
    "passages": ("embed", {}),
    "added_tokens": ("embed", {"data.add_tokens": 2000}),
    "masking": ("continue", {"train.batch_size": 16}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--ways", nargs="+", choices=list(WAYS), default=list(WAYS))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    task, text = scifact(args.data, args.out), START | {"data.train": args.data / "scifact/corpus.jsonl"}
    before, after = (
        prepare("continue", text | {"data.holdout": 0.1} | more)["validation"]["tokens"]
        for more in ({}, WAYS["added_tokens"][1])
    )
    print(f"With the added tokens, a held-out tenth of the abstracts takes {1 - after / before:.1%} fewer tokens.")

    rate = best_rate(START, task, args.out / "start", 5e-4)
    baseline = with_seeds(START, task, rate, args.seeds, args.out / "start")
    print(f"Not continued: {described(baseline)} at {rate:g}", flush=True)
    for way in args.ways:
        config, own = WAYS[way]
        run = train(config, text | CONTINUING | own | {"run_dir": args.out / way / "continued"})
        minutes = read_progress(RunDir(run).checkpoints).seconds / 60
        found = with_seeds({"init_from": run.folder}, task, rate, args.seeds, args.out / way)
        print(f"{way}, {minutes:.0f} minutes: {described(found)}, gain {gain(found, baseline)}", flush=True)


if __name__ == "__main__":
    main()
