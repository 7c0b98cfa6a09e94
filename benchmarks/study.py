"""What each objective buys: pre-training at equal FLOPs, then the same fine-tuning for all.

    python benchmarks/study.py DATA OUT [--flops 4e12] [--seeds 3]

DATA holds wikipedia_en/, ud_english_ewt/, sst2/ and scifact/. OUT/FLOPS gets the runs, `study.md` and `study.svg`; the
same command again goes on where it stopped. docs/study.md has the method, the results and their limits.
"""

import argparse
import json
import statistics
from itertools import islice
from pathlib import Path
from typing import Any

from jax_mlm import train
from jax_mlm.data.config import Source
from jax_mlm.data.readers.streams import ReadStats
from jax_mlm.data.sources.examples import open_examples
from jax_mlm.evaluation.evaluate import evaluate_model
from jax_mlm.objectives.finetuning.tag import Tag
from jax_mlm.runs.config_parser import read_request
from jax_mlm.training.builder import build_job
from jax_mlm.utils.hosts import Hosts
from jax_mlm.utils.progress import Silent

# A config, its share of the FLOPs, and what changes for fine-tuning.
ARMS = {
    "Masked": ("modern_tiny", 1.0, {}),
    "ELECTRA": ("electra_tiny", 1.0, {}),
    "ELECTRA, a quarter": ("electra_tiny", 0.25, {}),
    "Next token": ("causal_tiny", 1.0, {}),
    "Next token, tuned two-sided": ("causal_tiny", 1.0, {"model.causal": False}),
    "Untrained": ("modern_tiny", 0.0, {}),
}
# The same for every arm, in place of the configs' own.
RECIPE = {"model.window": 4, "model.init": "fan_in", "train.unigram_start": True}
RECIPE |= {"optimizer.kind": "muon", "optimizer.decay_share": 0.3}
RATES = {"modern_tiny": 5e-3, "electra_tiny": 2.5e-3, "causal_tiny": 5e-3}
TASKS = {"tag": "Part of speech, 1,000 sentences", "classify": "SST-2", "embed": "SciFact nDCG@10"}
TUNING = {
    "tag": {"train.epochs": 4},
    "classify": {"train.steps": 300},
    "embed": {"train.epochs": 2, "data.length": 128, "data.holdout": 0},
}
TUNING_RATE, SENTENCES = 2e-3, 1000


def few_sentences(data: Path, out: Path) -> Path:
    """Sentences spread evenly over EWT's training set, which is ordered by genre."""
    [part] = open_examples(
        Source(str(data / "ud_english_ewt/en_ewt-ud-train.conllu")), Tag.example_format(None), ()
    ).parts
    lines = (
        json.dumps({"words": words, "tags": tags})
        for words, tags in islice(part.read(ReadStats()), 0, 12 * SENTENCES, 12)
    )
    if not (path := out / "sentences.jsonl").exists():
        path.write_text("\n".join(lines))
    return path


def pretrained(arm: str, seed: int, args: argparse.Namespace) -> dict[str, Any]:
    """The settings that start a task from this arm's model."""
    config, share, _ = ARMS[arm]
    text = {name: str(args.data / f"wikipedia_en/{name}.jsonl.gz") for name in ("train", "validation")}
    settings = {"seed": seed, "data": text, "evaluation.rows": 256, "evaluation.every": 10**9}
    settings |= RECIPE | {"optimizer.learning_rate": RATES[config]}
    job = build_job(read_request(config, settings), Hosts(), Silent())
    if not share:
        if not (args.out / "tokenizer.json").exists():
            job.tokenizer.save(args.out)
        return {
            "model": read_request(config, settings).settings["model"],
            "data.tokenizer": str(args.out / "tokenizer.json"),
        }
    steps = round(share * args.flops / job.objective.flops_per_row() / job.config.train.batch_size)
    folder = args.out / f"{config}-{share}-{seed}"
    return {"init_from": train(config, settings | {"run_dir": folder, "train.steps": steps}).folder}


def score(task: str, arm: str, seed: int, args: argparse.Namespace) -> float:
    """The score of the last step: the validation sets pick nothing."""
    data, (config, share, changes) = args.data, ARMS[arm]
    folder = args.out / "-".join(map(str, [config, share, *changes, seed, task]))
    if (kept := folder / "score.json").exists():
        return json.loads(kept.read_text())
    training, validation = {
        "tag": (few_sentences(data, args.out), data / "ud_english_ewt/en_ewt-ud-dev.conllu"),
        "classify": (data / "sst2/train.tsv", data / "sst2/dev.tsv"),
        "embed": (data / "scifact", None),
    }[task]
    settings = {"data.train": training, "data.validation": validation, "evaluation.every": 10**9}
    settings |= {"run_dir": folder, "seed": seed, "optimizer.learning_rate": TUNING_RATE}
    run = train(task, pretrained(arm, seed, args) | TUNING[task] | settings | changes)
    if task == "embed":
        result = evaluate_model(run.folder, None, {"data.validation": str(training)}, Silent())["ndcg@10"]
    else:
        result = run.metrics["accuracy"]
    kept.write_text(json.dumps(result))
    return result


def write_results(scores: dict[str, list[float]], arms: list[str], tasks: list[str], out: Path) -> None:
    from matplotlib.figure import Figure

    def cell(values: list[float]) -> str:
        return f"{statistics.mean(values):.1f} ({min(values):.1f} to {max(values):.1f})"

    rows = [["Pre-training", *(TASKS[task] for task in tasks)], ["---"] * (1 + len(tasks))]
    rows += [[arm, *(cell(scores[f"{task} {arm}"]) for task in tasks)] for arm in arms]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    (out / "study.md").write_text(table)
    print(table)
    figure = Figure((2.8 * len(tasks) + 2, 2.6), layout="constrained")
    for axes, task in zip(figure.subplots(1, len(tasks), sharey=True, squeeze=False)[0], tasks, strict=True):
        for arm in reversed(arms):
            values = scores[f"{task} {arm}"]
            axes.plot(values, [arm] * len(values), "o-", alpha=0.7)
        axes.set_title(TASKS[task], fontsize=10)
    figure.savefig(out / "study.svg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--flops", type=float, default=4e12)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--arms", nargs="+", choices=list(ARMS), default=list(ARMS))
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    args = parser.parse_args()
    if args.seeds < 1 or not args.flops > 0:
        parser.error("--seeds and --flops must be above 0")
    args.out /= f"{args.flops:g}"
    args.out.mkdir(parents=True, exist_ok=True)
    method, kept = json.dumps([RECIPE, RATES, TUNING, TUNING_RATE, SENTENCES]), args.out / "method.json"
    if kept.exists() and kept.read_text() != method:
        parser.error(f"{args.out} holds scores from other settings; name another OUT")
    kept.write_text(method)
    scores = {
        f"{task} {arm}": [100 * score(task, arm, seed, args) for seed in range(args.seeds)]
        for arm in args.arms
        for task in args.tasks
    }
    write_results(scores, args.arms, args.tasks, args.out)


if __name__ == "__main__":
    main()
