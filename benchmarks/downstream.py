"""Three tasks with few labels, for measuring what pre-training is worth.

Each task has a part to choose settings on, which is cut from its training set, and a part to report on. Every result is
kept in the output folder, so the same command goes on where it stopped.
"""

import json
import random
import shutil
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jax_mlm import train
from jax_mlm.evaluation.evaluate import Evaluation, evaluation_of
from jax_mlm.intervals import Outcomes
from jax_mlm.utils import Silent

Settings = dict[str, Any]
warnings.filterwarnings("ignore", ".*cut off")


@dataclass(frozen=True)
class Split:
    train: str
    scored: str


@dataclass(frozen=True)
class Task:
    title: str
    config: str
    settings: Settings
    tuning: Split
    reported: Split


def sst2(data: Path, out: Path) -> Task:
    """2,000 random phrases. Settings are chosen on 1,500 training sentences, of which no phrase is among those."""
    header, *rows = (data / "sst2/train.tsv").read_text().splitlines()
    random.Random(0).shuffle(rows)
    texts = {row: row.partition("\t")[0].strip() for row in rows}
    held = [row for row in rows if texts[row].endswith(" .") and len(texts[row].split()) >= 12][:1500]
    whole, cores = "\n".join(held), [texts[row].removesuffix(" .") for row in held]

    def overlaps(text: str) -> bool:
        return len(text.split()) > 2 and (text in whole or any(core in text for core in cores))

    few = [row for row in rows[:10_000] if not overlaps(texts[row])][:2000]
    few_path, held_path = (
        _written(out / name, [header, *x]) for name, x in (("sst2.tsv", few), ("sst2_held.tsv", held))
    )
    splits = Split(few_path, held_path), Split(few_path, str(data / "sst2/dev.tsv"))
    return Task("SST-2, 2,000 labels", "classify", {"train.epochs": 4, "data.length": 128}, *splits)


def ewt(data: Path, out: Path) -> Task:
    """500 sentences, spread evenly because the set is ordered by genre. Settings are chosen on 500 others."""
    sentences = [f"{x}\n" for x in (data / "ud_english_ewt/en_ewt-ud-train.conllu").read_text().strip().split("\n\n")]
    few, held = (
        _written(out / "ewt.conllu", sentences[::25][:500]),
        _written(out / "ewt_held.conllu", sentences[12::25]),
    )
    splits = Split(few, held), Split(few, str(data / "ud_english_ewt/en_ewt-ud-dev.conllu"))
    return Task("EWT, 500 sentences", "tag", {"train.epochs": 8}, *splits)


def scifact(data: Path, out: Path) -> Task:
    """Settings are chosen on 250 of the training queries, among the judged documents and 40% of the others."""
    source, folder, draws = data / "scifact", out / "scifact_held", random.Random(0)
    header, *rows = (source / "qrels/train.tsv").read_text().splitlines()
    queries = sorted({row.split()[0] for row in rows}, key=int)
    draws.shuffle(queries)
    held, judged = set(queries[:250]), {row.split()[1] for row in rows}
    for name in ("train", "dev"):
        _written(
            folder / f"qrels/{name}.tsv", [header, *(x for x in rows if (x.split()[0] in held) == (name == "dev"))]
        )
    documents = (source / "corpus.jsonl").read_text().strip().split("\n")
    _written(folder / "corpus.jsonl", [x for x in documents if json.loads(x)["_id"] in judged or draws.random() < 0.4])
    _written(folder / "queries.jsonl", [(source / "queries.jsonl").read_text().strip()])
    splits = Split(str(folder), f"{folder}@dev"), Split(str(source), f"{source}@test")
    return Task("SciFact, nDCG@10", "embed", {"train.epochs": 3, "data.length": 128}, *splits)


TASKS = {"sst2": sst2, "ewt": ewt, "scifact": scifact}


def _written(path: Path, lines: Sequence[str]) -> str:
    if not path.exists():  # Writing it again would make the cache take it for new text.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(lines) + "\n")
    return str(path)


def points(model: str, data: str, kept: Path, **settings: Any) -> np.ndarray:
    """`[examples, 2]`: the points that the model earns on each example, and those that it could earn."""
    if not kept.exists():
        evaluation = evaluation_of(model, None, {"data.validation": data} | settings, Silent())
        if isinstance(evaluation, Evaluation):  # As in BEIR's own figures, a long document is cut off.
            evaluation.config = replace(evaluation.config, max_length=evaluation.model.max_length)
        rows = evaluation.scores().outcomes.rows
        earned = rows[:, 0] == rows[:, 1] if evaluation.task == "classify" else rows[:, 0]
        kept.parent.mkdir(parents=True, exist_ok=True)
        np.save(kept, np.stack([earned, rows[:, 1] if evaluation.task == "tag" else np.ones(len(rows))], 1))
    return np.load(kept)


def score(rows: np.ndarray) -> float:
    return float(100 * rows[..., 0].sum() / rows[..., 1].sum())


def fine_tuned(start: Settings, task: Task, split: Split, rate: float | str, seed: int, out: Path) -> np.ndarray:
    """The `points` of the last step. Nothing is held out, so no data picks a checkpoint."""
    folder = out / f"{task.config}-{'tuning' if split is task.tuning else 'reported'}-{rate}-{seed}"
    kept = out / f"{folder.name}.npy"
    if not kept.exists():
        own = {"run_dir": folder, "seed": seed, "data.train": split.train, "optimizer.learning_rate": rate}
        train(task.config, start | task.settings | own | {"data.holdout": 0})
        points(str(folder), split.scored, kept, max_length=task.settings.get("data.length", 128))
        shutil.rmtree(folder)
    return np.load(kept)


def best_rate(start: Settings, task: Task, out: Path, first: float) -> float:
    """Doubles or halves the learning rate until both neighbours are worse on the tuning part."""
    scores: dict[float, float] = {}
    best = first
    while missing := [rate for rate in (best, 2 * best, best / 2) if rate not in scores]:
        scores[missing[0]] = score(fine_tuned(start, task, task.tuning, missing[0], 0, out))
        best = max(scores, key=scores.__getitem__)
    return best


def with_seeds(start: Settings, task: Task, rate: float, seeds: int, out: Path) -> np.ndarray:
    """`[seeds, examples, 2]` on the reported part."""
    return np.stack([fine_tuned(start, task, task.reported, rate, seed, out) for seed in range(seeds)])


def described(runs: np.ndarray) -> str:
    return f"{score(runs):.1f} ({', '.join(f'{score(rows):.1f}' for rows in runs)})"


def gain(runs: np.ndarray, baseline: np.ndarray) -> str:
    """The difference of the means over seeds, with its paired 95% interval over the examples."""
    ours, theirs = (Outcomes(x.mean(0), lambda rows: {"score": score(rows)}, bounded=False) for x in (runs, baseline))
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(score(runs) - score(baseline), *ours.gain_over(theirs, "score"))
