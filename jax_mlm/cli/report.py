"""The command `report`."""

from argparse import Namespace

from jax_mlm.cli.output import Result, lines_of
from jax_mlm.reports.report import write_report
from jax_mlm.utils import Monitor


def report(args: Namespace, monitor: Monitor) -> Result:
    warnings = write_report(args.runs, args.output, monitor)
    lines = []
    for run, messages in warnings.items():
        lines += [f"{run}: {message}" for message in messages]
    lines.append(f"Wrote {args.output}")
    return {"output": args.output, "warnings": warnings}, lines_of(lines)
