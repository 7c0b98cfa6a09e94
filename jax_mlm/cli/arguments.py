"""The commands and their arguments. Nothing heavy is imported here, so that `--help` answers at once."""

import importlib.metadata
import textwrap
from argparse import ArgumentParser, BooleanOptionalAction, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable
from typing import Any, NamedTuple

from jax_mlm import __version__
from jax_mlm.config.shipped import shipped_configs

HELP_WIDTH = 100


def _check(parser: ArgumentParser) -> None:
    parser.add_argument("--folder", help="a folder for temporary files; all hosts must share it")
    parser.add_argument("settings", nargs="*", metavar="distributed.KEY=value", help="as for train")


def _train(parser: ArgumentParser) -> None:
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="[CONFIG] key=value",
        help="a YAML file or a shipped config (default: modern_tiny), then overrides such as data.train=corpus.txt",
    )
    parser.epilog = _list_of_configs()
    parser.formatter_class = RawDescriptionHelpFormatter  # It keeps the lines of the list.


def _plan(parser: ArgumentParser) -> None:
    _train(parser)
    parser.add_argument("--target", help="a slice to compile the step for, such as v5e-64")
    parser.add_argument("--utilisation", type=float, default=0.4, help="assumed MFU (default: 0.4)")


def _evaluate(parser: ArgumentParser) -> None:
    _add_model(parser)
    _add_evaluation_settings(parser)


