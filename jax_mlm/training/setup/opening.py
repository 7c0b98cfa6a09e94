"""Opens a run's sources on all hosts together, so that they agree on what each one holds."""

import json
from collections.abc import Callable
from dataclasses import replace

from jax_mlm.data import CacheBuilder, DataConfig, MissingSourceError, OpenSource, Source, check_one_split
from jax_mlm.data.config import UnconvertedSource
from jax_mlm.runs import RunDir, migrations
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.training.setup.hooks import SetupHooks
from jax_mlm.utils import require

TRAINING_SPLITS = ("train",)
VALIDATION_SPLITS = ("dev", "validation", "test")


class SourceOpener:
    """A source's `number` is its index in `data.sources`, where the training sources come first."""

    def __init__(self, data: DataConfig, hooks: SetupHooks, builder: CacheBuilder, resumed: RunDir | None) -> None:
        self.data = data
        self.hooks = hooks
        self.builder = builder
        self.resumed = resumed

    def is_training(self, number: int) -> bool:
        return number < len(self.data.train)

    def open(self, number: int, tokenizer: Tokenizer | None = None, mine: bool = True) -> OpenSource:
        """One of the run's own sources. With a `tokenizer`, it is in the form that is tokenized.

        `mine` says whether its examples get mined negatives; see `SetupHooks.open`.
        """
        source = self.data.with_defaults(self.data.sources[number])
        if self.resumed:
            source = _as_first_read(source, self.resumed, number)
        opened = self.open_like_ours(source, self.is_training(number), tokenizer, mine)
        if self.resumed:
            stored = self.resumed.record["sources"][number]
            return replace(opened, rules=stored["rules"], whole=stored["whole"])
        is_text = self.hooks.config.example_format is None
        has_symbols = tokenizer is not None and tokenizer.is_character_level
        return replace(opened, whole=is_text and (opened.whole or has_symbols))

    def open_like_ours(
        self, source: Source, is_training: bool, tokenizer: Tokenizer | None = None, mine: bool = False
    ) -> OpenSource:
        """Any source, read as the run reads its own."""

        def open_here() -> OpenSource:
            splits = TRAINING_SPLITS if is_training else VALIDATION_SPLITS
            opened = self.hooks.open(self.builder, source, splits, mine)
            is_pre_training = self.hooks.config.example_format is None
            if is_pre_training and opened.pinned and not self.resumed:
                check_one_split(source.path, opened.files)  # A repository on the Hub often holds its test set too.
            return self.hooks.to_train_on(opened, tokenizer) if tokenizer else opened

        return self._on_all_hosts(source, open_here)

    def open_as_text(self, source: Source) -> OpenSource:
        return self._on_all_hosts(source, lambda: self.builder.open(source))

    def _on_all_hosts(self, source: Source, open_here: Callable[[], OpenSource]) -> OpenSource:
        """The source with the first host's fingerprint, because copies of a file differ in their times."""
        hosts = self.builder.hosts
        if not hosts.is_main:
            hosts.barrier("source")  # The first host goes first, because opening may prepare a TFDS dataset.
        try:
            opened = open_here()
            report = {"fingerprint": opened.fingerprint, "size": opened.size_label}
        except MissingSourceError as error:
            report = {"error": str(error), "gone": error.gone or source.path}
        if hosts.is_main:
            hosts.barrier("source")

        reports = [json.loads(text) for text in hosts.barrier("opened", json.dumps(report))]
        for report in reports:
            if "error" in report:
                raise MissingSourceError(report["error"], report["gone"])
        sizes = {report["size"] for report in reports}
        require(len(sizes) == 1, f"{source.path} differs between hosts: {' or '.join(sizes)}")
        return replace(opened, fingerprint=reports[0]["fingerprint"])


def _as_first_read(source: Source, run: RunDir, number: int) -> Source:
    """A resumed run goes on with the revision, the conversion and the labels that it began with."""
    stored = run.record["sources"][number]
    if stored["pinned"] and stored["path"] == source.path:
        source = replace(source, path=stored["pinned"])
    source = migrations.with_all_its_labels(run, source)
    return source if stored["converted"] else UnconvertedSource.of(source)
