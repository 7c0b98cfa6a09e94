"""The `search` section of `evaluate` and `compare`."""

from dataclasses import dataclass
from typing import Literal

from jax_mlm.search.keywords import check_language

Mode = Literal["dense", "hybrid", "bm25"]


@dataclass(frozen=True)
class SearchConfig:
    mode: Mode = "dense"
    language: str = "english"

    def __post_init__(self) -> None:
        check_language(self.language)
