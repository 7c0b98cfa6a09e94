"""Retrieval sets in the layout of BEIR (Thakur et al., 2021, arXiv:2104.08663), and rankings in TREC's run format."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from jax_mlm.data.config import ReadOptions
from jax_mlm.data.readers.json_records import json_records
from jax_mlm.data.readers.streams import File, ReadStats
from jax_mlm.data.readers.tables import Row, choose_dialect, rows_of
from jax_mlm.data.sources.hub_datasets import HUB_PREFIX
from jax_mlm.metrics import as_number
from jax_mlm.utils import InputError, require
from jax_mlm.utils.storage import Path, as_path

ANY_SPLIT = ("test", "dev", "validation", "train")  # For reading only the documents.
_SCORE = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_ROLES = ("(q|query|question)[-_ ]?(id)?|topic.*", "(corpus|doc|passage|answer).*|[pd]id", "score|rel.*|grade|label")


@dataclass(frozen=True)
class Beir:
    """A folder with `corpus.jsonl`, `queries.jsonl` and `qrels/SPLIT.tsv`, and one of its splits."""

    qrels: Path
    options: ReadOptions
    stats: ReadStats

    @classmethod
    def find(cls, name: str, options: ReadOptions, splits: tuple[str, ...]) -> "Beir | None":
        """Opens FOLDER, FOLDER@SPLIT or a qrels file, or returns None. FOLDER uses the first of `splits` it has."""
        if name.startswith(HUB_PREFIX):
            return None
        path = as_path(name)
        if path.parent.name == "qrels" and path.is_file():
            return cls(path, options, ReadStats())
        if not path.exists() and "@" in path.name:
            stem, _, split = path.name.rpartition("@")
            path, splits = path.with_name(stem), (split,)
        if not path.is_dir() or not (path / "qrels").is_dir():
            return None
        known = {file.name.partition(".")[0]: file for file in sorted((path / "qrels").iterdir())}
        split = next((split for split in splits if split in known), "")
        require(split, f"{path} has no qrels for {' or '.join(splits)}; write {path}@SPLIT with one of {list(known)}")
        return cls(known[split], options, ReadStats())

    @cached_property
    def files(self) -> list[Path]:
        folder, files = self.qrels.parent.parent, [self.qrels]
        for stem in ("queries", "corpus"):
            found = sorted(file for file in folder.iterdir() if file.name.startswith(f"{stem}.jsonl"))
            require(found, f"{folder} has qrels but no {stem}.jsonl")
            files.append(found[0])
        return files

    @cached_property
    def grades(self) -> dict[str, dict[str, float]]:
        """The relevance grades, by query id and then by document id."""
        file, grades = File(self.qrels, self.options, self.stats), defaultdict[str, dict[str, float]](dict)
        header = next(filter(None, map(_as_header, choose_dialect(file, False, ("query-id",))[:20])), None)
        for number, cells in ((n, _cells(row)) for n, row in rows_of(file, header[0] + 1 if header else 1)):
            try:
                query, document, grade = filter(None, [cells[n] for n in header[1]] if header else _by_place(cells))
                grades[query][document] = as_number(grade)
            except (ValueError, IndexError):
                file.broken(
                    number,
                    "expected query-id, corpus-id and score, by their names in a header or, without one, in that order",
                )
        require(grades, f"{self.qrels} has no relevance judgments")
        return dict(grades)

    @cached_property
    def queries(self) -> dict[str, str]:
        """The judged queries' texts."""
        return self._select(self.files[1], self.grades, "query")

    def documents(self, after_title: str = " ") -> Iterator[tuple[str, str]]:
        """Yields each document's id and its text, which begins with its title."""
        return self._texts(self.files[2], after_title)

    def uncounted(self) -> "Beir":
        """The same set with its own `stats`, for a second reading that counts nothing twice."""
        return replace(self, stats=ReadStats())

    def texts(self, ids: Collection[str]) -> dict[str, str]:
        return self._select(self.files[2], ids, "document")

    def _select(self, path: Path, ids: Collection[str], what: str) -> dict[str, str]:
        found = {key: text for key, text in self._texts(path) if key in ids}
        if missing := [key for key in ids if key not in found]:
            raise InputError(f"{path} lacks {len(missing):,} {what} id(s) that are asked for, such as {missing[0]!r}")
        return found

    def _texts(self, path: Path, after_title: str = " ") -> Iterator[tuple[str, str]]:
        (file := File(path, self.options, self.stats)).check_expansion()
        for number, record in json_records(file, by_line=True):
            record = record if isinstance(record, dict) else {}
            key, parts = record.get("_id", record.get("id")), [record.get(name) or "" for name in ("title", "text")]
            if key is None or "text" not in record or not all(isinstance(part, str) for part in parts):
                file.broken(number, 'a record needs "_id" and "text"')
            else:
                yield str(key), after_title.join(parts).strip()


def _cells(row: list[str]) -> list[str]:
    return row[0].split() if len(row) == 1 else [cell.strip() for cell in row]


def _by_place(cells: list[str]) -> list[str]:
    cells = list(filter(None, cells))
    return cells[:1] + cells[2:] if len(cells) == 4 else cells  # TREC adds a column.


def _as_header(row: Row) -> tuple[int, list[int]] | None:
    """The row's line, and the places of the query, the document and the grade, if it names each of them once."""
    found = [[n for n, cell in enumerate(_cells(row[1])) if re.fullmatch(role, cell, re.I)] for role in _ROLES]
    if found == [[], [], [2]] and len(_cells(row[1])) == 3:  # Other names, in the usual order.
        return row[0], [0, 1, 2]
    return (row[0], [place for (place,) in found]) if all(len(places) == 1 for places in found) else None


def read_run(path: Path, queries: Collection[str], depth: int) -> dict[str, list[str]]:
    """The best `depth` documents of each of `queries`, from lines of `query Q0 document rank score name`."""
    file, scored = File(path, ReadOptions(), ReadStats()), defaultdict[str, list[tuple[float, str]]](list)
    for number, line in file.lines():
        if (cells := line.split()) and not (len(cells) == 6 and _SCORE.fullmatch(cells[4])):
            raise InputError(f"{path}, line {number}: a TREC run has lines of `query Q0 document rank score name`")
        if cells and cells[0] in queries:
            best = scored[cells[0]]
            best.append((-float(cells[4]), cells[2]))
            if len(best) > 2 * depth:
                best[:] = sorted(best)[:depth]
    require(scored, f"{path} ranks none of these queries, whose ids are like {next(iter(queries))!r}")
    return {query: [document for _, document in sorted(best)[:depth]] for query, best in scored.items()}
