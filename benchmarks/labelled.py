"""Random draws of a few labels, and the rows on which they are scored.

Each set has two parts to score on. Settings are chosen on "tuning", which is cut from the training file. Figures are
reported on "test". The draws of the two parts differ too.
"""

import csv
import random
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Row = dict[str, Any]  # "text" and "label", or for tagging "tokens" and "tags".
TUNING_ROWS = 1000
UNLABELLED_ROWS = 3000


@dataclass(frozen=True)
class LabelledSet:
    pool: list[Row]  # What the labels are drawn from.
    scored: list[Row]
    part: str

    def shuffled(self, draw: int) -> list[Row]:
        return random.Random(f"{self.part} {draw}").sample(self.pool, len(self.pool))

    def per_class(self, count: int, draw: int) -> list[Row]:
        taken: dict[str, int] = defaultdict(int)
        rows = []
        for row in self.shuffled(draw):
            taken[row["label"]] += 1
            if taken[row["label"]] <= count:
                rows.append(row)
        return rows

    def unlabelled(self, draw: int) -> list[Row]:
        return [{"text": row["text"]} for row in self.shuffled(draw)[-UNLABELLED_ROWS:]]


def _with_part(training: list[Row], test: list[Row], part: str) -> LabelledSet:
    if part == "test":
        return LabelledSet(training, test, part)
    rows = random.Random(0).sample(training, len(training))
    return LabelledSet(rows[TUNING_ROWS:], rows[:TUNING_ROWS], part)


def banking77(data: Path, part: str) -> LabelledSet:
    def read(name: str) -> list[Row]:
        with open(data / "banking77" / name, newline="", encoding="utf-8") as file:
            return [{"text": row["text"], "label": row["category"]} for row in csv.DictReader(file)]

    return _with_part(read("train.csv"), read("test.csv"), part)


def sst2(data: Path, part: str) -> LabelledSet:
    """The training file holds phrases. The tuning part has whole sentences, and their phrases leave the pool."""

    def read(name: str) -> list[Row]:
        lines = (data / "sst2" / name).read_text(encoding="utf-8").splitlines()[1:]
        cells = [line.split("\t") for line in lines]
        return [{"text": text.strip(), "label": ("negative", "positive")[int(label)]} for text, label in cells]

    training = read("train.tsv")
    if part == "test":
        return LabelledSet(training, read("dev.tsv"), part)
    random.Random(0).shuffle(training)
    sentences = [row for row in training if row["text"].endswith(" .") and len(row["text"].split()) >= 12]
    held = sentences[:TUNING_ROWS]
    held_phrases = {phrase for row in held for phrase in _phrases(row["text"])}
    return LabelledSet([row for row in training if held_phrases.isdisjoint(_phrases(row["text"]))], held, part)


def _phrases(text: str) -> list[tuple[str, ...]]:
    """Each run of four words."""
    words = text.split()
    return [tuple(words[start : start + 4]) for start in range(len(words) - 3)]


def _treebank(data: Path, split: str) -> list[Row]:
    rows = []
    text = (data / f"ud_english_ewt/en_ewt-ud-{split}.conllu").read_text(encoding="utf-8")
    for block in text.strip().split("\n\n"):
        lines = block.splitlines()
        comments = dict(line[2:].split(" = ", 1) for line in lines if line.startswith("# ") and " = " in line)
        words = [line.split("\t") for line in lines if line.partition("\t")[0].isdigit()]
        rows.append(
            {
                "text": comments["text"],
                "label": comments["sent_id"].partition("-")[0],
                "tokens": [word[1] for word in words],
                "tags": [word[3] for word in words],
            }
        )
    return rows


def _ewt(data: Path, part: str, fields: tuple[str, str]) -> LabelledSet:
    def read(split: str) -> list[Row]:
        return [{name: row[name] for name in fields} for row in _treebank(data, split)]

    return LabelledSet(read("train"), read("test" if part == "test" else "dev"), part)


def ewt_tags(data: Path, part: str) -> LabelledSet:
    return _ewt(data, part, ("tokens", "tags"))


def ewt_genres(data: Path, part: str) -> LabelledSet:
    """Which of five kinds of web text a sentence comes from. These classes are not topics."""
    return _ewt(data, part, ("text", "label"))


SETS = {"banking77": banking77, "sst2": sst2, "ewt_genres": ewt_genres, "ewt_tags": ewt_tags}
