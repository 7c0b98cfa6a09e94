"""The settings of `evaluate` and `compare`, and the result of scoring a model."""

from dataclasses import dataclass
from typing import Any, Literal

from jax_mlm.config.checking import as_settings, checked
from jax_mlm.config.settings import with_changes
from jax_mlm.data import DataConfig
from jax_mlm.runs import RunDir
from jax_mlm.runs.stages import stage_at
from jax_mlm.search.config import SearchConfig
from jax_mlm.utils import require, require_at_least

SPLITS = ("test", "dev", "validation")
TASK_KEYS = {
    "language": ("rows", "positions"),
    "retrieval": ("reranker", "rerank_depth", "windows", "run_file", "search"),
}
TRAINING_KEYS = (
    "train",
    "holdout",
    "temperature",
    "dedup",
    "filters",
    "exclude",
    "tokenizer",
    "add_tokens",
    "length",
    "negatives",
    "negatives_from",
    "shuffle_blocks",
)


@dataclass(frozen=True)
class EvaluateConfig:
    data: DataConfig = DataConfig()
    task: str | None = None
    max_length: int | None = None
    truncate_dim: int | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "float32"
    rows: int = 256
    positions: int = 1024
    reranker: str | None = None
    rerank_depth: int = 100
    windows: bool = False
    run_file: str | None = None
    search: SearchConfig = SearchConfig()

    def __post_init__(self) -> None:
        require_at_least(self, 1, "rows", "positions", "rerank_depth")
        require_at_least(self, 8, "max_length")

    def check_keys_for(self, task: str) -> None:
        for other, keys in TASK_KEYS.items():
            wrong = ", ".join(sorted(key for key in keys if getattr(self, key) != getattr(EvaluateConfig, key)))
            require(not wrong or other == task, f"{wrong} applies only to task={other}, and this is task={task}")


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, Any]  # What `evaluate` prints.
    outcomes: Any  # `Outcomes` or `GroupOutcomes`. Their first metric is the task's main one.
    count: int  # The number of examples that the outcomes rest on.
    inputs: str = ""  # A digest of those examples. Two scores can be compared only if it is the same.


def configured(run: RunDir, changes: dict[str, Any]) -> EvaluateConfig:
    """Starts from a run's `data` section. A new `data.validation` keeps only the keys that name fields and labels."""
    wrong = ", ".join(f"data.{key}" for key in TRAINING_KEYS if f"data.{key}" in changes)
    require(not wrong, f"{wrong} applies only to training. evaluate takes data.validation and max_length")
    data = as_settings(run.config.data) if run.is_run else {}
    if data and "data.validation" in changes:
        wanted = run.config.example_format
        data = {
            key: data[key]
            for key in ("field", "label", "label_separator", "skip_labels")
            if wanted and not wanted.ranked
        }
    return checked(EvaluateConfig, with_changes({"data": data}, changes))


def language_of(name: str) -> dict[str, str | None]:
    """The setting that gives BM25 the language in which the run `name` was adapted, if it is such a run."""
    run = RunDir(stage_at(name, None)[0])
    return {"search.language": run.config.rankers.language} if run.is_run and run.config.rankers else {}
