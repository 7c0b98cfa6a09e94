"""The settings of `evaluate` and `compare`, and the result of scoring a model."""

from dataclasses import dataclass, field
from typing import Any, Literal

from jax_mlm.config.checking import as_settings, checked
from jax_mlm.config.settings import Settings, with_changes
from jax_mlm.data import DataConfig
from jax_mlm.runs import RunDir
from jax_mlm.search.config import SearchConfig
from jax_mlm.utils import require, require_at_least

SPLITS = ("test", "dev", "validation")  # The first of these that a BEIR folder or a TFDS dataset has is scored.
# The keys that apply to only one task.
TASK_KEYS = {
    "language": ("rows", "positions"),
    "retrieval": ("reranker", "rerank_depth", "windows", "run_file", "search"),
}
TRAINING_KEYS = (
    "data.train",
    "data.holdout",
    "data.temperature",
    "data.dedup",
    "data.cluster_identity",
    "data.filters",
    "data.exclude",
    "data.unlabelled",
    "data.tokenizer",
    "data.add_tokens",
    "data.length",
    "data.negatives",
    "data.negatives_from",
    "data.shuffle_blocks",
)
COLUMN_OPTIONS = ("field", "label", "label_separator", "skip_labels")


@dataclass(frozen=True)
class EvaluateConfig:
    data: DataConfig = DataConfig()
    task: str | None = None
    max_length: int | None = None
    truncate_dim: int | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "float32"
    rows: int = 256  # The most rows of text that task=language scores.
    positions: int = 1024  # The most tokens that are masked, one at a time, for the pseudo-perplexity.
    reranker: str | None = None
    rerank_depth: int = 100
    windows: bool = False  # Whether the reranker scores a whole document, by the best of its half-overlapping parts.
    run_file: str | None = None  # Where the ranking is written, as a TREC run.
    search: SearchConfig = SearchConfig()

    def __post_init__(self) -> None:
        require_at_least(self, 1, "rows", "positions", "rerank_depth")
        require_at_least(self, 8, "max_length")

    def check_keys_for(self, task: str) -> None:
        for other_task, keys in TASK_KEYS.items():
            changed = ", ".join(sorted(key for key in keys if getattr(self, key) != getattr(EvaluateConfig, key)))
            if other_task != task:
                require(not changed, f"{changed} applies only to task={other_task}, and this is task={task}")


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, Any]  # What `evaluate` prints.
    outcomes: Any  # `Outcomes` or `GroupOutcomes`. Their first metric is the task's main one.
    count: int  # The number of examples that the outcomes rest on.
    inputs: str = ""  # A digest of those examples. Two scores can be compared only if it is the same.
    breakdown: dict[str, Any] = field(default_factory=dict)  # Lists, such as those of `decisions.breakdown`.


def evaluate_config(run: RunDir, changes: Settings) -> EvaluateConfig:
    """The user's `changes`, laid over the `data` section of `run` if that is a run."""
    wrong = ", ".join(key for key in TRAINING_KEYS if key in changes)
    require(not wrong, f"{wrong} applies only to training. evaluate takes data.validation and max_length")
    return checked(EvaluateConfig, with_changes({"data": _inherited_data(run, changes)}, changes))


def _inherited_data(run: RunDir, changes: Settings) -> Settings:
    if not run.is_run:
        return {}
    data = as_settings(run.config.data)
    if "data.validation" not in changes:
        return data
    # Another labelled file probably has the columns of the one that the run was trained on. A run on queries and
    # documents is the exception, as it is scored on other kinds of data, such as a BEIR folder or pairs with scores.
    example_format = run.config.example_format
    if example_format and not example_format.ranked:
        return {name: data[name] for name in COLUMN_OPTIONS}
    return {}
