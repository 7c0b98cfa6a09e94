"""The `data` section of a config."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Literal

from jax_mlm.utils import InputError, require, require_at_least

BUILTIN = "builtin:python-docs"
CHARACTERS = "characters"  # As `data.tokenizer`, it stands for a new tokenizer with one token for each symbol.
FILTERS = ("gopher_quality", "gopher_repetition", "fineweb_quality", "c4_quality")


def shares_by_size(sizes: Sequence[float], temperature: float) -> list[float]:
    """Each source's share, in proportion to its size to the power `temperature`."""
    weights = [(size / max(sizes)) ** temperature for size in sizes]
    return [weight / sum(weights) for weight in weights]


def _as_tuple(value: str | tuple[str, ...] | None) -> tuple[str, ...]:
    if isinstance(value, str):
        return (value,)
    return value or ()


def _check_temperature(temperature: float | None) -> None:
    if temperature is None or 0 <= temperature <= 1:
        return
    meaning = "temperature is the power of a source's size, from 0 (equal shares) to 1 (in proportion)"
    hint = ". Some papers call 1 over that power the temperature" if temperature > 1 else ""
    raise InputError(f"{meaning}, got {temperature:g}{hint}")


def _check_filters(names: Sequence[str]) -> None:
    for name in names:
        require(name in FILTERS, f"there is no filter {name!r}. The filters are {', '.join(FILTERS)}")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read files. A layout that is not named here is detected from the file, and the result is printed."""

    format: Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "fasta"] | None = None
    field: str | tuple[str, ...] | None = None
    label: str | None = None
    documents: Literal["file", "line", "block"] | None = None  # What one document of plain text is.
    encoding: str | None = None
    skip_broken: bool | None = None
    header: bool | None = None
    label_separator: str | None = None
    skip_labels: str | tuple[str, ...] | None = None
    # These are not config keys. A subclass changes them.
    converts = True  # Whether HTML, Markdown, PDF and Word files are converted to text.
    skips_readmes = True
    skips_ignored = False  # Whether what git ignores is left out. Training data is often ignored on purpose.
    joins_fields = False  # Whether several fields, or a title and a text, make one text.

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"encoding {self.encoding!r} is unknown; try utf-8, cp1252 or gb18030") from None

    @property
    def field_names(self) -> tuple[str, ...]:
        return _as_tuple(self.field)

    @property
    def skipped_labels(self) -> tuple[str, ...]:
        return _as_tuple(self.skip_labels)


@dataclass(frozen=True)
class Source(ReadOptions):
    path: str
    weight: float | None = None
    filters: tuple[str, ...] | None = None  # In place of `data.filters`.

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.path, "path is empty")
        require(self.weight is None or self.weight > 0, f"weight must be above 0, got {self.weight}")
        _check_filters(self.filters or ())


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
    temperature: float | None = None  # A source's share of the rows is in proportion to its size to this power.
    dedup: Literal["exact", "near"] | None = None
    cluster_identity: float | None = None  # Sequences that are about this alike count as one.
    filters: tuple[str, ...] = ()
    exclude: tuple[Source, ...] = ()  # Evaluation sets. Training documents that overlap them are removed.
    unlabelled: tuple[Source, ...] = ()  # Texts that a classifier labels by itself, and learns from.
    tokenizer: str | None = None
    add_tokens: int | None = None  # How many tokens to learn from the text and add to an existing tokenizer.
    length: int = 128  # Tokens in a row.
    negatives_from: str | None = None  # What mines hard negatives, such as an embedding model.
    negatives: int = 4
    shuffle_blocks: int = 64  # How many of the cache's blocks are shuffled together.
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.train, "train needs at least one source")
        require(len({source.weight is None for source in self.train}) == 1, "give every source a weight, or none")
        for name in ("validation", "exclude", "unlabelled"):
            plain = all(source.weight is None and source.filters is None for source in getattr(self, name))
            require(plain, f"{name} sources take no weight and no filters")
        require(self.temperature is None or not self.train[0].weight, "give a temperature or weights, not both")
        _check_temperature(self.temperature)
        _check_filters(self.filters)
        require(0 <= self.holdout < 1, f"holdout must be at least 0 and below 1, got {self.holdout}")
        if self.cluster_identity is not None:
            is_share = 0.5 <= self.cluster_identity <= 1
            require(is_share, f"cluster_identity must be from 0.5 to 1, got {self.cluster_identity:g}")
        require_at_least(self, 8, "length")
        require_at_least(self, 1, "negatives", "shuffle_blocks", "add_tokens")

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.train + self.validation

    @property
    def named_tokenizer(self) -> str | None:
        """The file, folder or model that has the tokenizer, if it is not made from the text."""
        return None if self.tokenizer == CHARACTERS else self.tokenizer

    @property
    def training_filters(self) -> list[tuple[str, ...]]:
        """The filters of each training source."""
        return [self.filters if source.filters is None else source.filters for source in self.train]

    @property
    def cleaning_stages(self) -> list[str]:
        """The stages that may remove documents, in their order."""
        stages = list(dict.fromkeys(name for filters in self.training_filters for name in filters))
        if self.exclude:
            stages.append("exclude")
        if self.dedup:
            stages.append("dedup")
        return stages

    def shares(self, tokens: Sequence[float]) -> list[float] | None:
        """The share of the rows of each training source, given its `tokens`. None means that they are not mixed."""
        if self.temperature is not None:
            return shares_by_size(tokens, self.temperature)
        weights = [source.weight for source in self.train if source.weight]
        return [weight / sum(weights) for weight in weights] or None

    @property
    def holdout_share(self) -> float:
        """The share of training documents to hold out. It is 0 if there is a validation source."""
        return 0.0 if self.validation else self.holdout

    def with_defaults(self, source: Source) -> Source:
        """A copy of `source` in which each unset read option takes its value from this section."""
        unset = [option.name for option in fields(ReadOptions) if getattr(source, option.name) is None]
        return replace(source, **{name: getattr(self, name) for name in unset})
