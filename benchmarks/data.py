"""`prepare` beside the bare tokenizer, at ten times the size and after a kill, and the loader on its own.

    python benchmarks/data.py CORPUS.jsonl.gz [--copies 10]

The corpus is JSON Lines with a `text` field. The larger one repeats it, which costs a tokenizer the same.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from jax_mlm.data.cache.format import Block, Cache, Tokens
from jax_mlm.data.pipeline.rows import ShuffledRows, assemble, batches
from jax_mlm.text.batch import RowLayout
from jax_mlm.text.new_tokenizer import Piece, train_tokenizer
from jax_mlm.utils.storage import as_path

LENGTH, ROWS, STEPS = 1024, 256, 800


def start_prepare(corpus: Path, tokenizer: Path, cache: Path) -> subprocess.Popen:
    settings = [f"data.train={corpus}", f"data.tokenizer={tokenizer}", f"data.cache_dir={cache}", "data.holdout=0"]
    command = [sys.executable, "-m", "jax_mlm", "prepare", *settings]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def finish(process: subprocess.Popen) -> tuple[float, float]:
    """Its seconds from now, start-up included, and its peak megabytes."""
    start = time.perf_counter()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss / 1e3


def opened(root: Path) -> Cache:
    [manifest] = root.glob("tokens/*/manifest.json")
    return Cache.open(as_path(manifest.parent))


class Slow:
    def __init__(self, cache: Cache, delay: float) -> None:
        self.cache, self.delay = cache, delay

    def read(self, block: Block) -> Tokens:
        time.sleep(self.delay)
        return self.cache.read(block)


def time_loader(cache: Cache, delay: float, first: int, steps: int) -> float:
    rows = ShuffledRows([(Slow(cache, delay), b) for b in cache.blocks], RowLayout(LENGTH, 0, (1,), (2,)), (0,), 64)
    start = time.perf_counter()
    with batches(
        range(first, first + steps), lambda step: assemble(rows, step * ROWS + np.arange(ROWS)[None])
    ) as stream:
        assert sum(1 for _ in stream) == steps
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--copies", type=int, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch, large = Path(folder), Path(folder, "large.jsonl.gz")
        large.write_bytes(args.corpus.read_bytes() * args.copies)
        texts = [json.loads(line)["text"] for line in gzip.decompress(args.corpus.read_bytes()).splitlines()]
        tokenizer = train_tokenizer([Piece(text, number) for number, text in enumerate(texts[::10])], 30_522)
        tokenizer.save(as_path(scratch))
        # Before the bare run, because a child's peak memory starts from its parent's.
        small_seconds, small_peak = finish(start_prepare(args.corpus, scratch, scratch / "small"))
        large_seconds, large_peak = finish(start_prepare(large, scratch, scratch / "large"))
        start = time.perf_counter()
        for at in range(0, len(texts), 256):
            tokenizer.backend.encode_batch(texts[at : at + 256], add_special_tokens=False)
        bare = time.perf_counter() - start
        print(
            f"bare tokenizer {bare:.1f} s; prepare {small_seconds:.1f} s ({bare / small_seconds:.0%}), "
            f"{small_peak:.0f} MB"
        )
        per_byte = large_seconds / args.copies
        print(
            f"x{args.copies}: {large_seconds:.1f} s ({bare / per_byte:.0%} of bare; {per_byte / small_seconds:.2f}x "
            f"per byte), {large_peak:.0f} MB ({large_peak / small_peak:.2f}x)"
        )

        whole, killed = opened(scratch / "small"), scratch / "killed"
        process = start_prepare(args.corpus, scratch, killed)
        while len(list(killed.glob("tokens/*/receipts/*.json"))) < len(whole.blocks) // 2 and process.poll() is None:
            time.sleep(0.05)
        process.kill()
        process.wait()
        done = [path.parent.with_name(f"{path.stem}.safetensors") for path in killed.glob("tokens/*/receipts/*-*.json")]
        stamps = [path.stat().st_mtime_ns for path in done]
        finish(start_prepare(args.corpus, scratch, killed))
        assert stamps == [path.stat().st_mtime_ns for path in done] and opened(killed).content == whole.content
        print(f"killed after {len(done)} of {len(whole.blocks)} shards: none was redone, and the tokens are the same")

        cache = opened(scratch / "large")
        for delay in (0, 0.05):
            speed = STEPS * ROWS * LENGTH / time_loader(cache, delay, 0, STEPS)
            print(f"loader, {delay * 1000:.0f} ms added to each read: {speed / 1e6:.1f}M tokens/s")
        for step in (0, 1_000_000):
            print(
                f"first batch at step {step:,}: {np.median([time_loader(cache, 0, step, 1) for _ in range(7)]):.2f} s"
            )


if __name__ == "__main__":
    main()
