"""`adapt` on three collections, which sees only their documents, and then nDCG@10 on their judged queries.

    python benchmarks/no_labels.py DATA OUT [--start MODEL] [--sets cranfield cisi scifact]

The same command goes on where it stopped.
"""

import argparse
import time
from pathlib import Path

from jax_mlm import train

from downstream import gain, points, score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--start", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--sets", nargs="+", default=["cranfield", "cisi", "scifact"])
    args = parser.parse_args()
    for name in args.sets:
        began, data = time.perf_counter(), args.data / name
        run = train("adapt", {"init_from": args.start, "data.train": data, "run_dir": args.out / name}).folder
        print(f"{name}: {(time.perf_counter() - began) / 60:.0f} minutes")
        keywords = points("bm25", str(data), args.out / f"{name}-bm25.npy")[None]
        print(f"    BM25: {score(keywords):.1f}")
        for mode in ("dense", "hybrid"):
            start, adapted = (
                points(model, str(data), args.out / f"{name}-{side}-{mode}.npy", **{"search.mode": mode})[None]
                for side, model in (("start", args.start), ("adapted", run))
            )
            print(f"    {mode}: {score(start):.1f}, {gain(start, keywords)} over BM25; adapting {gain(adapted, start)}")


if __name__ == "__main__":
    main()
