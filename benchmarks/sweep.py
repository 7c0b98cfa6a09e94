"""The derived settings beside a sweep over rates and lengths, on the same labels.

    python benchmarks/sweep.py DATA OUT MODEL banking77:100 sst2:1000 ewt_tags:100

The sweep takes a third of the derived rate and three times it, and half of the steps and twice as many, and
moves on from the best of those. It picks its best on the scored rows themselves, which favours it. The results are kept
in OUT, so the same command goes on where it stopped.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from labelled import SETS, LabelledSet

import jax_mlm

RATE_FACTOR = 3
STEPS_FACTOR = 2
Point = tuple[int, int]  # The powers of those factors that multiply the derived rate and the derived steps.


def trained(model: str, labelled: LabelledSet, count: int, draw: int, settings: dict[str, Any]) -> dict[str, Any]:
    """Cross-validation is left out to save time. So the frozen model is never kept in place of a worse result."""
    rows = labelled.shuffled(draw)[:count]
    is_tagging = "tags" in rows[0]
    with tempfile.TemporaryDirectory() as folder:
        own = {"init_from": model, "run_dir": f"{folder}/run", "seed": draw, "evaluation.folds": 0}
        data = {"data.train": rows, "data.cache_dir": f"{folder}/cache"}
        run = jax_mlm.train("tag" if is_tagging else "classify", own | data | settings)
        derived = json.loads(Path(run, "run.json").read_text())["derived"]
        result = jax_mlm.load(run, dtype="auto")
    # A class that the draw lacks counts as wrong, which `evaluate` would refuse.
    if is_tagging:
        sentences = result.predict([row["tokens"] for row in labelled.scored])
        guesses = [word.label for words in sentences for word in words]
        truth = [tag for row in labelled.scored for tag in row["tags"]]
    else:
        guesses = [prediction.label for prediction in result.predict([row["text"] for row in labelled.scored])]
        truth = [row["label"] for row in labelled.scored]
    right = [float(guess == label) for guess, label in zip(guesses, truth, strict=True)]
    return {"accuracy": 100 * statistics.mean(right), "derived": derived}


def sweep(args: argparse.Namespace, case: str) -> None:
    name, count = case.split(":")
    labelled = SETS[name](args.data, args.part)

    def result(point: Point, draw: int) -> dict[str, Any]:
        file = args.out / f"{Path(args.model).name}-{args.part}-{name}-{count}-{point[0]}-{point[1]}-{draw}.json"
        if not file.exists():
            settings = {}
            if point != (0, 0):
                derived = result((0, 0), draw)["derived"]
                settings["optimizer.learning_rate"] = derived["optimizer.learning_rate"] * RATE_FACTOR ** point[0]
                settings["train.steps"] = round(derived["train.steps"] * STEPS_FACTOR ** point[1])
            args.out.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(trained(args.model, labelled, int(count), draw, settings)))
        return json.loads(file.read_text())

    scores: dict[Point, float] = {}
    best = (0, 0)
    for _ in range(args.rounds):
        rate, steps = best
        for point in (best, (rate - 1, steps), (rate + 1, steps), (rate, steps - 1), (rate, steps + 1)):
            scores[point] = statistics.mean(result(point, draw)["accuracy"] for draw in range(args.draws))
        best = max(scores, key=scores.__getitem__)
    listed = ", ".join(f"{point} {score:.1f}" for point, score in scores.items())
    print(f"{case}: defaults {scores[0, 0]:.1f}, best {scores[best]:.1f}; by (rate, steps): {listed}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("model")
    parser.add_argument("cases", nargs="+", metavar="SET:LABELS")
    parser.add_argument("--part", choices=["tuning", "test"], default="test")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=2, help="how often the sweep moves to its best point")
    arguments = parser.parse_args()
    for each in arguments.cases:
        sweep(arguments, each)
