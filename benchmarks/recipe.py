"""What `pretrain` learns in equal time with another size, or without a part of its recipe.

    python benchmarks/recipe.py DATA OUT sizes
    python benchmarks/recipe.py DATA OUT parts --minutes 2

DATA holds wikipedia_en/, blimp/, sst2/, ud_english_ewt/ and scifact/. `sizes` gives the held-out loss of the chosen
width and of its two neighbours, which get the same vocabulary and rows. `parts` also scores BLiMP's development part,
and fine-tunes at the derived rate on the tuning parts of downstream.py. The tokenizer and the cache are made off the
clock. The runs and their results are kept in OUT, so the same command goes on where it stopped.
"""

import argparse
import json
import shutil
import statistics
import time
from pathlib import Path

from jax_mlm import evaluate, plan, prepare, train
from jax_mlm.config.sizing import WIDTHS
from jax_mlm.runs import RunDir

from downstream import TASKS, Settings, fine_tuned, score
from harness import Figures, in_new_process, keep_freed_memory

CONFIG = "pretrain"
PARTS: dict[str, Settings] = {
    "The recipe": {},
    "Random embeddings": {"train.cooccurrence_start": False},
    "No local start": {"model.init": "fan_in"},
    "AdamW for Muon": {"optimizer.kind": "adamw"},
    "Rows of 128 tokens": {"data.length": 128},
    "15% masking": {"objective.rate": 0.15},
    "From 40% down to 15%": {"objective.rate": 0.4, "objective.final_rate": 0.15},
    "Spans of mean length 2": {"objective.mean_span": 2},
    "Always the mask token, not 80/10/10": {"objective.mask_prob": 1, "objective.random_prob": 0},
    "No bag of words": {"objective.bag_of_words": 0},
    "Queries and keys at the full rate": {"optimizer.query_key_factor": 1},
    "Embeddings at the full rate": {"optimizer.embedding_factor": 1},
}


def measured(settings: Settings, folder: Path, data: Path, out: Path, downstream: bool) -> Figures:
    shutil.rmtree(folder, ignore_errors=True)  # A run that was cut short would not have its whole time.
    settings = settings | {"run_dir": folder / "run"}
    prepare(CONFIG, settings)
    began = time.monotonic()
    run = train(CONFIG, settings)
    config = RunDir(run).config
    figures = {
        "minutes": (time.monotonic() - began) / 60,
        "million tokens": run.metrics["tokens"] / 1e6,
        "loss": run.metrics.get("token_loss", run.metrics["loss"]),
    }
    if not downstream:
        return figures
    figures["blimp"] = 100 * evaluate(run, {"data.validation": data / "blimp/dev.jsonl.gz"})["accuracy"]
    for name, make in TASKS.items():
        task = make(data, out)
        figures[name] = score(fine_tuned({"init_from": run.folder}, task, task.tuning, "auto", config.seed, folder))
    return figures


def report(title: str, settings: Settings, args: argparse.Namespace) -> None:
    """Prints each figure's mean, and then its value for each seed."""
    runs = []
    for seed in args.seeds:
        own = settings | {"seed": seed}
        name = ",".join(f"{key}={value}" for key, value in own.items() if key != "data.train")
        kept = args.out / args.question / f"{name}.json"
        if not kept.exists():
            figures = in_new_process(measured, own, kept.with_suffix(""), args.data, args.out, args.question == "parts")
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_text(json.dumps(figures))
        runs.append(json.loads(kept.read_text()))
    columns = []
    for figure in runs[0]:
        values = [run[figure] for run in runs]
        each = ", ".join(f"{value:.2f}" for value in values)
        columns.append(f"{figure} {statistics.mean(values):.2f} ({each})")
    print(f"{settings['train.minutes']:g} min, {title}: {'; '.join(columns)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("question", choices=["sizes", "parts"])
    parser.add_argument("--minutes", type=float, nargs="+", default=[3, 10])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    args = parser.parse_args()
    keep_freed_memory()
    for minutes in args.minutes:
        budget = {"data.train": str(args.data / "wikipedia_en/train.jsonl.gz"), "train.minutes": minutes}
        choice = in_new_process(plan, CONFIG, budget)["derived"]
        chosen = choice["model.width"]
        if args.question == "parts":
            for title, changes in PARTS.items():
                report(title, budget | {"model.width": chosen} | changes, args)
            continue
        same_rows = {key: choice[key] for key in ("model.vocab_size", "data.length")}
        place = WIDTHS.index(chosen)
        for width in WIDTHS[max(place - 1, 0) : place + 2]:
            title = f"width {width}" + (" (chosen)" if width == chosen else "")
            report(title, budget | same_rows | {"model.width": width}, args)


if __name__ == "__main__":
    main()
