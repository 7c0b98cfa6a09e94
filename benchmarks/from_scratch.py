"""Does `pretrain_small` beat the same encoder untrained? And do its probes rank checkpoints as fine-tuning does?

    python benchmarks/from_scratch.py DATA OUT [--seeds 3] [--checkpoints]

DATA holds wikipedia_en/, sst2/, ud_english_ewt/ and scifact/. Each model is fine-tuned at its own best learning rate.
With --checkpoints, the steps on the way are fine-tuned too, and compared with their probes.
"""

import argparse
from pathlib import Path

from scipy.stats import spearmanr

from jax_mlm import prepare, train
from jax_mlm.config.request import read_request
from jax_mlm.data.config import Source
from jax_mlm.evaluation.probes import read_probes
from jax_mlm.inference.load import read_model
from jax_mlm.inference.model import Model
from jax_mlm.inference.runner import InferenceRunner
from jax_mlm.utils.progress import Silent

from downstream import TASKS, Task, best_rate, described, fine_tuned, gain, score, with_seeds

CONFIG, FIRST_RATE, CHECKPOINTS = "pretrain_small", 2e-3, (500, 1000, 2000, 4000)


def probed(run: str, step: int, task: Task) -> float:
    """What `evaluation.probes` would have given for the task's tuning part at this step."""
    [probe] = read_probes([Source(task.tuning.scored)], Silent()).values()
    model = read_model(run, step, Silent())
    runner = InferenceRunner(model, "float32")
    return 100 * next(iter(probe.outcomes(Model(model, "float32", runner), runner).metrics.values()))


def compare_with_probe(run: str, task: Task, rate: float, out: Path) -> None:
    """Both are scored on the tuning part. Every checkpoint gets the last one's learning rate, and one seed."""
    probes, tuned = [probed(run, step, task) for step in CHECKPOINTS], []
    for step in CHECKPOINTS:
        folder = out / ("trained" if step == CHECKPOINTS[-1] else f"step{step}")
        tuned.append(score(fine_tuned({"init_from": run, "init_step": step}, task, task.tuning, rate, 0, folder)))
    pairs = ", ".join(f"{a:.1f} and {b:.1f}" for a, b in zip(probes, tuned, strict=True))
    print(
        f"    probe and fine-tuning at {CHECKPOINTS}: {pairs}; Spearman {spearmanr(probes, tuned)[0]:.1f}", flush=True
    )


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
    untrained = {"model": request.settings["model"], "data.tokenizer": prepare(CONFIG, text)["tokenizer"]}
    baselines = []
    for task in tasks:
        rate = best_rate(untrained, task, out / "untrained", FIRST_RATE)
        baselines.append((rate, with_seeds(untrained, task, rate, args.seeds, out / "untrained")))

    run = train(CONFIG, text | {"checkpoint.keep_every": CHECKPOINTS[0]})
    print(f"Pre-training took {run.metrics['flops']:.2g} FLOPs and {run.metrics['seconds'] / 60:.0f} minutes.")
    start = {"init_from": run.folder}
    for task, (their_rate, theirs) in zip(tasks, baselines, strict=True):
        rate = best_rate(start, task, out / "trained", FIRST_RATE)
        ours = with_seeds(start, task, rate, args.seeds, out / "trained")
        sides = f"untrained {described(theirs)} at {their_rate:g}, pre-trained {described(ours)} at {rate:g}"
        print(f"{task.title}: {sides}, gain {gain(ours, theirs)}", flush=True)
        if args.checkpoints:
            compare_with_probe(run.folder, task, rate, out)


if __name__ == "__main__":
    main()
