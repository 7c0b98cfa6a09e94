"""`adapt` on three collections, which sees only their documents, and then nDCG@10 on their judged queries.

    python benchmarks/no_labels.py DATA OUT [--start MODEL] [--sets cranfield cisi scifact]

Without --start, it adapts from the documents alone. The same command goes on where it stopped.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from jax_mlm import train

from downstream import gain, points, score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--start")
    parser.add_argument("--sets", nargs="+", default=["cranfield", "cisi", "scifact"])
    args = parser.parse_args()
    for name in args.sets:
        began, data = time.perf_counter(), args.data / name
        run = train("adapt", {"init_from": args.start, "data.train": data, "run_dir": args.out / name}).folder
        print(f"{name}: {(time.perf_counter() - began) / 60:.0f} minutes")
        sides = {
            "BM25": ("bm25", "dense"),
            "start": (args.start, "dense"),
            "adapted": (run, "dense"),
            "hybrid": (run, "hybrid"),
        }
        found: dict[str, np.ndarray] = {}
        for side, (model, mode) in sides.items():
            if model:
                found[side] = points(model, str(data), args.out / f"{name}-{side}.npy", **{"search.mode": mode})[None]
                others = [other for other in ("BM25", "start") if other in found and other != side]
                gains = "".join(f", {gain(found[side], found[other])} over {other}" for other in others)
                print(f"    {side}: {score(found[side]):.1f}{gains}", flush=True)


if __name__ == "__main__":
    main()
