"""The commands that take a run's config: `train`, `prepare`, `plan` and `check`."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from jax_mlm.cli.output import Result, lines_of, table
from jax_mlm.cli.process import use_a_device_for_each_core
from jax_mlm.utils import Monitor

if TYPE_CHECKING:
    from jax_mlm.config.request import RunRequest


def _request(args: Namespace) -> "RunRequest":
    from jax_mlm.config.request import read_request

    named = bool(args.settings) and "=" not in args.settings[0]
    return read_request(args.settings[0] if named else None, args.settings[named:])


def check(args: Namespace, monitor: Monitor) -> Result:
    from jax_mlm.preflight.check import check

    report = check(args.folder, args.settings, monitor)
    rows = {"system": report["system"], "versions": ", ".join(map(" ".join, report["versions"].items()))}
    if report["device"]:
        rows["device"] = "{devices} x {device} on {hosts} host(s), runtime {runtime}".format_map(report)
    for trial in report.get("kernels", ()):
        rows[f"{trial['kernel']}, {trial['layer'].lower()}"] = trial["result"]
    if report["attention"]:
        rows |= {
            "trained": "{config} in {dtype}, {tokens_per_step:,} tokens a step".format_map(report),
            "chosen kernel": report["attention"],
            "held-out loss": "from {:.3f} to {:.3f}".format(*report["held_out_loss"]),
            "speed": "{tokens_per_second:,.0f} tokens/s, {utilisation:.0%} utilisation".format_map(report),
        }
    if "resumed_loss" in report:
        rows["stopped and resumed"] = "at step {stopped_at}, and ended at {resumed_loss:.3f}".format_map(report)
    if report["device"]:
        rows["peak memory"] = f"{report['peak_memory_gib']:.1f} GiB"
    verdict = f"The check {'passed' if report['ok'] else 'failed'}, in {report['seconds']:.0f} s."
    return report, "\n".join([table(rows), "", *report["problems"], verdict])


def train(args: Namespace, monitor: Monitor) -> Result:
    from jax_mlm.intervals import with_bounds
    from jax_mlm.reports.samples import held_out_examples
    from jax_mlm.runs.run_dir import RunDir
    from jax_mlm.training.builder import early_config
    from jax_mlm.training.logger import format_metrics
    from jax_mlm.training.train import run_stages

    request = _request(args)
    if args.owns_process:
        use_a_device_for_each_core(early_config(request))
    run, job = run_stages(request, monitor)
    if not job.hosts.is_main:
        return None, ""
    # The samples need the checkpoint. With several hosts all must read it together, but the others have returned.
    shows = job.hosts.count == 1 and not job.config.example_format
    examples = held_out_examples(RunDir(job.config.run_dir)) if shows else []
    lines = ["", "Held-out sentences, each with one word masked:"] * bool(examples)
    for example in examples:
        lines.append(f"  {example['text']}")
        lines.append(f"    guesses: {', '.join(example['guesses'])}  (it was: {example['answer']})")
    lines += ["", f"Done: {run.step:,} steps, in {run.folder}"]
    if run.metrics and job.objective.metric:
        lines.append(
            f"Step {run.metrics['step']:,} was the best, and load and export use it: {format_metrics(run.metrics)}"
        )
    elif "unigram_loss" in run.metrics and run.metrics[job.objective.text_loss] is not None:
        name, unigram = job.objective.text_loss, run.metrics["unigram_loss"]
        loss = with_bounds(run.metrics)[name]
        lines.append(f"Held-out {name.replace('_', ' ')} {loss}, against a unigram loss of {unigram:.4f}")
    return {"run_dir": run.folder, "step": run.step, "validation": run.metrics, "examples": examples}, lines_of(lines)


def prepare(args: Namespace, monitor: Monitor) -> Result:
    from jax_mlm.training.train import prepare

    result = prepare(_request(args), monitor)
    stages = result.get("stages", [result])
    examples = dict.fromkeys(_removed_examples(*x) for own in stages for x in own["removed_examples"].items())
    return result, "\n\n".join([*(table(_corpus_rows(own)) for own in stages), *examples])


def _stage_row(result: dict[str, Any]) -> dict[str, Any]:
    return {"stage": result["stage"]} if "stage" in result else {}


def _corpus_rows(result: dict[str, Any]) -> dict[str, Any]:
    held, full = result["validation"], result["packing_efficiency"]
    unit = "examples" if full is None else "documents"
    rows = _stage_row(result) | {unit: f"{result['documents']:,}", "tokens": f"{result['tokens']:,}"}
    if full is not None:
        rows["rows"] = f"{result['rows']:,}, {full:.2%} full"
    rows["bytes per token"] = f"{result['bytes_per_token']:.2f}"
    rows["unknown tokens"] = f"{result['unknown_share']:.2%}"
    rows["held out"] = f"{held['documents']:,} {unit}, {held['tokens']:,} tokens" if held else "nothing"
    rows["skipped"] = f"{result['empty']:,} empty and {result['broken']:,} broken records"
    rows |= {f"removed by {stage}": f"{count:,} documents" for stage, count in result["removed"].items()}
    for number, source in enumerate(result["sources"] if len(result["sources"]) > 1 else (), 1):
        rows[f"source {number}"] = "{share:6.1%} of the rows, from {tokens:,} tokens of {path}".format_map(source)
    rows |= {"tokenizer": result["tokenizer"]} if result["tokenizer"] else {}
    return rows | {"cache": ", ".join(result["caches"])}


def _removed_examples(stage: str, examples: list[dict[str, str]]) -> str:
    lines = (f"  ({example['reason']}) {' '.join(example['text'].split())}" for example in examples)
    return lines_of([f"Some documents that {stage} removed begin:", *lines])


def plan(args: Namespace, monitor: Monitor) -> Result:
    from jax_mlm.preflight.plan import plan

    result = plan(_request(args), args.target, args.utilisation, monitor)
    tables = [_stage_row(own) | _target_rows(own) for own in result.get("stages", [result]) if args.target]
    data = result["data"]
    tables += [_source_rows(source, data["cache_dir"]) | _epoch_rows(source) for source in data["sources"]]
    return result, "\n\n".join(map(table, tables))


def _epoch_rows(source: dict[str, Any]) -> dict[str, Any]:
    if "epochs" not in source:
        return {}
    number, basis = f"{source['epochs']:,.2f}", f"of its {source.get('tokens', 0):,} prepared tokens"
    if not source["prepared"]:
        number, basis = f"very roughly {number}", "of it; after `jax-mlm prepare`, the figure is exact"
    rows = {"epochs": f"{number} {basis}"} | (
        {"share": f"{source['share']:.1%} of the rows"} if "share" in source else {}
    )
    uses = source.get("uses", ())
    return rows | {f"stage {x['stage']}": "{share:.1%} of the rows, {epochs:,.2f} epochs".format_map(x) for x in uses}


def _source_rows(source: dict[str, Any], cache_dir: str) -> dict[str, Any]:
    from rich.filesize import decimal

    if "note" in source:
        return {"source": source["path"], "size": source["note"]}
    download = "nothing"
    if source["download_bytes"]:
        download = f"{decimal(source['download_bytes'])}, with at most {decimal(source['temporary_bytes'])} of it on a "
        download += "host's disk at a time"
    return {
        "source": source["pinned"] or source["path"],
        "size": f"{source['files']:,} file(s) of {decimal(source['bytes'])}, very roughly "
        f"{float(format(source['estimated_tokens'], '.2g')):,.0f} tokens",
        "download": download,
        "store": f"about {decimal(source['estimated_cache_bytes'])} of tokens, in {cache_dir}",
    }


def _target_rows(result: dict[str, Any]) -> dict[str, Any]:
    used = "more than all" if result["memory_gib"] is None else f"{result['memory_gib']:.1f}"
    rows = {
        "target": f"{result['target']}, {result['chips']} chips, {result['microbatches']} microbatch(es) a step",
        "memory per chip": f"{used} of {result['capacity_gib']:.0f} GiB: "
        + ("fits" if result["fits"] else f"does not fit. {result['advice']}"),
        "parameters": f"{result['parameters']:,}",
        "FLOPs per step": f"{result['flops_per_step']:.3g}",
        "time": "depends on the corpus; set train.steps or train.tokens",
    }
    if result["hours"] is not None:
        rows["time"] = "{hours:,.1f} hours for {steps:,} steps, if utilisation is {utilisation:.0%}".format_map(result)
    if "collectives" in result:
        rows["collectives"] = ", ".join(f"{count} {name}" for name, count in result["collectives"].items()) or "none"
        rows["attention"] = "Splash" if result["splash"] else "XLA"
    return rows
