"""The text of HTML, Markdown, PDF and Word files. The libraries come with the extra `documents`."""

import importlib.util
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import weakref
from functools import cache
from typing import Any

from jax_mlm.data.readers import converters
from jax_mlm.data.readers.streams import File
from jax_mlm.utils import CONVERSION_BYTES, CONVERSION_SECONDS, MAX_EXPANSION, MAX_RECORD

# The kind of markup that each extension stands for.
KINDS = {
    "html": "HTML",
    "htm": "HTML",
    "xhtml": "HTML",
    "md": "Markdown",
    "markdown": "Markdown",
    "pdf": "PDF",
    "docx": "Word",
}
INSTALL = "HTML, PDF and Word files need the extra `documents`: pip install 'jax-mlm[documents]'"
RULES = 2  # Raise it when the same file would give another text, so that no old cache is reused.

# Each thread keeps one converter, because starting one takes longer than converting most files.
_this_thread = threading.local()


@cache
def can_convert() -> bool:
    return all(map(importlib.util.find_spec, ("resiliparse", "markdown_it", "pypdfium2", "mammoth")))


def converted_text(file: File, kind: str) -> str:
    """The text without its markup, with a blank line between paragraphs or, in a PDF, between pages."""
    data = file.text().encode() if kind == "Markdown" else _bytes_of(file, kind)
    text, warnings = _converted(file, kind, data)
    if len(text) > MAX_RECORD:
        file.unreadable(f"its text is past the limit of {MAX_RECORD:,} characters")
    if not warnings and not text.strip():
        warnings = ["it has no text"]
    for warning in warnings:
        file.warn(f"{file.path}: {warning}")
    file.note(f"{kind}, converted to text")
    text = "\n".join(line.rstrip() for line in text.splitlines())
    return re.sub(r"\n{3,}", "\n\n", text).strip()


def _bytes_of(file: File, kind: str) -> bytes:
    """PDF and Word files may be mostly pictures, so they may be larger."""
    limit = MAX_RECORD if kind == "HTML" else MAX_EXPANSION
    data = bytearray()
    with file.open() as (stream, stored):
        file.stats.bytes_read += stored.size
        try:
            while more := stored.read_from(stream):
                data += more
                if len(data) > limit:
                    file.unreadable(f"it is past the limit of {limit:,} bytes")
        except EOFError as error:
            file.unreadable(f"the archive is cut short or damaged ({error})")
    return bytes(data)


def _converted(file: File, kind: str, data: bytes) -> converters.Converted:
    least, per_mib, most = CONVERSION_SECONDS
    stored_bytes = (file.copy or file.path).stat().length
    seconds = min(least + per_mib * stored_bytes / (1 << 20), most)
    converter = getattr(_this_thread, "converter", None) or Converter()
    _this_thread.converter = None  # One that fails or is interrupted is not used again.
    try:
        reply = converter.ask(kind, data, file.options.encoding, seconds)
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        if converter.process.wait() == -signal.SIGPROF:
            file.unreadable(f"converting it is past the limit of {seconds:.0f} seconds for a file of its size")
        file.unreadable(f"converting it crashed, or is past the limit of {CONVERSION_BYTES:,} bytes of memory")
    _this_thread.converter = converter
    if isinstance(reply, str):
        file.unreadable(f"it is damaged, locked, or not {kind} ({reply})")
    return reply


class Converter:
    """A process that runs `converters.py`. It ends when this object is dropped."""

    def __init__(self) -> None:
        # -P keeps the script's folder off the import path, where our modules could hide those of a library.
        command = [sys.executable, "-P", converters.__file__, str(CONVERSION_BYTES)]
        # NumPy would reserve memory for a thread on each core.
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        self.process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment
        )
        weakref.finalize(self, _end, self.process)

    def ask(self, *request: Any) -> converters.Converted | str:
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)


def _end(process: subprocess.Popen) -> None:
    process.kill()
    process.communicate()
