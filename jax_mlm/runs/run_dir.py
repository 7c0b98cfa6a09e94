"""Reads and writes a run folder. `docs/formats.md` describes its files."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import yaml

from jax_mlm.config.checking import as_settings, validate
from jax_mlm.config.request import RunRequest, read_yaml, without_plugins
from jax_mlm.config.schema import RunConfig
from jax_mlm.config.settings import as_names
from jax_mlm.models import ClassifierConfig
from jax_mlm.runs.checkpoints import check_name, saved_steps
from jax_mlm.text.tokenizer import Tokenizer, read_tokenizer
from jax_mlm.utils import require
from jax_mlm.utils.storage import as_path, check_format, exists, read_json, walk, write_bytes, write_json

FORMAT = 1
STAGES_FILE = "stages.json"  # It marks a folder whose subfolders are the stages of one run.


@dataclass(frozen=True)
class Run:
    """What `train` returns. It can be passed wherever a run's folder is wanted."""

    folder: str
    step: int  # The number of steps that are done.
    metrics: dict[str, Any]  # The last validation, or in fine-tuning the best. It is empty if nothing was held out.

    def __fspath__(self) -> str:
        return self.folder


class RunDir:
    def __init__(self, path: str | os.PathLike) -> None:
        self.path = as_path(path)
        self.checkpoints = self.path / "checkpoints"

    @property
    def is_run(self) -> bool:
        return exists(self.path / "run.json")

    @cached_property
    def started(self) -> bool:
        """Whether a checkpoint holds any training. Until then nothing can be lost, and the settings may change."""
        return self.is_run and any(saved_steps(self.checkpoints))

    @cached_property
    def record(self) -> dict[str, Any]:
        record = read_json(self.path / "run.json")
        check_format(self.path / "run.json", record.get("format"), FORMAT)
        return record

    @cached_property
    def config(self) -> RunConfig:
        """The stored config. A run may come from a stranger, so the plugins that it names are never imported."""
        assert self.record  # Reading it checks the format's version.
        settings = read_yaml(self.path / "config.yaml")
        plugins = tuple(as_names(settings.get("plugins")))
        return replace(validate(without_plugins(settings, (), self.path)), plugins=plugins)

    @property
    def request(self) -> RunRequest:
        """The settings that build this run again, here and not on the cluster that it names."""
        return RunRequest(as_settings(self.config) | {"plugins": [], "prepare": {}})

    @property
    def classifier(self) -> ClassifierConfig | None:
        return ClassifierConfig.from_record(self.record.get("classifier"))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.path)

    def check_usable(self) -> None:
        check_name(self.path)
        require(not self.path.exists() or self.path.is_dir(), f"run_dir {self.path} is a file")
        require(not exists(self.path / STAGES_FILE), self.mismatch("it has stages, and this config has none"))
        if self.path.exists() and not self.is_run and not (self.path / ".jax_mlm").exists():
            others = [
                file.name for file in walk(self.path, 2) if not file.relative_to(self.path).parts[0].startswith(".")
            ]
            require(not others, f"run_dir {self.path} holds other files ({', '.join(others[:3])}); name a new folder")

    def mismatch(self, difference: str) -> str:
        """The message for a command that does not match the run in this folder."""
        advice = "Set another run_dir, or go on from its weights with init_from"
        return f"{self.path} holds a different run: {difference}. {advice}"

    def write(self, config: RunConfig, tokenizer: Tokenizer, record: dict[str, Any]) -> None:
        if not self.started:
            write_bytes(self.path / ".jax_mlm", b"")  # It marks the folder as ours, if this start is interrupted.
            tokenizer.save(self.path)
        text = yaml.safe_dump(as_settings(config), sort_keys=False, allow_unicode=True)
        write_bytes(self.path / "config.yaml", text.encode())
        write_json(self.path / "run.json", record | {"format": FORMAT})
        (self.path / ".jax_mlm").unlink(missing_ok=True)
