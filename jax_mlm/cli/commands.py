"""The commands. Each returns its result as data, for --json, and as text."""

import json
import sys
import textwrap
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import jax_mlm
from jax_mlm.cli.output import Result, lines_of, table
from jax_mlm.utils import Monitor, printable, require
from jax_mlm.utils.storage import as_path

if TYPE_CHECKING:
    from jax_mlm.inference.model import Model


def export(args: Namespace, monitor: Monitor) -> Result:
    from jax_mlm.inference.export import export
    from jax_mlm.inference.load import read_model

    folder = args.folder if args.folder.startswith("hf:") else str(as_path(args.folder))
    result = export(read_model(args.model, args.step, monitor), folder, args.onnx, args.int8, args.public)
    return {"folder": folder} | asdict(result), lines_of([*result.notes, f"Exported to {folder}"])


def fill(args: Namespace, monitor: Monitor) -> Result:
    from jax_mlm.inference.generate import visible

    masks = jax_mlm.load(args.model, step=args.step).fill(args.text, args.top_k)
    blocks = [lines_of(f"  {candidate.score:6.1%}  {visible(candidate.text)}" for candidate in mask) for mask in masks]
    blocks = [f"Mask {number}\n{block}" for number, block in enumerate(blocks, 1)]
    return [[asdict(candidate) for candidate in mask] for mask in masks], "\n".join(blocks)


def _read_options(args: Namespace) -> dict[str, Any]:
    """An option that is not given is None."""
    options = {name: getattr(args, name) or None for name in ("documents", "encoding", "skip_broken")}
    return options | {"field": tuple(args.field or ()) or None}


def index(args: Namespace, monitor: Monitor) -> Result:
    from jax_mlm.search.indexing import IndexSettings, update_index

    prefixes = {"query_prefix": args.query_prefix, "document_prefix": args.document_prefix}
    options = _read_options(args)
    settings = IndexSettings(args.model, args.source, args.step, args.language, args.dtype, prefixes, options)
    done = asdict(update_index(settings, args.output, monitor))
    summary = "{passages:,} passages of {files:,} file(s), of which {embedded:,} were embedded now".format_map(done)
    return {"output": args.output} | done, printable(f"{args.output} holds {summary}.")


def search(args: Namespace, monitor: Monitor) -> Result:
    hits = jax_mlm.open_index(args.index).search(args.query, args.top_k, mode=args.mode, rerank=args.rerank)
    blocks = []
    for hit in hits:
        record = "" if hit.record is None else f", record {hit.record}"
        lines = textwrap.wrap(" ".join(hit.text.split()), 116, initial_indent="    ", subsequent_indent="    ")
        blocks.append(lines_of([f"{hit.score:.3f}  {hit.source}{record}, characters {hit.start} to {hit.end}", *lines]))
    return [asdict(hit) for hit in hits], "\n\n".join(blocks) or "No passage has any of the query's terms."


def _stream(args: Namespace, monitor: Monitor, kind: str = "text") -> tuple["Model", Iterator[list[Any]]]:
    """The model, and its inputs in chunks. `kind` is as for `input_chunks`."""
    from jax_mlm.data.config import Source
    from jax_mlm.data.readers.fields import Text
    from jax_mlm.inference.load import read_model
    from jax_mlm.inference.model import Model, reporting_truncation
    from jax_mlm.inference.streaming import input_chunks

    require(bool(args.texts) != bool(args.input), "give either texts or --input PATH")
    pretrained = read_model(args.model, args.step, monitor)
    chunks: Iterator[list[Any]] = iter([list(map(Text, args.texts)) if kind == "identified" else args.texts])
    if "pairs" in args and not args.entities and (head := pretrained.heads.classifier):
        kind = "words" if not head.pooling else "pairs" if args.pairs or pretrained.texts == 2 else "text"
    if args.input:
        chunks = input_chunks(Source(args.input, **_read_options(args)), monitor, kind)
    elif kind == "pairs":
        require(len(args.texts) % 2 == 0, f"{args.model} reads pairs, so give an even number of texts")
        chunks = iter([list(zip(args.texts[::2], args.texts[1::2], strict=True))])
    model = Model(pretrained, args.dtype)
    model.max_length = args.max_length or model.max_length

    def counted() -> Iterator[list[Any]]:
        with reporting_truncation(model, monitor):
            yield from chunks

    return model, counted()


def _print_streamed(lines: Iterator[str], as_array: bool) -> Result:
    """Prints each result as it arrives. With `as_array`, the lines are JSON values and are wrapped in one array."""
    first = next(lines, "")
    sys.stdout.write("[" * as_array + first)
    sys.stdout.writelines(f"{',' * as_array}\n{line}" for line in lines)
    print("]" * as_array)
    return None, ""


