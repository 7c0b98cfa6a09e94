"""The commands `evaluate` and `compare`."""

from argparse import Namespace
from typing import Any

from jax_mlm.cli.output import Result, columns, table
from jax_mlm.evaluation.breakdown_tables import TITLES, breakdown_tables
from jax_mlm.evaluation.compare import compare_models
from jax_mlm.evaluation.evaluate import evaluate_model
from jax_mlm.evaluation.training_data import LARGE_SHARE
from jax_mlm.intervals import with_bounds
from jax_mlm.utils import Monitor

SHOWN_ROWS = 15


def evaluate(args: Namespace, monitor: Monitor) -> Result:
    scores = evaluate_model(args.model, args.step, args.settings, monitor)
    overall = {name: value for name, value in scores.items() if name not in TITLES}
    blocks = [table(with_bounds(overall))]
    for title, header, rows in breakdown_tables(scores, SHOWN_ROWS):
        blocks.append(f"{title}:\n{columns([header, *rows])}")
    if any(len(scores.get(name, ())) > SHOWN_ROWS for name in TITLES):
        blocks.append("--json gives the longer lists.")
    return scores, "\n\n".join(blocks)


def compare(args: Namespace, monitor: Monitor) -> Result:
    result = compare_models([args.a, args.b], [args.step_a, args.step_b], args.settings, monitor)
    rows = {
        "task": result["task"],
        "metric": result["metric"],
        "examples": f"{result['examples']:,}",
        "A": f"{result['a']:.4f}  {args.a}",
        "B": f"{result['b']:.4f}  {args.b}",
        "B less A": f"{result['difference']:+.4f} (95% interval: {result['low']:+.4f} to {result['high']:+.4f})",
    }
    for name, score in result.items():
        if name.startswith("bm25_"):
            rows[name] = f"{score:.4f}"
    return result, f"{table(rows)}\n\n{_verdict(result)}"


def _verdict(result: dict[str, Any]) -> str:
    trained_shares = {"A": result.get("a_trained_share", 0), "B": result.get("b_trained_share", 0)}
    sentences = []
    for model, share in trained_shares.items():
        if share:
            sentences.append(f"{model} was trained on {share:.0%} of these examples.")
    if max(trained_shares.values()) > LARGE_SHARE:
        sentences.append("So they cannot show which model is better.")
        sentences.append("Set data.validation to data that neither has seen.")
    elif result["better"]:
        sentences.append(f"{result['better'].upper()} is better on these examples.")
    else:
        sentences.append("These examples cannot tell the two apart: the interval includes 0.")
    return " ".join(sentences)
