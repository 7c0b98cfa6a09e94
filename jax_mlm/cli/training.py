"""The commands that take a run's config: `train`, `prepare` and `plan`, and `check`, which makes its own."""

from argparse import Namespace
from typing import Any

from jax_mlm.cli.output import Result, lines_of, table
from jax_mlm.cli.process import use_a_device_for_each_core
from jax_mlm.cli.training_tables import check_rows, corpus_rows, derived_rows, source_rows, target_rows
from jax_mlm.config.request import read_request
from jax_mlm.intervals import with_bounds
from jax_mlm.preflight.check import check_machine
from jax_mlm.preflight.plan import plan_request
from jax_mlm.reports.samples import held_out_examples
from jax_mlm.runs import Run, RunDir
from jax_mlm.runs.stages import find_run
from jax_mlm.training.best_step import may_choose
from jax_mlm.training.logger import format_metrics
from jax_mlm.training.prepare import prepare_request
from jax_mlm.training.setup.job import Job
from jax_mlm.training.train import train_request
from jax_mlm.utils import Monitor


def _config_and_overrides(args: Namespace) -> tuple[str | None, list[str]]:
    """The first word names the config, unless it is an override."""
    words = args.settings
    if words and "=" not in words[0]:
        return words[0], words[1:]
    return None, words


def train(args: Namespace, monitor: Monitor) -> Result:
    request = read_request(*_config_and_overrides(args), find_run)
    if args.owns_process:
        use_a_device_for_each_core(request.draft)
    run, job = train_request(request, monitor)
    if not job.hosts.is_main:
        return None, ""

    examples = []
    # The samples need the checkpoint. With several hosts all must read it together, but the others have returned.
    if job.hosts.count == 1 and not job.config.example_format:
        examples = held_out_examples(RunDir(job.config.run_dir))
    lines = [*_sample_lines(examples), "", f"Done: {run.step:,} steps, in {run.folder}", *_score_lines(run, job)]
    return {"run_dir": run.folder, "step": run.step, "validation": run.metrics, "examples": examples}, lines_of(lines)


def _sample_lines(examples: list[Any]) -> list[str]:
    if not examples:
        return []
    lines = ["", "Held-out sentences, each with one word masked:"]
    for example in examples:
        lines.append(f"  {example['text']}")
        lines.append(f"    guesses: {', '.join(example['guesses'])}  (it was: {example['answer']})")
    return lines


def _score_lines(run: Run, job: Job) -> list[str]:
    metrics = run.metrics
    if not metrics:
        return []
    if "folds" in metrics:
        return [f"Step {metrics['step']:,} is the one that load and export use: {format_metrics(metrics)}"]
    if job.metric and not may_choose(job, metrics):
        reason = "A test set, or too few examples, does not choose among steps that are close."
        return [f"Step {metrics['step']:,} is the one that load and export use: {format_metrics(metrics)}", reason]
    if job.metric:
        return [f"Step {metrics['step']:,} was the best, and load and export use it: {format_metrics(metrics)}"]
    name = job.objective.text_loss
    if metrics.get(name) is None:
        return []
    line = f"Held-out {name.replace('_', ' ')} {with_bounds(metrics)[name]}"
    if "unigram_loss" in metrics:
        line += f", against a unigram loss of {metrics['unigram_loss']:.4f}"
    return [line]


def prepare(args: Namespace, monitor: Monitor) -> Result:
    result = prepare_request(read_request(*_config_and_overrides(args)), monitor)
    stages = result.get("stages", [result])
    blocks = [table(corpus_rows(stage)) for stage in stages]
    for stage in stages:
        for cleaner, examples in stage["removed_examples"].items():
            block = _removed_examples(cleaner, examples)
            if examples and block not in blocks:  # Stages on the same text remove the same documents.
                blocks.append(block)
    return result, "\n\n".join(blocks)


def _removed_examples(cleaner: str, examples: list[dict[str, str]]) -> str:
    lines = [f"  ({example['reason']}) {' '.join(example['text'].split())}" for example in examples]
    return lines_of([f"Some documents that {cleaner} removed begin:", *lines])


def plan(args: Namespace, monitor: Monitor) -> Result:
    result = plan_request(read_request(*_config_and_overrides(args)), args.target, args.utilisation, monitor)
    stages = result.get("stages", [result])
    blocks = [table(derived_rows(stage)) for stage in stages if stage["derived"]]
    if args.target:
        blocks += [table(target_rows(stage)) for stage in stages]
    data = result["data"]
    blocks += [table(source_rows(source, data["cache_dir"])) for source in data["sources"]]
    return result, "\n\n".join(blocks)


def check(args: Namespace, monitor: Monitor) -> Result:
    report = check_machine(args.settings, args.folder, monitor)
    verdict = f"The check {'passed' if report['ok'] else 'failed'}, in {report['seconds']:.0f} s."
    return report, "\n".join([table(check_rows(report)), "", *report["problems"], verdict])
