"""Classifiers from a few labels a class: our defaults beside SetFit and a logistic regression on frozen vectors.

    python benchmarks/few_labels.py DATA OUT --peer-python PYTHON_WITH_SETFIT

All sides start from all-MiniLM-L6-v2 and get the same rows. Each training runs in a process of its own, and its clock
runs from after the imports to the trained model. SetFit has its paper's 20 iterations. The results are kept in OUT, so
the same command goes on where it stopped.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from labelled import SETS, LabelledSet, Row

from harness import Figures, parser_for, use_cpu

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CASES = ["sst2:16", "sst2:64", "banking77:5", "banking77:20"]
Predictor = Callable[[list[str]], list[str]]


def ours(rows: list[Row], draw: int, unlabelled: list[Row] | None = None) -> Predictor:
    import jax_mlm

    with tempfile.TemporaryDirectory() as folder:
        data = {"train": rows, "unlabelled": unlabelled, "cache_dir": f"{folder}/cache"}
        run = jax_mlm.train("classify", {"init_from": MODEL, "run_dir": f"{folder}/run", "seed": draw, "data": data})
        model = jax_mlm.load(run)
    return lambda texts: [prediction.label for prediction in model.predict(texts)]


def names(rows: list[Row], draw: int) -> Predictor:
    import jax_mlm

    model = jax_mlm.load(MODEL)
    labels = sorted({row["label"] for row in rows})
    return lambda texts: [prediction.label for prediction in model.predict(texts, labels=labels)]


def setfit(rows: list[Row], draw: int) -> Predictor:
    import torch
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    model = SetFitModel.from_pretrained(MODEL)
    if torch.cpu._is_avx512_bf16_supported():  # As ours does. SetFit's own mixed precision is only for GPUs.
        encoder = model.model_body[0]
        encoder.forward = torch.autocast("cpu", torch.bfloat16)(encoder.forward)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, num_iterations=20, seed=draw, save_strategy="no", report_to="none")
        Trainer(model=model, args=arguments, train_dataset=Dataset.from_list(rows)).train()
    return lambda texts: list(model.predict(texts))


def frozen(rows: list[Row], draw: int) -> Predictor:
    from sentence_transformers import SentenceTransformer
    from sklearn.linear_model import LogisticRegression

    model = SentenceTransformer(MODEL)
    head = LogisticRegression(C=30, max_iter=1000)
    head.fit(model.encode([row["text"] for row in rows]), [row["label"] for row in rows])
    return lambda texts: list(head.predict(model.encode(texts)))


def measure(side: str, labelled: LabelledSet, per_class: int, draw: int) -> Figures:
    rows = labelled.per_class(per_class, draw)
    __import__({"setfit": "setfit", "frozen": "sentence_transformers"}.get(side, "jax_mlm.training.train"))
    start = time.perf_counter()
    if side == "unlabelled":
        predict = ours(rows, draw, labelled.unlabelled(draw))
    else:
        predict = {"ours": ours, "names": names, "setfit": setfit, "frozen": frozen}[side](rows, draw)
    seconds = time.perf_counter() - start
    guesses = predict([row["text"] for row in labelled.scored])
    right = [guess == row["label"] for guess, row in zip(guesses, labelled.scored, strict=True)]
    return {"accuracy": 100 * statistics.mean(map(float, right)), "seconds": seconds}


def kept_result(args: argparse.Namespace, side: str, case: str, draw: int) -> Figures:
    file = args.out / f"{args.part}-{case.replace(':', '-')}-{side}-{draw}.json"
    if not file.exists():
        python = args.peer_python if side in ("setfit", "frozen") else sys.executable
        output = subprocess.check_output([python, *sys.argv, "--side", f"{side}:{case}:{draw}"], text=True)
        args.out.mkdir(parents=True, exist_ok=True)
        file.write_text(output.splitlines()[-1])
    return json.loads(file.read_text())


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--part", choices=["tuning", "test"], default="test")
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="SET:LABELS_A_CLASS")
    parser.add_argument("--sides", nargs="+", default=["ours", "unlabelled", "names", "setfit", "frozen"])
    parser.add_argument("--draws", type=int, default=5)
    args = parser.parse_args()
    if args.side:
        side, name, per_class, draw = args.side.split(":")
        print("\n" + json.dumps(measure(side, SETS[name](args.data, args.part), int(per_class), int(draw))))
        return

    use_cpu()
    for case in args.cases:
        for side in args.sides:
            results = [kept_result(args, side, case, draw) for draw in range(args.draws)]
            accuracies = [result["accuracy"] for result in results]
            each = " ".join(f"{accuracy:.1f}" for accuracy in accuracies)
            seconds = statistics.mean(result["seconds"] for result in results)
            print(f"{case} {side}: {statistics.mean(accuracies):.1f} ({each}) in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
