"""The commands `index` and `search`."""

import textwrap
from argparse import Namespace
from dataclasses import asdict

from jax_mlm.cli.arguments import read_options
from jax_mlm.cli.output import Result, lines_of
from jax_mlm.inference.answering import Answer
from jax_mlm.inference.load import load
from jax_mlm.search.index import Hit, open_index
from jax_mlm.search.indexing import IndexSettings, update_index
from jax_mlm.utils import Monitor, printable

LINE_WIDTH = 116
INDENT = "    "


def index(args: Namespace, monitor: Monitor) -> Result:
    settings = IndexSettings(
        model=args.model,
        source=args.source,
        step=args.step,
        language=args.language,
        dtype=args.dtype,
        prefixes={"query_prefix": args.query_prefix, "document_prefix": args.document_prefix},
        options=read_options(args),
    )
    indexed = update_index(settings, args.output, monitor)
    text = (
        f"{args.output} holds {indexed.passages:,} passages of {indexed.files:,} file(s), "
        f"of which {indexed.embedded:,} were embedded now."
    )
    return {"output": args.output} | asdict(indexed), printable(text)


def search(args: Namespace, monitor: Monitor) -> Result:
    hits = open_index(args.index).search(args.query, args.top_k, mode=args.mode, rerank=args.rerank)
    if not hits:
        return [], "No passage has any of the query's terms."
    if not args.answer:
        return [asdict(hit) for hit in hits], "\n\n".join(map(_hit_text, hits))
    reader = load(args.answer, dtype="float32")
    answers = reader.answer(args.query, [hit.text for hit in hits], may_abstain=args.may_abstain)
    data = [asdict(hit) | {"answer": asdict(answer)} for hit, answer in zip(hits, answers, strict=True)]
    return data, "\n\n".join(map(_hit_text, hits, answers))


def _hit_text(hit: Hit, answer: Answer | None = None) -> str:
    place = hit.source if hit.record is None else f"{hit.source}, record {hit.record}"
    lines = [f"{hit.score:.3f}  {place}, characters {hit.start} to {hit.end}"]
    passage = hit.text
    if answer and answer.text:
        # Its score is not shown, because it does not say which of the passages has the right answer.
        lines += _wrapped(f"Answer: {answer.text}")
        passage = f"{passage[: answer.start]}[[{answer.text}]]{passage[answer.end :]}"
    return lines_of([*lines, *_wrapped(passage)])


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(" ".join(text.split()), LINE_WIDTH, initial_indent=INDENT, subsequent_indent=INDENT)
