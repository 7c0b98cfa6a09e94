"""Distils all-MiniLM-L6-v2 without labels, and compares the student's scores and speed with the teacher's.

    python benchmarks/shrink.py DATA OUT [--steps 1000]

DATA holds scifact/ and stsb/. The student reads SciFact's abstracts and the sentences of STS-B's training set. It sees
no score, query or judgment.
"""

import argparse
import time
import warnings
from itertools import islice
from pathlib import Path

from jax_mlm import load, train
from jax_mlm.data import Beir, Source
from jax_mlm.evaluation.compare import compare_models
from jax_mlm.utils import Monitor

from harness import median_seconds

TEACHER = "sentence-transformers/all-MiniLM-L6-v2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    args, start = parser.parse_args(), time.monotonic()
    warnings.filterwarnings("ignore", ".*cut off")
    sources = [
        {"path": args.data / "scifact/corpus.jsonl", "weight": 2},
        {"path": args.data / "stsb/stsb-en-train.csv", "weight": 1},
    ]
    # On a CPU, small steps waste the least: a step runs only the rows that it fills.
    steps = {"train.steps": args.steps, "train.batch_size": 9, "train.device_tokens": 256, "evaluation.rows": 32}
    student = train("distill", {"objective.teacher": TEACHER, "data.train": sources, "run_dir": args.out} | steps)
    print(f"Trained on {student.metrics['tokens']:,} tokens in {(time.monotonic() - start) / 60:.1f} minutes.")

    beir = Beir.find(str(args.data / "scifact"), Source("unused"), ("train",))
    texts = {"claims": list(beir.queries.values())[:400], "abstracts": [x for _, x in islice(beir.documents(), 48)]}
    models = load(TEACHER), load(student)
    for name, own in texts.items():
        rounds = [[median_seconds(lambda m=model, x=own: m.embed(x), 0, 1, 1) for model in models] for _ in range(3)]
        print(f"On {name}, the student is", ", ".join(f"{a / b:.2f}" for a, b in rounds), "times as fast.")

    for name in ("stsb/stsb-en-test.csv", "scifact"):
        found = compare_models(
            [student.folder, TEACHER], [None, None], {"data.validation": args.data / name, "max_length": 256}, Monitor()
        )
        kept = [1 - found[key] / found["b"] for key in ("difference", "high", "low")]
        print(
            "{}: teacher {b:.4f}, student {a:.4f}, {:.1%} ({:.1%} to {:.1%})".format(name, *kept, **found), flush=True
        )


if __name__ == "__main__":
    main()
