"""The commands that use a trained model: `fill`, `embed`, `rerank`, `predict` and `export`."""

import json
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from jax_mlm.cli.arguments import read_options
from jax_mlm.cli.output import Result, lines_of, print_streamed
from jax_mlm.data import Source
from jax_mlm.inference.export import export as export_model
from jax_mlm.inference.generate import visible
from jax_mlm.inference.load import read_model
from jax_mlm.inference.model import Model, MultiLabelPrediction, reporting_truncation
from jax_mlm.inference.streaming import (
    InputKind,
    as_inputs,
    best_documents,
    embedded_chunks,
    input_chunks,
    input_kind,
    plain_rows,
)
from jax_mlm.inference.tagging import Entity, Tagged
from jax_mlm.inference.vector_files import write_vectors
from jax_mlm.utils import Monitor, printable, require
from jax_mlm.utils.storage import as_path


def fill(args: Namespace, monitor: Monitor) -> Result:
    model = Model(read_model(args.model, args.step, monitor), "float32")
    masks = model.fill(args.text, args.top_k)
    data = []
    lines = []
    for number, candidates in enumerate(masks, 1):
        data.append([asdict(candidate) for candidate in candidates])
        lines.append(f"Mask {number}")
        lines += [f"  {candidate.score:6.1%}  {visible(candidate.text)}" for candidate in candidates]
    return data, lines_of(lines)


def embed(args: Namespace, monitor: Monitor) -> Result:
    model = _open_model(args, monitor)
    chunks = _inputs(args, "identified", monitor)
    embedded = embedded_chunks(model, chunks, role=args.role, prompt_name=args.prompt_name, batch_size=args.batch_size)
    with reporting_truncation(model, monitor):
        if not args.output:
            rows = (row for _, vectors in embedded for row in plain_rows(model, vectors))
            return print_streamed(map(json.dumps, rows), args.json)
        is_dense = model.form == "dense"
        require(is_dense, f"--output holds one dense vector for each text, which {args.model} does not give")
        count, width = write_vectors(args.output, embedded)
    data = {"output": args.output, "texts": count, "width": width, "truncated": model.truncated}
    return data, f"Wrote {count:,} vectors of width {width} to {printable(args.output)}"


def rerank(args: Namespace, monitor: Monitor) -> Result:
    require(args.top_k is None or args.top_k >= 1, f"--top-k must be at least 1, got {args.top_k}")
    model = _open_model(args, monitor)
    chunks = _inputs(args, "text", monitor)
    with reporting_truncation(model, monitor):
        best = best_documents(model, args.query, chunks, args.top_k, windows=args.windows, batch_size=args.batch_size)
    data = [{"index": document.position, "score": document.score} for document in best]
    return data, lines_of(f"{document.score:8.3f}  {document.position:>5}  {document.excerpt}" for document in best)


def predict(args: Namespace, monitor: Monitor) -> Result:
    model = _open_model(args, monitor)
    method = model.entities if args.entities else model.predict
    kind = "text" if args.entities else input_kind(model, args.pairs)
    chunks = _inputs(args, kind, monitor)
    results = (result for inputs in chunks for result in method(inputs, batch_size=args.batch_size))
    format_result = _as_json if args.json else _as_text
    with reporting_truncation(model, monitor):
        return print_streamed(map(format_result, results), args.json)


def export(args: Namespace, monitor: Monitor) -> Result:
    folder = args.folder if args.folder.startswith("hf:") else str(as_path(args.folder))
    model = read_model(args.model, args.step, monitor)
    exported = export_model(model, folder, args.onnx, args.int8, args.public)
    return {"folder": folder} | asdict(exported), lines_of([*exported.notes, f"Exported to {folder}"])


def _open_model(args: Namespace, monitor: Monitor) -> Model:
    # This is checked first, because the model may need a long download.
    require(bool(args.texts) != bool(args.input), "give either texts or --input PATH")
    model = Model(read_model(args.model, args.step, monitor), args.dtype)
    if args.max_length:
        model.max_length = args.max_length
    return model


def _inputs(args: Namespace, kind: InputKind, monitor: Monitor) -> Iterator[list[Any]]:
    """Chunks of inputs, from `--input` or from the command line."""
    if args.input:
        return input_chunks(Source(args.input, **read_options(args)), monitor, kind)
    if kind == "pairs":
        require(len(args.texts) % 2 == 0, f"{args.model} reads pairs, so give an even number of texts")
    return iter([as_inputs(args.texts, kind)])


def _as_json(result: Any) -> str:
    return json.dumps(result, default=asdict)


def _as_text(result: Any) -> str:
    """One input's result from `Model.predict` or `Model.entities`, with tabs between the columns."""
    if isinstance(result, str):  # An encoder-decoder wrote it.
        return printable(" ".join(result.split()))
    if isinstance(result, list):  # A line for each word or entity, and then a blank line.
        return "".join(_tagger_line(item) + "\n" for item in result)
    if isinstance(result, MultiLabelPrediction):
        return "\t".join(f"{printable(label)}\t{result.probabilities[label]:.4f}" for label in result.labels)
    if result.label is None:
        return f"{result.score:.4f}"
    return f"{printable(result.label)}\t{result.score:.4f}"


def _tagger_line(item: Entity | Tagged) -> str:
    if isinstance(item, Entity):
        return f"{item.start}\t{item.end}\t{printable(item.label)}\t{item.score:.4f}\t{printable(item.text)}"
    return f"{printable(item.word)}\t{printable(item.label)}"
