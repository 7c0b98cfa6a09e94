"""The results of `check`, `prepare` and `plan`, as the rows of tables."""

from typing import Any

from rich.filesize import decimal

Rows = dict[str, Any]


def check_rows(report: dict[str, Any]) -> Rows:
    """A check that failed early has only the first rows."""
    versions = [f"{name} {version}" for name, version in report["versions"].items()]
    rows = {"system": report["system"], "versions": ", ".join(versions)}
    if not report["device"]:
        return rows
    rows["device"] = "{devices} x {device} on {hosts} host(s), runtime {runtime}".format_map(report)
    for trial in report.get("kernels", ()):
        rows[f"{trial['kernel']}, {trial['layer'].lower()}"] = trial["result"]
    if report["attention"]:
        rows["trained"] = "{config} in {dtype}, {tokens_per_step:,} tokens a step".format_map(report)
        rows["chosen kernel"] = report["attention"]
        rows["held-out loss"] = "from {:.3f} to {:.3f}".format(*report["held_out_loss"])
        rows["speed"] = "{tokens_per_second:,.0f} tokens/s, {utilisation:.0%} utilisation".format_map(report)
    if "resumed_loss" in report:
        rows["stopped and resumed"] = "at step {stopped_at}, and ended at {resumed_loss:.3f}".format_map(report)
    rows["peak memory"] = f"{report['peak_memory_gib']:.1f} GiB"
    return rows


def corpus_rows(corpus: dict[str, Any]) -> Rows:
    is_packed = corpus["packing_efficiency"] is not None
    unit = "documents" if is_packed else "examples"
    rows = _stage_row(corpus)
    rows[unit] = f"{corpus['documents']:,}"
    rows["tokens"] = f"{corpus['tokens']:,}"
    if is_packed:
        rows["rows"] = f"{corpus['rows']:,}, {corpus['packing_efficiency']:.2%} full"
    rows["bytes per token"] = f"{corpus['bytes_per_token']:.2f}"
    rows["unknown tokens"] = f"{corpus['unknown_share']:.2%}"
    held_out = corpus["validation"]
    rows["held out"] = f"{held_out['documents']:,} {unit}, {held_out['tokens']:,} tokens" if held_out else "nothing"
    rows["skipped"] = f"{corpus['empty']:,} empty and {corpus['broken']:,} broken records"
    for cleaner, count in corpus["removed"].items():
        rows[f"removed by {cleaner}"] = f"{count:,} documents"
    if len(corpus["sources"]) > 1:
        for number, source in enumerate(corpus["sources"], 1):
            rows[f"source {number}"] = "{share:6.1%} of the rows, from {tokens:,} tokens of {path}".format_map(source)
    if corpus["tokenizer"]:
        rows["tokenizer"] = corpus["tokenizer"]
    rows["cache"] = ", ".join(corpus["caches"])
    return rows


def derived_rows(plan: dict[str, Any]) -> Rows:
    rows = _stage_row(plan) | plan["derived"]
    if "train.steps" in rows:
        rows["train.steps"] = f"about {rows['train.steps']:,}"
    return rows


def target_rows(plan: dict[str, Any]) -> Rows:
    used = "more than all" if plan["memory_gib"] is None else f"{plan['memory_gib']:.1f}"
    verdict = "fits" if plan["fits"] else f"does not fit. {plan['advice']}"
    rows = _stage_row(plan)
    rows["target"] = f"{plan['target']}, {plan['chips']} chips, {plan['microbatches']} microbatch(es) a step"
    rows["memory per chip"] = f"{used} of {plan['capacity_gib']:.0f} GiB: {verdict}"
    rows["parameters"] = f"{plan['parameters']:,}"
    rows["FLOPs per step"] = f"{plan['flops_per_step']:.3g}"
    if plan["hours"] is None:
        rows["time"] = "depends on the corpus; set train.steps or train.tokens"
    else:
        rows["time"] = "{hours:,.1f} hours for {steps:,} steps, if utilisation is {utilisation:.0%}".format_map(plan)
    if "collectives" in plan:
        rows["collectives"] = ", ".join(f"{count} {name}" for name, count in plan["collectives"].items()) or "none"
        rows["attention"] = "Splash" if plan["splash"] else "XLA"
    return rows


def source_rows(source: dict[str, Any], cache_dir: str) -> Rows:
    if "note" in source:
        return {"source": source["path"], "size": source["note"]} | _epoch_rows(source)
    download = "nothing"
    if source["download_bytes"]:
        at_once = decimal(source["temporary_bytes"])
        download = f"{decimal(source['download_bytes'])}, with at most {at_once} of it on a host's disk at a time"
    tokens = float(f"{source['estimated_tokens']:.2g}")  # Two digits are all that the estimate is worth.
    rows = {
        "source": source["pinned"] or source["path"],
        "size": f"{source['files']:,} file(s) of {decimal(source['bytes'])}, very roughly {tokens:,.0f} tokens",
        "download": download,
        "store": f"about {decimal(source['estimated_cache_bytes'])} of tokens, in {cache_dir}",
    }
    return rows | _epoch_rows(source)


def _epoch_rows(source: dict[str, Any]) -> Rows:
    if "epochs" not in source:
        return {}
    epochs = f"{source['epochs']:,.2f}"
    if source["prepared"]:
        rows = {"epochs": f"{epochs} of its {source['tokens']:,} prepared tokens"}
    else:
        rows = {"epochs": f"very roughly {epochs} of it; after `jax-mlm prepare`, the figure is exact"}
    if "share" in source:
        rows["share"] = f"{source['share']:.1%} of the rows"
    for use in source.get("uses", ()):
        rows[f"stage {use['stage']}"] = "{share:.1%} of the rows, {epochs:,.2f} epochs".format_map(use)
    return rows


def _stage_row(result: dict[str, Any]) -> Rows:
    return {"stage": result["stage"]} if "stage" in result else {}
