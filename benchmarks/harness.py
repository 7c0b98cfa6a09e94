"""What the benchmarks share: sides that run in turn, each in a process of its own."""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

Figures = dict[str, float]


def parser_for(doc: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    return parser


def run_side(side: str, *more: str) -> Any:
    """Runs this script again with `--side`, and returns the JSON on its last line."""
    return json.loads(subprocess.check_output([sys.executable, *sys.argv, "--side", side, *more]).splitlines()[-1])


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    """JAX keeps every program that it has compiled. A pool with `max_tasks_per_child` would hang in Python 3.11."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def use_cpu() -> None:
    """For the sides started from here: JAX would take a GPU that the peer leaves alone."""
    os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")


def keep_freed_memory() -> None:
    """`jax-mlm train` has the allocator keep its pages. All sides that are started from here get that too."""
    os.environ.update(MALLOC_ARENA_MAX="1", MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**31 - 1))


def compare(args: argparse.Namespace, sides: dict[str, Callable[[], Figures]], rounds: int) -> None:
    """Prints the median of each figure, and the first side's ratio to each of the others."""
    if args.side:
        print(json.dumps(sides[args.side]()))
        return
    use_cpu()
    results = [{side: run_side(side) for side in sides} for _ in range(rounds)]
    for name in dict.fromkeys(name for side in sides for name in results[0][side]):
        found = {side: [result[side][name] for result in results] for side in sides if name in results[0][side]}
        medians = [statistics.median(values) for values in found.values()]
        line = ", ".join(
            f"{side} {median:,.{4 if median < 10 else 1}f}" for side, median in zip(found, medians, strict=True)
        )
        first, *others = found
        for other, median in zip(others, medians[1:], strict=True):
            each = " ".join(f"{ours / theirs:.2f}" for ours, theirs in zip(found[first], found[other], strict=True))
            line += f"\n    ratio to {other}: {medians[0] / median:.2f} (rounds: {each})"
        print(f"{name}: {line}", flush=True)


def seconds_of(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_seconds(work: Callable[[], Any], budget: float, warm_up: int = 2, least: int = 3) -> float:
    seconds: list[float] = []
    while sum(seconds[warm_up:]) < budget or len(seconds) < warm_up + least:
        seconds.append(seconds_of(work))
    return statistics.median(seconds[warm_up:])


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def torch_update(optimizer: Any, parameters: Sequence[Any], loss: Any) -> Any:
    """The peer's backward pass and clipped update."""
    import torch

    loss.backward()
    torch.nn.utils.clip_grad_norm_(parameters, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
