"""Does `pretrain_small` beat the same encoder untrained? And do its probes rank checkpoints as fine-tuning does?

    python benchmarks/from_scratch.py DATA OUT [--seeds 3] [--checkpoints]

DATA holds wikipedia_en/, sst2/, ud_english_ewt/ and scifact/. Each model is fine-tuned at its own best learning rate.
With --checkpoints, the steps on the way are fine-tuned too, and compared with their probes.
"""

import argparse
from pathlib import Path

from scipy.stats import spearmanr

from jax_mlm import train
from jax_mlm.runs import RunDir, read_metrics
from jax_mlm.runs.config_parser import read_request
from jax_mlm.training.stages import prepare
from jax_mlm.utils import Monitor

from downstream import TASKS, Task, best_rate, described, fine_tuned, gain, score, with_seeds

CONFIG, FIRST_RATE, EVERY, CHECKPOINTS = "pretrain_small", 2e-3, 500, (500, 1000, 2000, 4000)


def compare_with_probe(run: str, task: Task, probe: int, rate: float, untrained: float, out: Path) -> None:
    """Both are scored on the tuning part. Every checkpoint gets the last one's learning rate, and one seed."""
    lines = [line for line in read_metrics(RunDir(run).path) if line["split"] == "probe"][probe :: len(TASKS)]
    key = next(key for key in lines[0] if f"{key}_low" in lines[0])
    probed, tuned = [100 * line[key] for line in lines if line["step"] in (0, *CHECKPOINTS)], [untrained]
    for step in CHECKPOINTS:
        folder = out / ("trained" if step == CHECKPOINTS[-1] else f"step{step}")
        tuned.append(score(fine_tuned({"init_from": run, "init_step": step}, task, task.tuning, rate, 0, folder)))
    pairs = ", ".join(f"{a:.1f} and {b:.1f}" for a, b in zip(probed, tuned, strict=True))
    print(f"    probe and fine-tuning, from step 0: {pairs}; Spearman {spearmanr(probed, tuned)[0]:.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--checkpoints", action="store_true")
    args = parser.parse_args()
    tasks, out = [make(args.data, args.out) for make in TASKS.values()], args.out
    text = {"data.train": args.data / "wikipedia_en/train.jsonl.gz", "run_dir": out / CONFIG}
    request = read_request(CONFIG, text)
    untrained = {"model": request.settings["model"], "data.tokenizer": prepare(request, Monitor())["tokenizer"]}
    baselines = []
    for task in tasks:
        rate = best_rate(untrained, task, out / "untrained", FIRST_RATE)
        baselines.append((rate, with_seeds(untrained, task, rate, args.seeds, out / "untrained")))

    probes = {"evaluation.probes": [task.tuning.scored for task in tasks], "evaluation.every": EVERY}
    run = train(CONFIG, text | probes | {"checkpoint.keep_every": EVERY})
    print(f"Pre-training took {run.metrics['flops']:.2g} FLOPs and {run.metrics['seconds'] / 60:.0f} minutes.")
    start = {"init_from": run.folder}
    for number, (task, (their_rate, theirs)) in enumerate(zip(tasks, baselines, strict=True)):
        rate = best_rate(start, task, out / "trained", FIRST_RATE)
        ours = with_seeds(start, task, rate, args.seeds, out / "trained")
        sides = f"untrained {described(theirs)} at {their_rate:g}, pre-trained {described(ours)} at {rate:g}"
        print(f"{task.title}: {sides}, gain {gain(ours, theirs)}", flush=True)
        if args.checkpoints:
            at_start = score(fine_tuned(untrained, task, task.tuning, their_rate, 0, out / "untrained"))
            compare_with_probe(run.folder, task, number, rate, at_start, out)


if __name__ == "__main__":
    main()