def embed(args: Namespace, monitor: Monitor) -> Result:
    from jax_mlm.inference.streaming import plain_rows
    from jax_mlm.inference.vector_files import write_vectors

    model, chunks = _stream(args, monitor, "identified")
    vectors_of = partial(model.embed, role=args.role, prompt_name=args.prompt_name, batch_size=args.batch_size)
    embedded = (([own.id for own in chunk], vectors_of([own.text for own in chunk])) for chunk in chunks)
    if model.form != "dense":
        require(not args.output, f"--output holds one dense vector for each text, which {args.model} does not give")
        rows = (row for _, vectors in embedded for row in plain_rows(model, vectors))
        return _print_streamed(map(json.dumps, rows), args.json)
    if args.output:
        count, width = write_vectors(args.output, embedded)
        result = {"output": args.output, "texts": count, "width": width, "truncated": model.truncated}
        return result, f"Wrote {count:,} vectors of width {width} to {printable(args.output)}"
    return _print_streamed((json.dumps(row.tolist()) for _, vectors in embedded for row in vectors), args.json)


def rerank(args: Namespace, monitor: Monitor) -> Result:
    require(args.top_k is None or args.top_k >= 1, f"--top-k must be at least 1, got {args.top_k}")
    model, chunks = _stream(args, monitor)
    best: list[tuple[float, int, str]] = []
    seen = 0
    for texts in chunks:
        for item in model.rerank(args.query, texts, windows=args.windows, batch_size=args.batch_size):
            best.append((-item.score, seen + item.index, " ".join(texts[item.index][:100].split())))
        best, seen = sorted(best)[: args.top_k], seen + len(texts)
    result = [{"index": index, "score": -score} for score, index, _ in best]
    return result, "\n".join(f"{-score:8.3f}  {index:>5}  {start}" for score, index, start in best)


def predict(args: Namespace, monitor: Monitor) -> Result:
    model, chunks = _stream(args, monitor)

    def line(result: Any) -> str:
        if args.json:
            return json.dumps(result, default=asdict)
        if isinstance(result, str):
            return printable(" ".join(result.split()))
        if args.entities:
            rows = ((x.start, x.end, printable(x.label), f"{x.score:.4f}", printable(x.text)) for x in result)
            return "".join("\t".join(map(str, row)) + "\n" for row in rows)
        if isinstance(result, list):
            return "".join(f"{printable(tagged.word)}\t{printable(tagged.label)}\n" for tagged in result)
        if hasattr(result, "labels"):
            return "\t".join(f"{printable(label)}\t{result.probabilities[label]:.4f}" for label in result.labels)
        return f"{result.score:.4f}" if result.label is None else f"{printable(result.label)}\t{result.score:.4f}"

    answer = partial(model.entities if args.entities else model.predict, batch_size=args.batch_size)
    return _print_streamed((line(result) for inputs in chunks for result in answer(inputs)), args.json)


def evaluate(args: Namespace, monitor: Monitor) -> Result:
    from jax_mlm.evaluation.evaluate import evaluate_model
    from jax_mlm.intervals import with_bounds

    result = evaluate_model(args.model, args.step, args.settings, monitor)
    return result, table(with_bounds(result))


def compare(args: Namespace, monitor: Monitor) -> Result:
    from jax_mlm.evaluation.compare import compare_models
    from jax_mlm.evaluation.training_data import LARGE_SHARE

    result = compare_models([args.a, args.b], [args.step_a, args.step_b], args.settings, monitor)
    rows = {name: result[name] for name in ("task", "metric")} | {
        "examples": f"{result['examples']:,}",
        "A": f"{result['a']:.4f}  {args.a}",
        "B": f"{result['b']:.4f}  {args.b}",
        "B less A": "{difference:+.4f} (95% interval: {low:+.4f} to {high:+.4f})".format_map(result),
    }
    rows |= {name: f"{score:.4f}" for name, score in result.items() if name.startswith("bm25_")}
    verdict = "These examples cannot tell the two apart: the interval includes 0."
    if result["better"]:
        verdict = f"{result['better'].upper()} is better on these examples."
    shares = {letter: result.get(f"{letter.lower()}_trained_share", 0) for letter in "AB"}
    seen = [f"{letter} was trained on {share:.0%} of these examples." for letter, share in shares.items() if share]
    if max(shares.values()) > LARGE_SHARE:
        verdict = "So they cannot show which model is better. Set data.validation to data that neither has seen."
    return result, f"{table(rows)}\n\n{' '.join([*seen, verdict])}"


def report(args: Namespace, monitor: Monitor) -> Result:
    from jax_mlm.reports.report import write_report

    warnings = write_report(args.runs, args.output, monitor)
    lines = [f"{name}: {message}" for name, messages in warnings.items() for message in messages]
    return {"output": args.output, "warnings": warnings}, lines_of([*lines, f"Wrote {args.output}"])
