"""datatrove's stages that judge one document at a time: its quality rules, and the overlap with an evaluation set."""

from collections.abc import Iterable, Sequence

import numpy as np
from datatrove.data import Document
from datatrove.pipeline import filters
from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter
from datatrove.pipeline.filters.base_filter import BaseFilter, get_filter_result
from datatrove.utils.hashing import create_hash_func
from datatrove.utils.text import TextNormConfig, ngrams, simplify_text

from jax_mlm.data.cleaning.words import Words
from jax_mlm.utils.storage import Path

FILTERS = {
    "gopher_quality": filters.GopherQualityFilter,
    "gopher_repetition": filters.GopherRepetitionFilter,
    "fineweb_quality": filters.FineWebQualityFilter,
    "c4_quality": filters.C4QualityFilter,
}
# Numbers stay as they are, or any table would overlap any other. In many scripts, the marks on a letter are vowels.
OVERLAP = NGramsDecontConfig(norm_config=TextNormConfig(norm_numbers=False, norm_unicode_diacritics=False))


def overlap_index(texts: Iterable[str]) -> bytes:
    """The hashes of the texts' n-grams, as `NGramsDecontFilter` reads them. datatrove's own indexer needs lighteval."""
    hashed, words, hashes = create_hash_func(OVERLAP.hash_config), Words(OVERLAP.n_grams), set[int]()
    for text in texts:
        runs = ngrams(words.word_tokenize(simplify_text(text, OVERLAP.norm_config)), OVERLAP.n_grams)
        hashes.update(hashed(" ".join(run)) for run in runs)
    return np.array(sorted(hashes), OVERLAP.hash_config.np_dtype).tobytes()


class Filters:
    """The named filters in order, and then the check against the overlap index in the folder `excluded`."""

    def __init__(self, names: Sequence[str], excluded: Path | None = None) -> None:
        words = Words()
        self.stages: dict[str, BaseFilter] = {name: FILTERS[name](language=words) for name in names}
        if excluded:
            self.stages["exclude"] = NGramsDecontFilter(str(excluded), OVERLAP, language=Words(OVERLAP.n_grams))

    def apply(self, text: str) -> tuple[str, tuple[str, str] | None]:
        """The text without any lines that a filter drops, and the stage and the reason if a stage removes it."""
        document = Document(text, "")
        for name, stage in self.stages.items():
            kept, reason = get_filter_result(stage.filter(document))
            if not kept:
                shared = document.metadata.get("contaminated_ngram")
                return text, (name, reason if shared is None else f"has {shared.strip()!r}")
        return document.text, None
