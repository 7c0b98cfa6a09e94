"""The `search` section of `evaluate` and `compare`."""

from dataclasses import dataclass
from typing import Literal

from jax_mlm.search.terms import check_language

Mode = Literal["dense", "hybrid", "bm25"]


@dataclass(frozen=True)
class SearchConfig:
    mode: Mode = "dense"
    language: str | None = None  # By default it is detected.
    query_prefix: str | None = None  # These two replace the model's own.
    document_prefix: str | None = None

    def __post_init__(self) -> None:
        check_language(self.language)

    @property
    def prefixes(self) -> dict[str, str | None]:
        return {"query_prefix": self.query_prefix, "document_prefix": self.document_prefix}
