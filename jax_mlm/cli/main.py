"""Runs one command, prints its result, and turns errors into exit statuses."""

import errno
import importlib
import io
import json
import logging
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from jax_mlm.cli.arguments import COMMANDS, parsers
from jax_mlm.cli.output import Result, lines_of
from jax_mlm.utils import InputError, TrainingError, import_plugins, printable

SUCCESS = 0
FAILURE = 1
BAD_INPUT = 2
INTERRUPTED = 130
DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `jax-mlm` with these arguments, and returns its exit status."""
    _set_up_output()
    command, args = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        data, text = _run(command, args)
        if data is not None:
            print(json.dumps(data) if args.json else lines_of(text.split("\n")))
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        return SUCCESS
    except (InputError, TrainingError, OSError) as error:
        return _report_error(error)
    if command == "check" and not data["ok"]:
        return FAILURE
    return SUCCESS


def _parse(argv: list[str]) -> tuple[str, Namespace]:
    """The command's name and its arguments. Flags may stand between the other arguments."""
    top, by_command = parsers()
    if not argv or argv[0] not in by_command:
        top.parse_args(argv)  # It prints the help, the version or the error, and exits.
    command, *arguments = argv
    return command, by_command[command].parse_intermixed_args(arguments)


def _run(command: str, args: Namespace) -> Result:
    # These imports wait until here, so that `--help` is fast.
    from jax_mlm.cli import process
    from jax_mlm.cli.display import monitor_for_terminal
    from jax_mlm.utils.storage import explained_network_faults

    args.owns_process = process.is_ours()
    if args.owns_process:
        process.set_up(trains=command in ("train", "check"))
    with monitor_for_terminal() as monitor, explained_network_faults():
        import_plugins(args.plugin)
        module = importlib.import_module(f"jax_mlm.cli.{COMMANDS[command].module}")
        return getattr(module, command)(args, monitor)


def _report_error(error: Exception) -> int:
    """Prints the error as one line, and returns its exit status."""
    message = f"error: {printable(error)}"
    if isinstance(error, OSError) and error.errno in DISK_FULL_ERRORS:
        print(f"{message}; make room and run the same command again", file=sys.stderr)
        return FAILURE
    print(message, file=sys.stderr)
    return FAILURE if isinstance(error, TrainingError) else BAD_INPUT


def _set_up_output() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Escape what the terminal cannot encode.
    sys.unraisablehook = _report_unraisable
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)  # It would log the same failures again at exit.


def _report_unraisable(event: Any) -> None:
    """When a checkpoint fails, each of TensorStore's other reads and writes ends with a traceback of no use."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)
