"""The `data` section of a config."""

from dataclasses import dataclass, fields, replace
from typing import Literal

from jax_mlm.utils import InputError, require, require_at_least

BUILTIN = "builtin:python-docs"


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read files. An option that is None is detected from the file, and the result is printed."""

    format: Literal["text", "jsonl", "json", "csv", "tsv", "parquet"] | None = None
    field: str | tuple[str, ...] | None = None
    label: str | None = None
    documents: Literal["file", "line", "block"] | None = None
    encoding: str | None = None
    skip_broken: bool | None = None
    header: bool | None = None
    label_separator: str | None = None
    skip_labels: str | tuple[str, ...] | None = None
    # These two are no keys. A subclass turns them off.
    converts = True  # Whether HTML, Markdown, PDF and Word files are converted to text.
    skips_readmes = True

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"encoding {self.encoding!r} is unknown; try utf-8, cp1252 or gb18030") from None

    @property
    def field_names(self) -> tuple[str, ...]:
        return (self.field,) if isinstance(self.field, str) else self.field or ()

    @property
    def skipped_labels(self) -> tuple[str, ...]:
        return (self.skip_labels,) if isinstance(self.skip_labels, str) else self.skip_labels or ()


@dataclass(frozen=True)
class Source(ReadOptions):
    path: str
    weight: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.path, "path is empty")
        require(self.weight is None or self.weight > 0, f"weight must be above 0, got {self.weight}")


@dataclass(frozen=True)
class UnconvertedSource(Source):
    """A source of labelled examples, or one that a run began to read without converting any file."""

    converts = False

    @classmethod
    def of(cls, source: Source) -> "UnconvertedSource":
        return cls(**vars(source))


@dataclass(frozen=True)
class DataConfig(ReadOptions):
    train: tuple[Source, ...] = (Source(BUILTIN),)
    validation: tuple[Source, ...] = ()
    holdout: float = 0.01
    tokenizer: str | None = None
    add_tokens: int | None = None
    length: int = 128
    negatives_from: str | None = None
    negatives: int = 4
    shuffle_blocks: int = 64
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.train, "train needs at least one source")
        require(len({source.weight is None for source in self.train}) == 1, "give every source a weight, or none")
        require(all(source.weight is None for source in self.validation), "validation sources take no weight")
        require(0 <= self.holdout < 1, f"holdout must be at least 0 and below 1, got {self.holdout}")
        require_at_least(self, 8, "length")
        require_at_least(self, 1, "negatives", "shuffle_blocks", "add_tokens")

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.train + self.validation

    @property
    def holdout_share(self) -> float:
        """The share of training documents to hold out. It is 0 if there is a validation source."""
        return 0.0 if self.validation else self.holdout

    def with_defaults(self, source: Source) -> Source:
        """A copy of `source` in which each unset read option takes its value from this section."""
        unset = [option.name for option in fields(ReadOptions) if getattr(source, option.name) is None]
        return replace(source, **{name: getattr(self, name) for name in unset})
