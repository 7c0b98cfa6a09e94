"""Kills a run with SIGKILL at random moments, and checks that it ends as an undisturbed one, bit for bit.

    python benchmarks/kill_and_resume.py [--kills 20] [key=value ...]

The run saves every other step, so many kills land inside a save; the script counts those that left a
half-written checkpoint behind.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from jax_mlm.data.sources.builtin import python_documents
from jax_mlm.runs.checkpoints import read_params
from jax_mlm.runs.run_dir import RunDir

TRAIN = Path(__file__).parent.parent / "train.py"
SMALL = ["model.width=32", "model.layers=1", "model.dropout=0.1", "train.batch_size=8", "evaluation.rows=16"]


def losses(run: Path) -> list[tuple]:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["split"], line["loss"]) for line in lines]


def last_step(run: Path) -> int:
    return max((int(path.name) for path in run.glob("checkpoints/*") if path.name.isdigit()), default=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("overrides", nargs="*")
    args, chance = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        calm, killed, torn = Path(scratch, "calm"), Path(scratch, "killed"), 0
        chosen = "".join(f"{text}\n" for text in itertools.islice(python_documents(), 500))
        Path(scratch, "text.txt").write_text(chosen, "utf-8")
        os.environ |= {"JAX_COMPILATION_CACHE_DIR": f"{scratch}/compiled", "XDG_CACHE_HOME": scratch}
        every = [
            f"data.train={scratch}/text.txt",
            f"train.steps={12 * args.kills}",
            "train.log_every=1",
            "checkpoint.every=2",
        ]
        command = [sys.executable, str(TRAIN), *SMALL, *every, *args.overrides]
        subprocess.run([*command, f"run_dir={calm}"], check=True, capture_output=True)
        for number in range(1, args.kills + 1):
            before = last_step(killed)
            process = subprocess.Popen([*command, f"run_dir={killed}"], stderr=subprocess.DEVNULL)
            # A quarter of the kills fall into start-up and restoring, the rest among steps and saves.
            early = number % 4 == 1
            while not early and last_step(killed) == before and process.poll() is None:
                time.sleep(0.01)
            time.sleep(chance.uniform(0, 6 if early else 0.6))
            assert process.poll() is None, f"the run ended by itself, with status {process.returncode}"
            process.kill()
            process.wait()
            torn += any(not path.name.isdigit() for path in killed.glob("checkpoints/*"))
            print(f"kill {number}: the last whole checkpoint is of step {last_step(killed)}", flush=True)
        subprocess.run([*command, f"run_dir={killed}"], check=True, capture_output=True)
        expected, found = (read_params(RunDir(run).checkpoints, None, print) for run in (calm, killed))
        assert all(np.array_equal(expected[name], found[name]) for name in expected), "the weights differ"
        assert losses(calm) == losses(killed), "metrics.jsonl differs"
        print(f"Bitwise equal after {args.kills} kills, {torn} of them with a save half written.")


if __name__ == "__main__":
    main()
