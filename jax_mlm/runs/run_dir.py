"""Reads and writes a run folder. `docs/formats.md` describes its files."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jax_mlm.config.checking import as_settings, validate
from jax_mlm.config.request import different_run, without_plugins
from jax_mlm.config.schema import RunConfig
from jax_mlm.config.settings import Settings, as_names
from jax_mlm.config.yaml_files import read_yaml, write_yaml
from jax_mlm.data import Cache, Corpus
from jax_mlm.models import ClassifierConfig
from jax_mlm.runs.checkpoints import check_name, saved_steps
from jax_mlm.runs.migrations import FORMAT, Record, read_record
from jax_mlm.text.tokenizer import Tokenizer, read_tokenizer
from jax_mlm.utils import require
from jax_mlm.utils.storage import as_path, exists, walk, write_bytes, write_json

STAGES_FILE = "stages.json"  # It marks a folder whose subfolders are the stages of one run.
DECISIONS_FILE = "cross_validation.json"  # What the folds' models said of each example.
MARKER_FILE = ".jax_mlm"  # It marks a folder as ours while the first files of a run are written.


@dataclass(frozen=True)
class Run:
    """What `train` returns. It can be passed wherever a run's folder is wanted."""

    folder: str
    step: int  # The number of steps that are done.
    metrics: dict[str, Any]  # The last validation, or in fine-tuning the best. It is empty if nothing was held out.

    def __fspath__(self) -> str:
        return self.folder


class RunDir:
    """The folder of a run, or of one stage. It need not exist yet."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = as_path(path)
        self.checkpoints = self.path / "checkpoints"

    @property
    def is_run(self) -> bool:
        return exists(self.path / "run.json")

    @cached_property
    def started(self) -> bool:
        """Whether a checkpoint holds any training. Until then nothing can be lost, and the settings may change.

        It is read once, so later saves do not change it. A new `RunDir` reads the folder again.
        """
        return self.is_run and any(step > 0 for step in saved_steps(self.checkpoints))

    @cached_property
    def record(self) -> Record:
        return read_record(self.path / "run.json")

    @cached_property
    def settings(self) -> Settings:
        assert self.record  # Reading it refuses a later format.
        return read_yaml(self.path / "config.yaml")

    @cached_property
    def config(self) -> RunConfig:
        # `validate` would import the plugins, and a stored run is not trusted. Only their names are put back.
        config = validate(without_plugins(self.settings, self.path))
        return replace(config, plugins=tuple(as_names(self.settings.get("plugins"))))

    @property
    def training_sources(self) -> list[Record]:
        """What `run.json` keeps about each source of `data.train`."""
        return self.record["sources"][: len(self.config.data.train)]

    @property
    def validation_sources(self) -> list[Record]:
        return self.record["sources"][len(self.config.data.train) :]

    @property
    def classifier(self) -> ClassifierConfig | None:
        return ClassifierConfig.from_record(self.record.get("classifier"))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.path)

    def cached_corpus(self) -> Corpus | None:
        """The tokens that the run was trained and validated on. It is None if one of their caches is gone."""
        caches = []
        for source in self.record["sources"]:
            cache = Cache.open(as_path(source["cache"]))
            if cache is None:
                return None
            caches.append(cache)
        return Corpus(self.config.data, caches)

    def check_usable(self) -> None:
        """Refuses a folder that holds anything but a run without stages."""
        check_name(self.path)
        if not self.path.exists():
            return
        require(self.path.is_dir(), f"run_dir {self.path} is a file")
        require(not exists(self.path / STAGES_FILE), self.mismatch("it has stages, and this config has none"))
        if self.is_run or (self.path / MARKER_FILE).exists():
            return
        files = [file.relative_to(self.path) for file in walk(self.path, 2)]
        visible = [file.name for file in files if not file.parts[0].startswith(".")]
        require(not visible, f"run_dir {self.path} holds other files ({', '.join(visible[:3])}); name a new folder")

    def mismatch(self, difference: str) -> str:
        return different_run(self.path, difference)

    def write(self, config: RunConfig, tokenizer: Tokenizer, record: Record) -> None:
        if not self.started:
            write_bytes(self.path / MARKER_FILE, b"")
            tokenizer.save(self.path)
        write_yaml(self.path / "config.yaml", as_settings(config))
        write_json(self.path / "run.json", record | {"format": FORMAT})
        (self.path / MARKER_FILE).unlink(missing_ok=True)
