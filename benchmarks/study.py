"""What each objective buys: pre-training at equal FLOPs, at three budgets, and then the same three tasks for all.

    python benchmarks/study.py DATA OUT [--config pretrain_small] [--flops 1e14] [--jobs 1] [KEY=VALUE ...]

DATA holds wikipedia_en/train.jsonl.gz, and the files of the three tasks that downstream.py reads: sst2/{train,dev}.tsv,
ud_english_ewt/en_ewt-ud-{train,dev}.conllu, and scifact/ in BEIR's layout.
The overrides apply to pre-training, which reads the
Wikipedia sample unless the config or an override names other text. OUT gets the runs, `study.md` and `study.svg`, and
the same command goes on where it stopped. docs/study.md has the results and their limits.

Each budget is a run with its own schedule. Masking selects 30% of the tokens, and ELECTRA 15%. Fine-tuning is scored at
its last step. Its learning rate is doubled or halved until both neighbours are worse, on the largest budget's model.
"""

import argparse
import json
import os
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from jax_mlm import train
from jax_mlm.config.overrides import parse_overrides
from jax_mlm.config.request import read_request

from downstream import TASKS, Settings, Task, best_rate, with_seeds
from harness import in_new_process
from jobs import new_job
from study_report import BUDGETS, UNTRAINED, Results, write_report

MASKING = {"objective.kind": "masked", "objective.bag_of_words": 0, "model.causal": False}
NEXT_TOKEN = {"objective.kind": "next_token", "model.causal": True}
# Each recipe is a list of stages: the stage's share of the FLOPs, and its settings.
RECIPES: dict[str, list[tuple[float, Settings]]] = {
    "masking": [(1, MASKING)],
    "electra": [(1, {"objective.kind": "electra"})],
    "next_token": [(1, NEXT_TOKEN)],
    "both": [(0.25, NEXT_TOKEN | {"optimizer.decay_share": 0}), (0.75, MASKING)],
}
# Each arm is a recipe, and what changes for fine-tuning.
ARMS: dict[str, tuple[str, Settings]] = {
    "Masking": ("masking", {}),
    "ELECTRA": ("electra", {}),
    "Next token": ("next_token", {}),
    "Next token, tuned two-sided": ("next_token", {"model.causal": False}),
    "Next token, then masking": ("both", {}),
}


@dataclass(frozen=True)
class Study:
    config: str
    flops: float
    out: Path
    overrides: Settings = field(default_factory=dict)

    def untrained(self) -> Settings:
        """Prepares the text, and gives the settings that start a task from random weights."""
        request = read_request(self.config, self.overrides)
        job = new_job(self.config, self.overrides)
        tokenizer = job.config.data.tokenizer or job.tokenizer_folder
        return {"model": request.settings["model"], "data.tokenizer": tokenizer}

    def steps(self, stage: Settings, flops: float) -> int:
        job = new_job(self.config, self.overrides | stage)
        return max(int(flops / job.objective.flops_per_row() / job.config.train.batch_size), 1)

    def pretrained(self, recipe: str, budget: float) -> str:
        """Trains one recipe with its own schedule for this budget, and gives the run's folder."""
        stages = [own | {"train.steps": self.steps(own, share * budget * self.flops)} for share, own in RECIPES[recipe]]
        named = [{"name": f"stage{number + 1}"} | own for number, own in enumerate(stages)]
        settings = stages[0] if len(stages) == 1 else {"stages": named}
        return train(self.config, self.overrides | settings | {"run_dir": self.out / f"{recipe}-{budget:g}"}).folder


def scored(arm: str, starts: dict[float, Settings], task: Task, first_rate: float, seeds: int, out: Path) -> Results:
    """Fine-tunes an arm's model of each budget, at the learning rate that is best for that of the largest."""
    name = arm.lower().replace(",", "").replace(" ", "_")
    folders = {budget: out / "scores" / f"{name}-{budget:g}" for budget in starts}
    rate = best_rate(starts[max(starts)], task, folders[max(starts)], first_rate)
    return {(arm, x, task.title): (rate, with_seeds(starts[x], task, rate, seeds, folders[x])) for x in starts}


def run(study: Study, tasks: list[Task], seeds: int, jobs: int) -> Results:
    """Only the processes that it starts touch the device."""
    with ThreadPoolExecutor(jobs) as pool:
        submit = partial(pool.submit, in_new_process)
        untrained = submit(study.untrained).result()
        first_rate = 2e-3 * (128 / int(untrained["model"]["width"])) ** 2  # Only where the search begins.

        def fine_tune(arm: str, starts: dict[float, Settings]) -> list[Future[Results]]:
            return [submit(scored, arm, starts, task, first_rate, seeds, study.out) for task in reversed(tasks)]

        runs = {(name, x): submit(study.pretrained, name, x) for name in RECIPES for x in BUDGETS}
        futures = fine_tune(UNTRAINED, {0: untrained})
        for arm, (recipe, changes) in ARMS.items():
            futures += fine_tune(arm, {x: {"init_from": runs[recipe, x].result()} | changes for x in BUDGETS})
        return {key: value for future in futures for key, value in future.result().items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--config", default="pretrain_small", help="a config for masking, without its stages")
    parser.add_argument("--flops", type=float, default=1e14, help="the largest of the three budgets")
    parser.add_argument("--seeds", type=int, default=3, help="of each fine-tuning")
    parser.add_argument("--jobs", type=int, default=1, help="processes that share the CPU or GPU; a TPU takes only one")
    args = parser.parse_intermixed_args()
    if min(args.seeds, args.jobs) < 1 or not args.flops > 0:
        parser.error("--flops, --seeds and --jobs must be above 0")
    if args.jobs > 1:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    overrides = {"stages": None} | parse_overrides(args.overrides)
    if "train" not in read_request(args.config, overrides).settings["data"]:
        overrides["data.train"] = str(args.data / "wikipedia_en/train.jsonl.gz")

    args.out.mkdir(parents=True, exist_ok=True)
    method, kept = json.dumps([args.config, args.flops, overrides, RECIPES]), args.out / "method.json"
    if kept.exists() and kept.read_text() != method:
        parser.error(f"{args.out} holds scores from other settings; name another OUT")
    kept.write_text(method)
    tasks = [make(args.data, args.out) for make in TASKS.values()]
    results = run(Study(args.config, args.flops, args.out, overrides), tasks, args.seeds, args.jobs)
    print(write_report(results, list(ARMS), [task.title for task in tasks], args.flops, args.out))


if __name__ == "__main__":
    main()
