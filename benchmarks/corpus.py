"""Preparing a large corpus: the executors' speed and memory, and what cleaning finds and costs.

    python benchmarks/corpus.py DATA OUT [--parts executors dedup exclude filters]

DATA holds wikipedia_en/. A corpus of ten times its size has nine more copies, in which each line's words are shuffled.
It needs psutil and the extra `cluster`, and starts a Ray cluster of two workers on this machine.
"""

import gzip
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from jax_mlm.cluster import Workers
from jax_mlm.data import DataConfig, Source, cleaning_jobs, open_source
from jax_mlm.data.config import FILTERS
from jax_mlm.data.readers.streams import ReadStats
from jax_mlm.utils import Hosts, Silent
from jax_mlm.utils.storage import as_path

from harness import parser_for, peak_megabytes, run_side
from jobs import new_job

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from slow.clusters import ray_cluster

CORES = 2


def read(path: Path) -> list[str]:
    with gzip.open(path) as lines:
        return [json.loads(line)["text"] for line in lines]


def write(path: Path, texts: Iterable[str]) -> None:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress("".join(json.dumps({"text": text}) + "\n" for text in texts).encode(), 1))


def enlarged(articles: list[str], times: int, out: Path) -> Path:
    def shuffled(text: str) -> str:
        lines = [line.split() for line in text.split("\n")]
        return "\n".join(" ".join(rng.sample(words, len(words))) for words in lines)

    for copy in range(times):
        rng = random.Random(copy)
        write(out / f"times{times}" / f"{copy}.jsonl.gz", map(shuffled, articles) if copy else articles)
    return out / f"times{times}"


def prepare(settings: list[str], variables: dict[str, str], kill_after: float = np.inf) -> tuple[dict, float, float]:
    """The result of `jax-mlm prepare`, its seconds, and the peak megabytes of the largest process that works for it."""
    command = [sys.executable, "-m", "jax_mlm", "prepare", "modern_tiny", "--json", *settings]
    began, peak = time.perf_counter(), 0
    process = subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE)
    while process.poll() is None:
        time.sleep(0.5)
        with suppress(psutil.NoSuchProcess):
            workers = [x for x in psutil.Process().children(recursive=True) if x.name().startswith("ray::RankWorker")]
            peak = max(peak, *(x.memory_info().rss for x in [psutil.Process(process.pid), *workers]))
            if workers and time.perf_counter() - began > kill_after:
                max(workers, key=lambda worker: worker.cpu_times().user).kill()
                kill_after = np.inf
    return json.loads(process.communicate()[0]), time.perf_counter() - began, peak / 1e6


def first_rows(settings: list[str]) -> np.ndarray:
    job = new_job("modern_tiny", settings)
    return job.corpus.training_rows(job.objective.layout, 0).take(np.arange(10_000))["tokens"]


def executors(articles: list[str], data: Path, out: Path) -> None:
    tokenizer = prepare([f"data.train={enlarged(articles, 1, out)}", f"data.cache_dir={out}/tokenizer"], {})[0]
    with ray_cluster() as variables:
        for times, sides in ((3, ["plain", "ray"]), (10, ["plain", "ray", "killed"])):
            for side in sides:
                settings = [f"data.train={enlarged(articles, times, out)}", f"data.tokenizer={tokenizer['tokenizer']}"]
                settings += [f"data.cache_dir={out}/{side}{times}"]
                if side != "plain":
                    settings += ["prepare.executor=ray", f"prepare.workers={CORES}"]
                result, seconds, peak = prepare(settings, variables, 40 if side == "killed" else np.inf)
                found = Path(result["caches"][0], "manifest.json").read_bytes(), first_rows(settings).tobytes()
                if side == "plain":
                    expected = found
                speed = (result["tokens"] + result["validation"]["tokens"]) / seconds / CORES
                print(f"{times} times, {side}: {seconds:.0f} s, {speed:,.0f} tokens/s a core, {peak:.0f} MB", end=", ")
                print(f"same checksums and rows: {found == expected}", flush=True)


def clean(sources: Iterable[Path], out: Path, **settings: object) -> dict:
    """The CPU seconds and peak megabytes of cleaning, and for each source the number of documents that it keeps."""
    config = DataConfig(train=tuple(Source(str(source)) for source in sources), **settings)
    opened, excluded = ([open_source(x, Silent()) for x in own] for own in (config.train, config.exclude))
    cleaned = [source for job in cleaning_jobs(config, opened, excluded, (), as_path(out)) for source in job.cleaned()]
    began = time.process_time()
    for source in cleaned:
        source.before_reading(Workers(Hosts(), Silent()))
    figures = {"seconds": time.process_time() - began, "peak": peak_megabytes()}
    return figures | {"kept": [sum(1 for part in x.parts for _ in part.documents(ReadStats())) for x in cleaned]}


def dedup(articles: list[str], data: Path, out: Path) -> None:
    def edited(text: str) -> str:
        words = text.split(" ")
        for place in rng.sample(range(len(words)), max(round(len(words) / 100), 1)):
            words[place] = rng.choice(rng.choice(articles)[:1000].split())
        return " ".join(words)

    for times in (1, 10):
        rng, folder = random.Random(0), out / f"planted{times}"
        for path in sorted(enlarged(articles, times, out).iterdir()):
            write(folder / path.name, map(edited, rng.sample(read(path), len(articles) // 10)))
        found = run_side(str(times))
        originals, copies = times * len(articles), times * (len(articles) // 10)
        others, planted = originals - found["kept"][0], copies - found["kept"][1]
        print(f"{times} times, near: removed {planted} of {copies} copies and {others} of {originals} others", end=", ")
        print(f"{found['seconds']:.0f} s, {found['peak']:.0f} MB", flush=True)


def exclude(articles: list[str], data: Path, out: Path) -> None:
    rng, validation = random.Random(0), data / "wikipedia_en/validation.jsonl.gz"
    passages = [line for text in read(validation) for line in text.split("\n") if len(line.split()) >= 15]
    hosts, others = articles[::10], [text for number, text in enumerate(articles) if number % 10]
    write(out / "leaked/a.jsonl.gz", others)
    planted = (f"{text}\n".replace("\n", f"\n{rng.choice(passages)}\n", 1) for text in hosts)  # After the first line.
    write(out / "leaked/b.jsonl.gz", planted)
    found = clean(sorted((out / "leaked").iterdir()), out, exclude=(Source(str(validation)),))
    print(f"exclude: removed {len(hosts) - found['kept'][1]} of {len(hosts)} articles with a planted passage", end=" ")
    print(f"and {len(others) - found['kept'][0]} of {len(others)} others, {found['seconds']:.0f} s", flush=True)


def filters(articles: list[str], data: Path, out: Path) -> None:
    print(f"The articles are {sum(len(text.encode()) for text in articles) / 1e6:.1f} MB.")
    for name, settings in [("exact", {"dedup": "exact"}), *((name, {"filters": (name,)}) for name in FILTERS)]:
        found = clean([enlarged(articles, 1, out)], out, **settings)
        print(f"{name}: removed {1 - found['kept'][0] / len(articles):.1%}, {found['seconds']:.0f} s", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (executors, dedup, exclude, filters)}
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    if args.side:
        sources = [args.out / f"{name}{args.side}" for name in ("times", "planted")]
        print(json.dumps(clean(sources, args.out, dedup="near")))
        return
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.parts:
        parts[name](read(args.data / "wikipedia_en/train.jsonl.gz"), args.data, args.out)


if __name__ == "__main__":
    main()
