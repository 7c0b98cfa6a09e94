"""The commands `index` and `search`."""

import textwrap
from argparse import Namespace
from dataclasses import asdict

from jax_mlm.cli.arguments import read_options
from jax_mlm.cli.output import Result, lines_of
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
    return [asdict(hit) for hit in hits], "\n\n".join(map(_hit_text, hits))


def _hit_text(hit: Hit) -> str:
    place = hit.source if hit.record is None else f"{hit.source}, record {hit.record}"
    heading = f"{hit.score:.3f}  {place}, characters {hit.start} to {hit.end}"
    passage = " ".join(hit.text.split())
    return lines_of([heading, *textwrap.wrap(passage, LINE_WIDTH, initial_indent=INDENT, subsequent_indent=INDENT)])
