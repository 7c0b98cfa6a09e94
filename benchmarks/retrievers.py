"""SPLADE, late interaction and Matryoshka against a dense model, from one start on SciFact's training pairs.

    python benchmarks/retrievers.py DATA OUT

The dense models get 14 epochs, which takes about as long as SPLADE's 3. All settings were chosen on
a part of the training queries. The scores are nDCG@10 on the test queries.
"""

import argparse
import time
from pathlib import Path

from jax_mlm import train

from downstream import gain, points, score

START = "google/bert_uncased_L-2_H-128_A-2"
DENSE = {"train.epochs": 14, "optimizer.base_rate": 1.5e-4}
RUNS = {
    "dense": ("embed", DENSE),
    "colbert": ("colbert", {}),
    "splade": ("splade", {}),
    "matryoshka": ("embed", DENSE | {"objective.matryoshka": [32, 64]}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    data, found = args.data / "scifact", {}
    for name, (config, own) in RUNS.items():
        start, shared = time.perf_counter(), {"init_from": START, "data.train": data, "data.holdout": 0}
        run = train(config, shared | own | {"run_dir": args.out / name}).folder
        seconds, found[name] = time.perf_counter() - start, points(run, f"{data}@test", args.out / f"{name}.npy")
        over = gain(found[name][None], found["dense"][None])
        line = f"{name}: {seconds:.0f} s, {score(found[name]):.1f}, which is {over} over the dense model"
        if config == "embed":
            quarter = score(points(run, f"{data}@test", args.out / f"{name}32.npy", truncate_dim=32))
            line += f". A quarter of the width scores {quarter:.1f}, which is {quarter / score(found[name]):.1%}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
