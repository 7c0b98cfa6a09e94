"""A run folder: its format, and the rule that it only ever holds one run."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import yaml

from jax_mlm.errors import require
from jax_mlm.models.heads import ClassifierConfig
from jax_mlm.runs.config import RunConfig
from jax_mlm.runs.parsing import as_settings, flattened, read_yaml, validate
from jax_mlm.storage import as_path, check_format, exists, read_json, walk, write_bytes, write_json
from jax_mlm.tokenizer import Tokenizer, read_tokenizer
from jax_mlm.training.checkpoints import saved_steps

FORMAT = 1
# What a resumed run may change. Its sources may move too, and are compared by content.
ADJUSTABLE = (
    *(
        "run_dir",
        "evaluation.every",
        "evaluation.rows",
        "checkpoint.",
        "compute.",
        "mesh.",
        "distributed.",
        "data.cache_dir",
    ),
    *(
        f"train.{key}"
        for key in ("steps", "tokens", "epochs", "microbatches", "device_tokens", "log_every", "profile_steps")
    ),
)
# The corpora that released configs named, and how the paths that replaced them in those configs begin.
REPLACED_CORPORA = {
    "tfds:wikipedia/20230601.en": "hf://datasets/wikimedia/wikipedia@",
    "tfds:c4/en": "hf://datasets/HuggingFaceFW/fineweb-edu@",
}


@dataclass(frozen=True)
class Run:
    """What `train` returns. It can be passed wherever a run's folder is wanted.

    Attributes:
        folder: the run folder.
        step: the steps done.
        metrics: the last held-out evaluation, or in fine-tuning the best; empty if nothing was held out.
    """

    folder: str
    step: int
    metrics: dict[str, Any]

    def __fspath__(self) -> str:
        return self.folder


class RunFolder:
    def __init__(self, path: str | os.PathLike) -> None:
        self.path = as_path(path)
        self.checkpoints = self.path / "checkpoints"

    @property
    def is_run(self) -> bool:
        return exists(self.path / "run.json")

    @cached_property
    def started(self) -> bool:
        """Whether there is a checkpoint. Until then nothing can be lost, and the settings may change."""
        return self.is_run and bool(saved_steps(self.checkpoints))

    @cached_property
    def record(self) -> dict[str, Any]:
        record = read_json(self.path / "run.json")
        check_format(self.path / "run.json", record.get("format"), FORMAT)
        return record

    @cached_property
    def config(self) -> RunConfig:
        assert self.record  # Its format decides how the config is read.
        return validate(read_yaml(self.path / "config.yaml"))

    @property
    def classifier(self) -> ClassifierConfig | None:
        head = self.record.get("classifier")
        return head and ClassifierConfig(**head | {"labels": tuple(head["labels"])})

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.path)

    def check_usable(self) -> None:
        require(not self.path.exists() or self.path.is_dir(), f"run_dir {self.path} is a file")
        if self.path.exists() and not self.is_run and not (self.path / ".jax_mlm").exists():
            others = [file.name for file in walk(self.path, 2) if not file.name.startswith(".")]
            require(not others, f"run_dir {self.path} holds other files ({', '.join(others[:3])}); name a new folder")

    def with_first_corpus(self, config: RunConfig, note: Callable[[str], None]) -> RunConfig:
        """`config`, but with this run's corpus if it began under a shipped config that has since named another."""
        [first, *others], wanted = self.config.data.train, config.data.train
        successor = REPLACED_CORPORA.get(first.path)
        if others or len(wanted) > 1 or not successor or not wanted[0].path.startswith(successor):
            return config
        note(f"This run began on {first.path} and goes on with it. A new run_dir would use {wanted[0].path}.")
        return replace(config, data=replace(config.data, train=(first,)))

    def check_same_run(self, config: RunConfig) -> None:
        stored, wanted = (_identity(side) for side in (self.config, config))
        differences = [
            f"{key} is {stored.get(key)} there, not {value}"
            for key, value in wanted.items()
            if stored.get(key) != value
        ]
        require(not differences, self.refusal("; ".join(differences[:6])))

    def refusal(self, difference: str) -> str:
        advice = "Set another run_dir, or go on from its weights with init_from"
        return f"{self.path} holds a different run: {difference}. {advice}"

    def write(self, config: RunConfig, tokenizer: Tokenizer, record: dict[str, Any]) -> None:
        if not self.started:
            write_bytes(self.path / ".jax_mlm", b"")  # So that a start that is cut short can be taken up.
            tokenizer.save(self.path)
        write_bytes(
            self.path / "config.yaml", yaml.safe_dump(as_settings(config), sort_keys=False, allow_unicode=True).encode()
        )
        write_json(self.path / "run.json", record | {"format": FORMAT})
        (self.path / ".jax_mlm").unlink(missing_ok=True)


def _identity(config: RunConfig) -> dict[str, Any]:
    settings = {key: value for key, value in flattened(as_settings(config)) if not key.startswith(ADJUSTABLE)}
    if config.is_task:  # Scores on other rows would not compare with the best so far.
        settings["evaluation.rows"] = config.evaluation.rows
    del settings["data.train"], settings["data.validation"]
    return settings | {
        "the list of weights in data.train": [source.weight for source in config.data.train],
        "the number of sources in data.validation": len(config.data.validation),
    }
