"""The command `mutations`."""

import csv
import io
import os
import re
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from jax_mlm.cli.output import Result
from jax_mlm.data import Source
from jax_mlm.evaluation.mutation_scans import Mutation, WildType, read_mutations, read_wild_type
from jax_mlm.inference.load import read_model
from jax_mlm.inference.model import Model
from jax_mlm.inference.mutations import single_substitutions
from jax_mlm.intervals import with_bounds
from jax_mlm.metrics import score_outcomes
from jax_mlm.utils import Monitor, require
from jax_mlm.utils.storage import as_path, write_bytes

FEWEST_MEASURED = 3
_TYPED = re.compile(r"[A-Z*\s-]+")


def mutations(args: Namespace, monitor: Monitor) -> Result:
    require(not (args.output and as_path(args.output).exists()), f"{args.output} exists already. Name a new file")
    sequence, first = _wild_type(args, monitor)
    given = _given_mutations(args, monitor)
    model = Model(read_model(args.model, args.step, monitor), args.dtype)
    given = given or list(map(Mutation, single_substitutions(model.pretrained.tokenizer, sequence, first)))
    scores = model.score_mutations(sequence, [mutation.name for mutation in given], first=first)

    rows: list[dict[str, Any]] = [
        {"mutant": mutation.name, "score": score} for mutation, score in zip(given, scores, strict=True)
    ]
    if any(mutation.measured is not None for mutation in given):
        rows = [row | {"measured": mutation.measured} for row, mutation in zip(rows, given, strict=True)]
    if args.output:
        _write_table(args.output, rows)
        lines = [f"Wrote {len(rows):,} scores to {args.output}"]
    else:
        lines = [f"{row['mutant']:<8} {row['score']:8.4f}" for row in rows]
    correlation = _correlation(rows, monitor)
    if correlation:
        lines.append(
            f"Spearman {with_bounds(correlation)['spearman']}, over {correlation['examples']:,} measured mutations"
        )
    return correlation | {"mutations": rows}, "\n".join(lines)


def _wild_type(args: Namespace, monitor: Monitor) -> WildType:
    """Capitals are a sequence, unless a file has that name. Small letters would make a mistyped name a protein."""
    name = args.sequence
    is_typed = _TYPED.fullmatch(name) and not os.path.isfile(name)
    found = WildType(name.removesuffix("*"), 1) if is_typed else read_wild_type(name)
    if args.first is not None:
        return found._replace(first=args.first)
    if found.first != 1:
        monitor.note(f"The residues are numbered from {found.first}, as the header in {name} says.")
    return found


def _given_mutations(args: Namespace, monitor: Monitor) -> list[Mutation]:
    require(not (args.input and args.mutations), "give either mutations or --input PATH")
    if args.input:
        return read_mutations(Source(args.input, field=args.field, label=args.label), monitor)
    for argument in args.mutations:
        require(
            not os.path.isfile(argument), f"{argument} is a file. To read mutations from it, write --input {argument}"
        )
    require(not (args.field or args.label), "--field and --label name columns of --input")
    return list(map(Mutation, args.mutations))


def _correlation(rows: Sequence[dict[str, Any]], monitor: Monitor) -> dict[str, Any]:
    measured = [row for row in rows if row.get("measured") is not None]
    if not measured:
        return {}
    if len(measured) < FEWEST_MEASURED or len({row["measured"] for row in measured}) == 1:
        monitor.note(f"A correlation needs at least {FEWEST_MEASURED} measured values, which are not all equal.")
        return {}
    metrics = score_outcomes([row["measured"] for row in measured], [row["score"] for row in measured]).with_intervals()
    return {name: value for name, value in metrics.items() if not name.startswith("pearson")}


def _write_table(path: str, rows: Sequence[dict[str, Any]]) -> None:
    text = io.StringIO()
    delimiter = "\t" if path.lower().endswith(".tsv") else ","
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_bytes(as_path(path), text.getvalue().encode())
