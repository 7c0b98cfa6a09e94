"""The commands that use a trained model: `fill`, `score`, `embed`, `rerank`, `predict`, `answer` and `export`."""

import json
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

from jax_mlm.cli.arguments import read_options
from jax_mlm.cli.output import Result, lines_of, print_streamed
from jax_mlm.data import Source
from jax_mlm.inference.answering import Answer
from jax_mlm.inference.export import export as export_model
from jax_mlm.inference.generate import visible
from jax_mlm.inference.load import read_model
from jax_mlm.inference.model import Model, reporting_truncation
from jax_mlm.inference.predictions import MultiLabelPrediction, Prediction
from jax_mlm.inference.scoring import ScoredText, ScoredToken
from jax_mlm.inference.streaming import (
    Chunk,
    InputKind,
    as_chunk,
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
    results = model.fill(args.text, args.top_k, targets=_listed(args.targets))
    data = [[list(map(asdict, candidates)) for candidates in masks] for masks in results]
    lines = []
    for text, masks in zip(args.text, results, strict=True):
        if len(results) > 1:
            lines.append(text)
        for number, candidates in enumerate(masks, 1):
            lines.append(f"Mask {number}")
            lines += [f"  {_percent(candidate.score):>7}  {visible(candidate.text)}" for candidate in candidates]
    return data[0] if len(results) == 1 else data, lines_of(lines)


def score(args: Namespace, monitor: Monitor) -> Result:
    model = _open_model(args, monitor)

    def lines() -> Iterator[str]:
        for texts, ids in _inputs(args, "text", monitor):
            for result, record_id in _with_ids(model.score(texts, batch_size=args.batch_size), ids):
                if args.json:
                    yield _as_json(result, record_id, "score")
                else:
                    yield _as_lines(result.tokens if args.tokens else result, record_id)

    return print_streamed(lines(), args.json)


def embed(args: Namespace, monitor: Monitor) -> Result:
    model = _open_model(args, monitor)
    chunks = _inputs(args, "text", monitor)
    embedded = embedded_chunks(model, chunks, role=args.role, prompt_name=args.prompt_name, batch_size=args.batch_size)
    with reporting_truncation(model, monitor):
        if not args.output:
            rows = (row for ids, vectors in embedded for row in _with_ids(plain_rows(model, vectors), ids))
            return print_streamed((_as_json(row, row_id, "vector") for row, row_id in rows), args.json)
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
    labels = _listed(args.labels)
    require(not (labels and (args.entities or args.pairs)), "--labels is for single texts, not --entities or --pairs")
    model = _open_model(args, monitor)
    method = model.entities if args.entities else partial(model.predict, labels=labels)
    kind = "text" if args.entities or labels else input_kind(model, args.pairs)
    result_name = "entities" if args.entities else kind  # A tagger gives "words", and an encoder-decoder "text".

    def lines() -> Iterator[str]:
        for inputs, ids in _inputs(args, kind, monitor):
            for result, record_id in _with_ids(method(inputs, batch_size=args.batch_size), ids):
                yield _as_json(result, record_id, result_name) if args.json else _as_lines(result, record_id)

    with reporting_truncation(model, monitor):
        return print_streamed(lines(), args.json)


def answer(args: Namespace, monitor: Monitor) -> Result:
    require(args.question or args.input, "give a question and its context, or --input PATH")
    model = _open_model(args, monitor)
    answers = partial(model.answer, may_abstain=args.may_abstain, batch_size=args.batch_size)
    if len(args.texts) == 1:
        result = answers(args.question, args.texts[0])
        return (asdict(result), "") if args.json else print_streamed(iter([_as_text(result)]), as_array=False)

    def lines() -> Iterator[str]:
        for inputs, ids in _inputs(args, "contexts" if args.question else "questions", monitor):
            contexts, questions = (inputs, args.question) if args.question else zip(*inputs, strict=True)
            for result, record_id in _with_ids(answers(questions, contexts), ids):
                yield _as_json(result, record_id, "answer") if args.json else _as_lines(result, record_id)

    return print_streamed(lines(), args.json)


def export(args: Namespace, monitor: Monitor) -> Result:
    folder = args.folder if args.folder.startswith("hf:") else str(as_path(args.folder))
    model = read_model(args.model, args.step, monitor)
    exported = export_model(model, folder, args.onnx, args.int8, args.public)
    return {"folder": folder} | asdict(exported), lines_of([*exported.notes, f"Exported to {folder}"])


def _listed(names: str | None) -> list[str] | None:
    return None if names is None else [name.strip() for name in names.split(",")]


def _percent(probability: float) -> str:
    """Unlikely targets must still be told apart."""
    return f"{probability:.1%}" if probability >= 0.001 else f"{probability:.1e}"


def _open_model(args: Namespace, monitor: Monitor) -> Model:
    # This is checked first, because the model may need a long download.
    require(bool(args.texts) != bool(args.input), "give either texts or --input PATH")
    model = Model(read_model(args.model, args.step, monitor), args.dtype)
    if args.max_length:
        model.max_length = args.max_length
    return model


def _inputs(args: Namespace, kind: InputKind, monitor: Monitor) -> Iterator[Chunk]:
    """Chunks of inputs, from `--input` or from the command line."""
    if args.input:
        return input_chunks(Source(args.input, **read_options(args)), monitor, kind)
    if kind == "pairs":
        require(len(args.texts) % 2 == 0, f"{args.model} reads pairs, so give an even number of texts")
    return iter([as_chunk(args.texts, kind)])


def _with_ids(results: Iterable[Any], ids: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Among records that have ids, one that has none gets an empty one, so that all results have the same form."""
    if any(record_id is not None for record_id in ids):
        ids = ["" if record_id is None else record_id for record_id in ids]
    return zip(results, ids, strict=True)


def _as_json(result: Any, record_id: Any, name: str) -> str:
    """With an id, a result that has no fields of its own is put beside it, under `name`."""
    if record_id is None:
        return json.dumps(result, default=asdict)
    fields = asdict(result) if isinstance(result, Prediction | ScoredText | Answer) else {name: result}
    # A table's id can be of a type that JSON lacks, such as a date.
    plain_id = record_id if isinstance(record_id, int | float) else str(record_id)
    return json.dumps({"id": plain_id} | fields, default=asdict)


def _as_lines(result: Any, record_id: Any) -> str:
    """`_as_text`, with any id in a first column."""
    text = _as_text(result)
    if record_id is None:
        return text
    column = printable(" ".join(str(record_id).split()))
    if isinstance(result, list):
        return "".join(f"{column}\t{line}\n" for line in text.split("\n")[:-1])
    return f"{column}\t{text}"


def _as_text(result: Any) -> str:
    """One input's result from `Model.predict`, `entities`, `answer` or `score`, with tabs between the columns."""
    if isinstance(result, str):
        return printable(" ".join(result.split()))
    if isinstance(result, list):  # A line for each word, entity or token, and then a blank line.
        return "".join(_item_line(item) + "\n" for item in result)
    if isinstance(result, ScoredText):
        return f"{result.log_likelihood:.4f}\t{len(result.tokens)}"
    if isinstance(result, Answer):
        return f"{result.start}\t{result.end}\t{result.score:.4f}\t{_as_text(result.text)}"
    if isinstance(result, MultiLabelPrediction):
        return "\t".join(f"{printable(label)}\t{result.probabilities[label]:.4f}" for label in result.labels)
    if result.label is None:
        return f"{result.score:.4f}"
    return f"{printable(result.label)}\t{result.score:.4f}"


def _item_line(item: Entity | Tagged | ScoredToken) -> str:
    if isinstance(item, ScoredToken):
        return f"{item.log_likelihood:.4f}\t{printable(visible(item.token))}"
    if isinstance(item, Entity):
        return f"{item.start}\t{item.end}\t{printable(item.label)}\t{item.score:.4f}\t{printable(item.text)}"
    return f"{printable(item.word)}\t{printable(item.label)}"