def _compare(parser: ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a model, as for evaluate")
    parser.add_argument("b", metavar="B", help="a model, as for evaluate")
    parser.add_argument("--step-a", type=int, help="a kept step of the run A")
    parser.add_argument("--step-b", type=int, help="a kept step of the run B")
    _add_evaluation_settings(parser)


def _report(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--output", default="report.html", metavar="FILE", help="default: report.html")


def _export(parser: ArgumentParser) -> None:
    _add_model(parser)
    parser.add_argument("folder", metavar="FOLDER", help="a new or empty folder, or hf://OWNER/NAME")
    parser.add_argument("--onnx", action="store_true", help="also write onnx/model.onnx")
    parser.add_argument("--int8", action="store_true", help="quantise the ONNX file's weights")
    parser.add_argument("--public", action="store_true", help="publish openly (default: privately)")


def _index(parser: ArgumentParser) -> None:
    _add_model(parser)
    parser.add_argument("source", metavar="SOURCE", help="a file, a folder, a glob or a BEIR folder")
    parser.add_argument("--output", required=True, metavar="INDEX", help="a new folder, or an index")
    parser.add_argument("--language", help="for stemming (default: the index's own, or else detected)")
    parser.add_argument("--query-prefix", metavar="TEXT", help="put before each query for the model")
    parser.add_argument("--document-prefix", metavar="TEXT", help="put before each document for the model")
    _add_read_options(parser, default_document="a file")
    _add_dtype(parser)


def _search(parser: ArgumentParser) -> None:
    parser.add_argument("index", metavar="INDEX")
    parser.add_argument("query", metavar="QUERY")
    parser.add_argument("--top-k", type=int, default=10, help="passages to show (default: 10)")
    parser.add_argument("--mode", choices=["hybrid", "dense", "bm25"], help="default: hybrid")
    parser.add_argument("--rerank", metavar="MODEL", help="reorder the best passages by a cross-encoder")
    parser.add_argument("--answer", metavar="MODEL", help="mark this model's answer to the query in each passage")
    _add_may_abstain(parser)


def _fill(parser: ArgumentParser) -> None:
    _add_model(parser)
    parser.add_argument("text", nargs="+", metavar="TEXT")
    parser.add_argument("--top-k", type=int, default=5, help="candidates per mask (default: 5)")
    parser.add_argument("--targets", metavar="A,B,C", help="give the probabilities of just these words")


def _score(parser: ArgumentParser) -> None:
    _add_model(parser)
    _add_texts(parser, max_length="the most tokens that the model reads at once")
    parser.add_argument("--tokens", action="store_true", help="print a line for each token")


def _mutations(parser: ArgumentParser) -> None:
    _add_model(parser)
    parser.add_argument(
        "sequence", metavar="SEQUENCE", help="the wild type in capitals, or a FASTA file that begins with it"
    )
    parser.add_argument(
        "mutations",
        nargs="*",
        metavar="MUTATION",
        help="such as H24C or H24C:P25A (default: every single substitution)",
    )
    parser.add_argument("--input", metavar="PATH", help="read the mutations from a table or a list")
    parser.add_argument("--first", type=int, help="the first residue's number (default: as in >NAME/24-286, or 1)")
    parser.add_argument("--field", help="a table's column of mutations (default: the one that holds such)")
    parser.add_argument("--label", help="a table's column of measured values (default: its one column of numbers)")
    parser.add_argument("--output", metavar="FILE", help="write the scores to a new CSV file, and not to the terminal")
    _add_dtype(parser)


def _embed(parser: ArgumentParser) -> None:
    _add_model(parser)
    _add_texts(parser)
    parser.add_argument("--output", metavar="FILE", help="a new .npy file, or a .parquet file with ids")
    parser.add_argument("--role", choices=["query", "document"], help="add this role's prefix")
    parser.add_argument("--prompt-name", help="add the model's prompt of this name")


def _rerank(parser: ArgumentParser) -> None:
    _add_model(parser)
    parser.add_argument("query", metavar="QUERY")
    _add_texts(parser)
    parser.add_argument("--top-k", type=int, help="show only this many of the best documents")
    parser.add_argument("--windows", action="store_true", help="score a long document by its best part")


def _predict(parser: ArgumentParser) -> None:
    _add_model(parser)
    _add_texts(parser)
    parser.add_argument("--pairs", action="store_true", help="read each two texts as one pair")
    parser.add_argument("--labels", metavar="A,B,C", help="choose among these names, with no training")
    parser.add_argument("--entities", action="store_true", help="give a tagger's entities and offsets")


def _answer(parser: ArgumentParser) -> None:
    _add_model(parser)
    parser.add_argument("question", nargs="?", metavar="QUESTION", help="default: the questions that --input holds")
    _add_texts(parser, max_length="the most tokens that the model reads at once", default_document="a file")
    _add_may_abstain(parser)


def _add_may_abstain(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--may-abstain",
        action=BooleanOptionalAction,
        help="give an empty answer where the model finds none (default: if it is known to have learned that)",
    )


def _add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder, a Hugging Face folder or a Hub name")
    parser.add_argument("--step", type=int, help="a run's kept step (default: the best, or else the newest)")


def _add_evaluation_settings(parser: ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="key=value", help="such as data.validation=PATH")


def _add_texts(
    parser: ArgumentParser,
    max_length: str = "cut texts off here",
    default_document: str = "a line, but each of several small files is one text",
) -> None:
    """The texts that a model runs on, and how it runs."""
    parser.add_argument("texts", nargs="*", metavar="TEXT")
    parser.add_argument("--input", metavar="PATH", help="read the texts from a file, folder or glob")
    _add_read_options(parser, default_document)
    _add_dtype(parser)
    parser.add_argument("--max-length", type=int, help=f"{max_length} (default: the model's limit)")
    parser.add_argument("--batch-size", type=int, help="rows that run at once (default: by their length)")


def _add_read_options(parser: ArgumentParser, default_document: str) -> None:
    parser.add_argument("--field", action="append", help="the text's field, by name or number; twice for a pair")
    parser.add_argument(
        "--documents", choices=["line", "block", "file"], help=f"what one plain text is (default: {default_document})"
    )
    parser.add_argument("--encoding", help="the encoding of input that is not UTF-8 or UTF-16, such as cp1252")
    parser.add_argument("--skip-broken", action="store_true", help="skip broken records, which get no result")


def read_options(args: Namespace) -> dict[str, Any]:
    """The values of the flags above, as `Source` takes them. An option that is not given is None."""
    return {
        "documents": args.documents,
        "encoding": args.encoding or None,
        "skip_broken": args.skip_broken or None,
        "field": tuple(args.field) if args.field else None,
    }


def _add_dtype(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "auto"],
        default="float32",
        help="auto takes bfloat16 where the device has it (default: float32)",
    )


def _add_common_options(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this module first, for a run with its own objective or encoder",
    )


def _list_of_configs() -> str:
    """Each shipped config's name, with the comment in the first line of its file."""
    configs = shipped_configs()
    name_width = max(map(len, configs))
    lines = ["shipped configs:"]
    for name, path in configs.items():
        first_line = path.read_text("utf-8").splitlines()[0]
        label = f"  {name:<{name_width}}  "
        summary = first_line.removeprefix("# ")
        lines += textwrap.wrap(summary, HELP_WIDTH, initial_indent=label, subsequent_indent=" " * len(label))
    return "\n".join(lines)


def _version() -> str:
    try:
        return importlib.metadata.version("jax-mlm")
    except importlib.metadata.PackageNotFoundError:  # This is a clone that is not installed.
        return __version__


class Command(NamedTuple):
    module: str  # The module of `jax_mlm.cli` that has a function with the command's name.
    add_arguments: Callable[[ArgumentParser], None]
    summary: str


COMMANDS = {
    "check": Command(
        "training", _check, "test this machine with a short run, offline, and describe it for a bug report"
    ),
    "train": Command("training", _train, "pre-train or fine-tune a model, or resume its run"),
    "prepare": Command("training", _train, "train the tokenizer and tokenize the corpus, as train would"),
    "plan": Command(
        "training", _plan, "say what a run will download and store, and what memory and time it needs on a TPU slice"
    ),
    "evaluate": Command(
        "evaluation", _evaluate, "score a model on text, minimal pairs, a labelled set or a retrieval set"
    ),
    "compare": Command("evaluation", _compare, "score two models on the same examples, and say whether one is better"),
    "report": Command("report", _report, "write an HTML page that compares runs"),
    "export": Command(
        "inference", _export, "write a model in Hugging Face's format, with or without ONNX, or publish it on the Hub"
    ),
    "index": Command(
        "search", _index, "split documents into passages and embed them for search, or bring an index up to date"
    ),
    "search": Command("search", _search, "find the passages in an index that answer a query"),
    "fill": Command("inference", _fill, "fill each [MASK] in a text"),
    "score": Command("inference", _score, "give each text's pseudo-log-likelihood, and its number of tokens"),
    "mutations": Command(
        "mutations", _mutations, "score a protein's substitutions, and compare the scores with measured values"
    ),
    "embed": Command("inference", _embed, "turn texts into vectors"),
    "rerank": Command("inference", _rerank, "order documents by a cross-encoder's score for a query"),
    "predict": Command(
        "inference", _predict, "label texts with a classifier, tag their words, or write text with an encoder-decoder"
    ),
    "answer": Command("inference", _answer, "find the answer to a question in each text, which may have any length"),
}


def parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    """The parser of `jax-mlm` itself, and that of each command."""
    top = ArgumentParser(prog="jax-mlm", description="Train and use masked language models in JAX.")
    top.add_argument("--version", action="version", version=f"jax-mlm {_version()}")
    subparsers = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    by_command = {}
    for name, command in COMMANDS.items():
        parser = subparsers.add_parser(name, help=command.summary, description=command.summary)
        command.add_arguments(parser)
        _add_common_options(parser)
        by_command[name] = parser
    return top, by_command
