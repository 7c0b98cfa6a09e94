"""Retrieval sets in the layout of BEIR (Thakur et al., 2021, arXiv:2104.08663), and rankings in TREC's run format."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from jax_mlm.data.config import ReadOptions
from jax_mlm.data.readers.json_records import json_records
from jax_mlm.data.readers.streams import File, ReadStats
from jax_mlm.data.readers.tables import HEADER_ROWS, Row, choose_dialect, rows_of
from jax_mlm.data.sources.hub_datasets import HUB_PREFIX
from jax_mlm.metrics import as_number
from jax_mlm.utils import InputError, require
from jax_mlm.utils.storage import Path, as_path

ANY_SPLIT = ("test", "dev", "validation", "train")  # For reading only the documents.
_SCORE = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# The names that a header gives to the columns of the query, the document and the grade.
_COLUMN_NAMES = (
    re.compile("(q|query|question)[-_ ]?(id)?|topic.*", re.IGNORECASE),
    re.compile("(corpus|doc|passage|answer).*|[pd]id", re.IGNORECASE),
    re.compile("score|rel.*|grade|label", re.IGNORECASE),
)
_EXPECTED_COLUMNS = "expected query-id, corpus-id and score, by their names in a header or, without one, in that order"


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
            path = path.with_name(stem)
            splits = (split,)
        if not path.is_dir() or not (path / "qrels").is_dir():
            return None
        known = {file.name.partition(".")[0]: file for file in sorted((path / "qrels").iterdir())}
        split = next((split for split in splits if split in known), "")
        require(split, f"{path} has no qrels for {' or '.join(splits)}; write {path}@SPLIT with one of {list(known)}")
        return cls(known[split], options, ReadStats())

    @cached_property
    def files(self) -> list[Path]:
        """The qrels, the queries and the corpus. The last two may be compressed."""
        folder = self.qrels.parent.parent
        files = [self.qrels]
        for stem in ("queries", "corpus"):
            matches = sorted(file for file in folder.iterdir() if file.name.startswith(f"{stem}.jsonl"))
            require(matches, f"{folder} has qrels but no {stem}.jsonl")
            files.append(matches[0])
        return files

    @cached_property
    def grades(self) -> dict[str, dict[str, float]]:
        """The relevance grades, by query id and then by document id."""
        file = File(self.qrels, self.options, self.stats)
        header_line, columns = _find_header(choose_dialect(file, tabs=False, header_names=("query-id",)))
        grades: dict[str, dict[str, float]] = defaultdict(dict)
        for number, row in rows_of(file, header_line + 1):
            try:
                query, document, grade = _judgment(_cells(row), columns)
                grades[query][document] = as_number(grade)
            except (ValueError, IndexError):
                file.broken(number, _EXPECTED_COLUMNS)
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
        texts = {key: text for key, text in self._texts(path) if key in ids}
        if missing := [key for key in ids if key not in texts]:
            raise InputError(f"{path} lacks {len(missing):,} {what} id(s) that are asked for, such as {missing[0]!r}")
        return texts

    def _texts(self, path: Path, after_title: str = " ") -> Iterator[tuple[str, str]]:
        file = File(path, self.options, self.stats)
        file.check_expansion()
        for number, value in json_records(file, by_line=True):
            record = value if isinstance(value, dict) else {}
            key = record.get("_id", record.get("id"))
            title = record.get("title") or ""
            text = record.get("text") or ""
            if key is None or "text" not in record or not (isinstance(title, str) and isinstance(text, str)):
                file.broken(number, 'a record needs "_id" and "text"')
            else:
                yield str(key), f"{title}{after_title}{text}".strip()


def _cells(row: list[str]) -> list[str]:
    """A row that has no delimiter is split at its spaces."""
    return row[0].split() if len(row) == 1 else [cell.strip() for cell in row]


def _find_header(rows: list[Row]) -> tuple[int, list[int] | None]:
    """The header's line, and the columns of the query, the document and the grade. (0, None) means no header."""
    for line, row in rows[:HEADER_ROWS]:
        cells = _cells(row)
        matches = [[column for column, cell in enumerate(cells) if name.fullmatch(cell)] for name in _COLUMN_NAMES]
        if len(cells) == 3 and matches == [[], [], [2]]:  # The ids have other names, in the usual order.
            return line, [0, 1, 2]
        if all(len(columns) == 1 for columns in matches):
            return line, [columns[0] for columns in matches]
    return 0, None


def _judgment(cells: list[str], columns: list[int] | None) -> list[str]:
    """The query, the document and the grade. In a broken row, there are more or fewer than these three."""
    if columns:
        return [cells[column] for column in columns if cells[column]]
    filled = [cell for cell in cells if cell]
    if len(filled) == 4:  # TREC has a second column that is not used.
        del filled[1]
    return filled


def read_run(path: Path, queries: Collection[str], depth: int) -> dict[str, list[str]]:
    """The best `depth` documents of each of `queries`, from lines of `query Q0 document rank score name`."""
    ranked: dict[str, list[tuple[float, str]]] = defaultdict(list)  # Negated scores, so that the best sort first.
    for number, line in File(path, ReadOptions(), ReadStats()).lines():
        cells = line.split()
        if not cells:
            continue
        if len(cells) != 6 or not _SCORE.fullmatch(cells[4]):
            raise InputError(f"{path}, line {number}: a TREC run has lines of `query Q0 document rank score name`")
        query, _, document, _, score, _ = cells
        if query in queries:
            best = ranked[query]
            best.append((-float(score), document))
            if len(best) > 2 * depth:
                best[:] = sorted(best)[:depth]
    require(ranked, f"{path} ranks none of these queries, whose ids are like {next(iter(queries))!r}")
    return {query: [document for _, document in sorted(best)[:depth]] for query, best in ranked.items()}
