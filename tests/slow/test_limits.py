"""Each limit on input, which must be refused within 2 GB of memory and 20 seconds of processor time."""

import gzip
import json
import subprocess
import sys
from functools import partial

import pytest

from document_files import page, run, write_pdf, write_word
from helpers import sentences, tokenizer_of
from jax_mlm.utils import limits
from jax_mlm.utils.storage import as_path

PAST = limits.MAX_RECORD + (1 << 17)
ALIASES = "a0: &a0 [x,x,x,x,x,x,x,x,x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9))
# A child inherits its parent's peak of memory, so a small process stands between the tests and the command.
MEASURED = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:], stdout=sys.stderr).returncode
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print([status, usage.ru_maxrss, usage.ru_utime + usage.ru_stime])
"""
CASES = {
    "line": ("a.txt", lambda: "x" * PAST, "limit of 67,108,864"),
    "record": ("a.json", lambda: '[{"text": "' + "x " * PAST, "limit of 67,108,864"),
    "nesting": ("a.jsonl", lambda: '{"text": ' + "[" * 10**7, "nested past the limit"),
    "archive": ("a.txt.gz", lambda: gzip.compress(b"\n" * (1 << 26)) * 160, "expands past the limit"),
    "fields": ("a.csv", lambda: "a," * 10**7, "limit of 10,000 fields"),
    "classes": (
        "labels.csv",
        lambda: "text,label\n" + "".join(f"a b,c{n // 3}\n" for n in range(60_000)),
        "limit of 10,000",
    ),
    "label": ("labels.jsonl", lambda: json.dumps({"text": "a", "label": "x" * 10**7}), "limit of 1,000"),
    "page": (
        "a.html.gz",
        lambda: gzip.compress(b"<p>a\n" * (20 << 20)),
        "a.html.gz: it is past the limit of 67,108,864",
    ),
    "elements": ("a.html.gz", lambda: gzip.compress(b"<p>a\n" * (12 << 20)), "a.html.gz: converting it"),
    "markdown": ("a.md.gz", lambda: gzip.compress(b"a\n\n" * (12 << 20)), "a.md.gz: converting it"),
    "word": ("a.docx", lambda: partial(write_word, paragraphs=[run("a")] * 1_000_000), "a.docx: converting it"),
    "pdf": ("a.pdf", lambda: partial(write_pdf, pages=[(page(*"a" * 1000) + " ") * 12_000]), "a.pdf: converting it"),
    "aliases": ("a.yaml", lambda: ALIASES, "limit of 100,000 values"),
    "values": ("a.yaml", lambda: "plugins: [" + "a," * 10**6 + "]", "limit of 100,000 values"),
    "depth": ("a.yaml", lambda: "a: " + "[" * 10**6, "limit of 32 levels"),
    "size": ("a.yaml", lambda: "#" * 10**7, "limit of 4,194,304 bytes"),
}


def prepare(path, tmp_path):
    """The exit status, the messages, the peak of memory in kB, and the seconds of processor time."""
    tokenizer_of(sentences(20), 384).save(as_path(tmp_path / "tokenizer"))
    settings = [f"data.train={path}", f"data.tokenizer={tmp_path / 'tokenizer'}", f"data.cache_dir={tmp_path}"]
    config = str(path) if path.suffix == ".yaml" else "classify" if path.stem == "labels" else "modern_tiny"
    command = [sys.executable, "-m", "jax_mlm", "prepare", config, *settings]
    result = subprocess.run([sys.executable, "-c", MEASURED, *command], capture_output=True, text=True, check=True)
    status, memory, seconds = json.loads(result.stdout)
    return status, result.stderr, memory, seconds


@pytest.mark.parametrize("case", CASES)
def test_input_past_a_limit_is_refused_quickly_and_by_name(case, tmp_path):
    name, make, message = CASES[case]
    content = make()
    if callable(content):
        content(tmp_path / name)
    else:
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    status, output, memory, seconds = prepare(tmp_path / name, tmp_path)
    assert status == 2 and message in output and "Traceback" not in output, output[-1000:]
    assert memory < 2e6
    assert seconds < 20
