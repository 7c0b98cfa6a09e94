"""Trains `protein` on an alignment, and scores a mutational scan beside the alignment's column frequencies.

    python benchmarks/protein.py FOLDER RUN [key=value ...]

FOLDER has homologs.a2m, whose first sequence is wild_type.fasta, and mutations.csv. A RUN that is finished is only
scored. Settings may be chosen on the sites whose number is a multiple of four, so the others are given apart.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
from Bio.SeqIO.FastaIO import SimpleFastaParser

import jax_mlm
from jax_mlm.data import Source
from jax_mlm.evaluation.mutation_scans import read_mutations, read_wild_type
from jax_mlm.intervals import with_bounds
from jax_mlm.metrics import score_outcomes
from jax_mlm.utils import Silent

from harness import parser_for, seconds_of

IDENTITY = 0.8


def column_scores(alignment: Path, mutations: list[str], first: int) -> list[float]:
    """Log ratios of frequencies, with a pseudocount of 1. A sequence weighs 1 / its number of neighbours."""
    with alignment.open() as file:
        rows = np.array([list(row.upper().replace(".", "-").encode()) for _, row in SimpleFastaParser(file)], np.uint8)
    weights = [1 / ((rows == row).mean(1) >= IDENTITY).sum() for row in rows]
    log_counts = np.log([1 + np.bincount(column, weights, 128) for column in rows.T])
    sites = [log_counts[int(mutation[1:-1]) - first] for mutation in mutations]
    return [site[ord(mutation[-1])] - site[ord(mutation[0])] for site, mutation in zip(sites, mutations, strict=True)]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("run")
    parser.add_argument("settings", nargs="*")
    args = parser.parse_args()
    alignment = args.folder / "homologs.a2m"
    command = [sys.executable, "-m", "jax_mlm", "train", "protein", f"data.train={alignment}", f"run_dir={args.run}"]
    print(f"Training took {seconds_of(lambda: subprocess.check_call([*command, *args.settings])):.0f} s.")

    sequence, first = read_wild_type(str(args.folder / "wild_type.fasta"))
    scan = read_mutations(Source(str(args.folder / "mutations.csv")), Silent())
    names = [mutation.name for mutation in scan]
    measured = np.array([mutation.measured for mutation in scan])
    is_other = np.array([int(name[1:-1]) % 4 > 0 for name in names])
    sides = {
        "ours": jax_mlm.load(args.run).score_mutations(sequence, names, first=first),
        "column frequencies": column_scores(alignment, names, first),
    }
    for side, scores in sides.items():
        for part, chosen in {"all sites": slice(None), "the other three quarters": is_other}.items():
            metrics = score_outcomes(measured[chosen], np.array(scores)[chosen]).with_intervals()
            print(f"{side}, {part}: Spearman {with_bounds(metrics)['spearman']}")


if __name__ == "__main__":
    main()
