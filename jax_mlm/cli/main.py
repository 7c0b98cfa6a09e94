"""Argument parsing and exit statuses. Nothing heavy is imported until a command runs."""

import argparse
import errno
import io
import json
import logging
import sys
from collections.abc import Sequence
from typing import Any

from jax_mlm.utils import InputError, TrainingError, import_plugins, printable

_COMMANDS = {
    "check": "test this machine with a short run, offline, and describe it for a bug report",
    "train": "pre-train or fine-tune a model, or resume its run",
    "prepare": "train the tokenizer and tokenize the corpus, as train would",
    "plan": "say what a run will download and store, and what memory and time it needs on a TPU slice",
    "evaluate": "score a model on held-out text, a labelled set or a retrieval set",
    "compare": "score two models on the same examples, and say whether one is better",
    "report": "write an HTML page that compares runs",
    "export": "write a model in Hugging Face's format, with or without ONNX, or publish it on the Hub",
    "index": "split documents into passages and embed them for search, or bring an index up to date",
    "search": "find the passages in an index that answer a query",
    "fill": "fill each [MASK] in a text",
    "embed": "turn texts into vectors",
    "rerank": "order documents by a cross-encoder's score for a query",
    "predict": "label texts with a classifier, tag their words, or generate text with an encoder-decoder",
}
_DOCUMENTS = "what one plain text is (default: a line, but each of several small files is one text)"
_PLUGIN = "import this module first, for a run with its own objective or encoder"
_SETTINGS = "a YAML file or a shipped config (default: modern_tiny), then overrides such as data.train=corpus.txt"


def parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    top = argparse.ArgumentParser(prog="jax-mlm", description="Train and use masked language models in JAX.")
    subparsers = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {name: subparsers.add_parser(name, help=text, description=text) for name, text in _COMMANDS.items()}
    for name, command in commands.items():
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_argument("--plugin", action="append", default=[], metavar="MODULE", help=_PLUGIN)
        if name in ("train", "prepare", "plan"):
            command.add_argument("settings", nargs="*", metavar="[CONFIG] key=value", help=_SETTINGS)
        elif name not in ("check", "compare", "report", "search"):
            command.add_argument("model", metavar="MODEL", help="a run folder, a Hugging Face folder or a Hub name")
            command.add_argument("--step", type=int, help="a run's kept step (default: the best, or else the newest)")
    commands["check"].add_argument("--folder", help="a folder for temporary files; all hosts must share it")
    commands["check"].add_argument("settings", nargs="*", metavar="distributed.KEY=value", help="as for train")
    commands["plan"].add_argument("--target", help="a slice to compile the step for, such as v5e-64")
    commands["plan"].add_argument("--utilisation", type=float, default=0.4, help="assumed MFU (default: 0.4)")
    commands["report"].add_argument("runs", nargs="+", metavar="RUN")
    commands["report"].add_argument("--output", default="report.html", metavar="FILE", help="default: report.html")
    commands["export"].add_argument("folder", metavar="FOLDER", help="a new or empty folder, or hf://OWNER/NAME")
    commands["export"].add_argument("--onnx", action="store_true", help="also write onnx/model.onnx")
    commands["export"].add_argument("--int8", action="store_true", help="quantise the ONNX file's weights")
    commands["export"].add_argument("--public", action="store_true", help="publish openly (default: privately)")
    commands["fill"].add_argument("text", metavar="TEXT")
    commands["fill"].add_argument("--top-k", type=int, default=5, help="candidates per mask (default: 5)")
    commands["index"].add_argument("source", metavar="SOURCE", help="a file, a folder, a glob or a BEIR folder")
    commands["index"].add_argument("--output", required=True, metavar="INDEX", help="a new folder, or an index")
    commands["index"].add_argument("--language", help="for stemming (default: the index's own, or else detected)")
    for role in ("query", "document"):
        commands["index"].add_argument(f"--{role}-prefix", metavar="TEXT", help=f"put before each {role} for the model")
    commands["search"].add_argument("index", metavar="INDEX")
    commands["search"].add_argument("query", metavar="QUERY")
    commands["search"].add_argument("--top-k", type=int, default=10, help="passages to show (default: 10)")
    commands["search"].add_argument("--mode", choices=["hybrid", "dense", "bm25"], help="default: hybrid")
    commands["search"].add_argument("--rerank", metavar="MODEL", help="reorder the best passages by a cross-encoder")
    commands["rerank"].add_argument("query", metavar="QUERY")
    for name in ("embed", "rerank", "predict", "index"):
        command, unit = commands[name], "what one plain text is (default: a file)" if name == "index" else _DOCUMENTS
        command.add_argument("--field", action="append", help="the text's field, by name or number; twice for a pair")
        command.add_argument("--documents", choices=["line", "block", "file"], help=unit)
        command.add_argument("--encoding", help="the input's encoding (default: detect it)")
        command.add_argument("--skip-broken", action="store_true", help="skip broken records, which get no result")
        command.add_argument("--dtype", choices=["float32", "bfloat16", "auto"], default="float32")
    for command in (commands["embed"], commands["rerank"], commands["predict"]):
        command.add_argument("texts", nargs="*", metavar="TEXT")
        command.add_argument("--input", metavar="PATH", help="read the texts from a file, folder or glob")
        command.add_argument("--max-length", type=int, help="cut texts off here (default: the model's limit)")
        command.add_argument("--batch-size", type=int, help="rows that run at once (default: by their length)")
    commands["embed"].add_argument("--prompt-name", help="add the model's prompt of this name")
    commands["predict"].add_argument("--entities", action="store_true", help="give a tagger's entities and offsets")
    commands["embed"].add_argument("--output", metavar="FILE", help="a new .npy file, or a .parquet file with ids")
    commands["rerank"].add_argument("--top-k", type=int, help="show only this many of the best documents")
    commands["embed"].add_argument("--role", choices=["query", "document"], help="add this role's prefix")
    commands["rerank"].add_argument("--windows", action="store_true", help="score a long document by its best part")
    commands["predict"].add_argument("--pairs", action="store_true", help="read each two texts as one pair")
    for letter in "ab":
        commands["compare"].add_argument(letter, metavar=letter.upper(), help="a model, as for evaluate")
        commands["compare"].add_argument(f"--step-{letter}", type=int, help=f"a kept step of the run {letter.upper()}")
    for command in (commands["evaluate"], commands["compare"]):
        command.add_argument("settings", nargs="*", metavar="key=value", help="such as data.validation=PATH")
    return top, commands


def _report_unraisable(event: Any) -> None:
    """When a checkpoint fails, each of TensorStore's other reads and writes ends with a traceback of no use."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Escape what the terminal cannot encode.
    sys.unraisablehook = _report_unraisable
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)  # It would log the same failures again at exit.
    top, commands = parsers()
    if not argv or argv[0] not in commands:
        top.parse_args(argv)  # Prints the help or the error, and exits.
    args = commands[argv[0]].parse_intermixed_args(argv[1:])
    from jax_mlm.cli import process

    args.owns_process = process.is_ours()
    if args.owns_process:
        process.set_up(trains=argv[0] in ("train", "check"))
    from jax_mlm.cli import commands as other_commands
    from jax_mlm.cli import training
    from jax_mlm.cli.display import monitor_for_terminal
    from jax_mlm.utils.storage import explained_network_faults

    try:
        with monitor_for_terminal() as monitor, explained_network_faults():
            import_plugins(args.plugin)
            actions = training if argv[0] in ("train", "prepare", "plan", "check") else other_commands
            result, text = getattr(actions, argv[0])(args, monitor)
        if result is not None:
            print(json.dumps(result) if args.json else "\n".join(map(printable, text.split("\n"))))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 0
    except (InputError, TrainingError, OSError) as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        print(f"error: {printable(error)}{'; make room and run the same command again' * full}", file=sys.stderr)
        return 1 if full or isinstance(error, TrainingError) else 2
    return int(argv[0] == "check" and not result["ok"])
