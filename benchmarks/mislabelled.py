"""Changes a tenth of Banking77's training labels at random, trains on the defaults, and asks `evaluate` for them.

python benchmarks/mislabelled.py DATA MODEL [DRAW]
"""

import random
import sys
import tempfile
from pathlib import Path

from labelled import banking77

import jax_mlm


def main(data: str, model: str, draw: str = "0") -> None:
    rows = banking77(Path(data), "test").pool
    labels = sorted({row["label"] for row in rows})
    draws = random.Random(int(draw))
    changed = set(draws.sample(range(len(rows)), len(rows) // 10))
    for number in sorted(changed):
        rows[number]["label"] = draws.choice([label for label in labels if label != rows[number]["label"]])

    with tempfile.TemporaryDirectory() as folder:
        data_keys = {"data.train": rows, "data.cache_dir": f"{folder}/cache"}
        run = jax_mlm.train("classify", data_keys | {"init_from": model, "run_dir": f"{folder}/run"})
        named = jax_mlm.evaluate(run, {"data.validation": rows, "data.cache_dir": f"{folder}/cache"})["mislabelled"]
    found = sum(entry["example"] - 1 in changed for entry in named)
    print(f"{found} of the {len(named)} rows that are named first were changed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
