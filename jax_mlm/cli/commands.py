"""The commands. Each returns its result as data, for --json, and as text."""

import json
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from jax_mlm.errors import require
from jax_mlm.monitor import Monitor

if TYPE_CHECKING:
    from jax_mlm.runs.model import Model

Result = tuple[Any, str]


def _settings(args: Namespace) -> dict[str, Any]:
    from jax_mlm.runs.parsing import read_settings

    named = bool(args.settings) and "=" not in args.settings[0]
    return read_settings(args.settings[0] if named else None, args.settings[named:])


def _table(rows: dict[str, Any]) -> str:
    width = max(map(len, rows))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in rows.items())


def train(args: Namespace, monitor: Monitor) -> Result:
    from jax_mlm.runs.examples import held_out_examples
    from jax_mlm.runs.loop import run_training

    run, job = run_training(_settings(args), monitor)
    if not job.hosts.leads:
        return None, ""
    # Reading the checkpoint back is a collective on several hosts, and the others have left.
    examples = held_out_examples(job) if job.hosts.count == 1 else []
    lines = ["", "Held-out sentences, each with one word masked:"] * bool(examples)
    for example in examples:
        lines += [
            f"  {example['text']}",
            f"    guesses: {', '.join(example['guesses'])}  (it was: {example['answer']})",
        ]
    lines += ["", f"Done: {run.step:,} steps, in {run.folder}"]
    if run.metrics and run.metrics[job.objective.text_loss] is not None:
        name = job.objective.text_loss
        lines.append(
            f"Held-out {name.replace('_', ' ')} {run.metrics[name]:.3f}, "
            f"against a unigram loss of {run.metrics['unigram_loss']:.3f}"
        )
    return {"run_dir": run.folder, "step": run.step, "validation": run.metrics, "examples": examples}, "\n".join(lines)


def prepare(args: Namespace, monitor: Monitor) -> Result:
    from jax_mlm.runs.job import prepare

    result = prepare(_settings(args), monitor)
    held = result["validation"]
    return result, _table(
        {name: f"{result[name]:,}" for name in ("documents", "tokens", "rows")}
        | {
            "packing efficiency": f"{result['packing_efficiency']:.2%}",
            "bytes per token": f"{result['bytes_per_token']:.2f}",
            "unknown tokens": f"{result['unknown_share']:.2%}",
            "held out": f"{held['documents']:,} documents, {held['tokens']:,} tokens" if held else "nothing",
            "skipped": f"{result['empty']:,} empty and {result['broken']:,} broken records",
            "cache": ", ".join(result["caches"]),
        }
    )


def plan(args: Namespace, monitor: Monitor) -> Result:
    from jax_mlm.runs.plan import plan

    result = plan(_settings(args), args.target, args.utilisation, monitor)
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
        rows["time"] = (
            f"{result['hours']:,.1f} hours for {result['steps']:,} steps, if utilisation is {result['utilisation']:.0%}"
        )
    if "collectives" in result:
        rows["collectives"] = ", ".join(f"{count} {name}" for name, count in result["collectives"].items()) or "none"
        rows["attention"] = "Splash" if result["splash"] else "XLA"
    return result, _table(rows)


def export(args: Namespace, monitor: Monitor) -> Result:
    from jax_mlm.hub.exporting import export_model
    from jax_mlm.runs.loading import read_model
    from jax_mlm.storage import as_path

    folder = as_path(args.folder)
    notes = export_model(read_model(args.model, args.step, monitor), folder)
    return {"folder": str(folder), "notes": notes}, "\n".join([*notes, f"Exported to {folder}"])


def fill(args: Namespace, monitor: Monitor) -> Result:
    from jax_mlm.runs.loading import load

    masks = load(args.model, step=args.step).fill(args.text, args.top_k)
    blocks = [
        "\n".join([f"Mask {n}", *(f"  {c.score:6.1%}  {c.text}" for c in mask)]) for n, mask in enumerate(masks, 1)
    ]
    return [[asdict(candidate) for candidate in mask] for mask in masks], "\n".join(blocks)


def _stream(args: Namespace, monitor: Monitor) -> tuple["Model", Iterator[list[str]]]:
    """The model, and the texts in chunks. Cut-off texts are reported once, at the end."""
    from jax_mlm.data.config import Source
    from jax_mlm.runs.loading import load
    from jax_mlm.runs.model import TruncationWarning
    from jax_mlm.runs.streaming import text_chunks

    require(bool(args.texts) != bool(args.input), "give either texts or --input PATH")
    source = args.input and Source(
        args.input, field=args.field, documents=args.documents, encoding=args.encoding, skip_broken=args.skip_broken
    )
    chunks = text_chunks(source, monitor) if source else [args.texts]
    model = load(args.model, step=args.step, dtype=args.dtype)
    model.max_length = args.max_length or model.max_length

    def counted() -> Iterator[list[str]]:
        with warnings.catch_warnings(action="ignore", category=TruncationWarning):
            yield from chunks
        if model.truncated:
            monitor.note(f"{model.truncated:,} text(s) were cut off at {model.max_length:,} tokens.")

    return model, counted()


def embed(args: Namespace, monitor: Monitor) -> Result:
    from jax_mlm.runs.streaming import write_vectors

    model, chunks = _stream(args, monitor)
    vectors = map(model.embed, chunks)
    if args.output:
        count, width = write_vectors(args.output, vectors)
        result = {"output": args.output, "texts": count, "width": width, "truncated": model.truncated}
        return result, f"Wrote {count:,} vectors of width {width} to {args.output}"
    # Streamed: a line per text, which --json wraps into one array.
    rows = (json.dumps(row.tolist()) for chunk in vectors for row in chunk)
    first = next(rows, "")
    sys.stdout.write("[" * args.json + first)
    sys.stdout.writelines(f"{',' * args.json}\n{row}" for row in rows)
    print("]" * args.json)
    return None, ""


def rerank(args: Namespace, monitor: Monitor) -> Result:
    require(args.top_k is None or args.top_k >= 1, f"--top-k must be at least 1, got {args.top_k}")
    model, chunks = _stream(args, monitor)
    best: list[tuple[float, int, str]] = []
    seen = 0
    for texts in chunks:
        best += [
            (-item.score, seen + item.index, " ".join(texts[item.index][:100].split()))
            for item in model.rerank(args.query, texts)
        ]
        best, seen = sorted(best)[: args.top_k], seen + len(texts)
    result = [{"index": index, "score": -score} for score, index, _ in best]
    return result, "\n".join(f"{-score:8.3f}  {index:>5}  {start}" for score, index, start in best)
