"""`data.exclude`: finds the documents that share a run of words with an evaluation set."""

import json
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from datatrove.data import Document
from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter
from datatrove.pipeline.filters.base_filter import get_filter_result
from datatrove.utils.hashing import create_hash_func
from datatrove.utils.text import TextNormConfig, ngrams, simplify_text

from jax_mlm.data.cleaning.words import MatchedWords
from jax_mlm.utils import require
from jax_mlm.utils.storage import Path, read_json, write_bytes

# Numbers stay as they are, or any table would overlap any other. In many scripts, the marks on a letter are vowels.
OVERLAP = NGramsDecontConfig(norm_config=TextNormConfig(norm_numbers=False, norm_unicode_diacritics=False))
SHORTEST_QUOTE = 6  # Words. A shorter text, such as "thank you very much", is in many documents by chance.
QUOTES_FILE = "quotes.json"
HASHES_FILE = "texts.index.hashes"


def _words(text: str) -> list[str]:
    return MatchedWords().word_tokenize(simplify_text(text, OVERLAP.norm_config))


def write_overlap_index(texts: Iterable[str], folder: Path) -> list[str]:
    """Stores the hashes of the texts' n-grams, and the texts that are too short to have one. It returns notes.

    datatrove's own indexer needs lighteval.
    """
    hash_of = create_hash_func(OVERLAP.hash_config)
    hashes: set[int] = set()
    quotes = set()
    too_short = 0
    for words in map(_words, texts):
        if len(words) < SHORTEST_QUOTE:
            too_short += 1
        elif len(words) < OVERLAP.n_grams:
            quotes.add(tuple(words))
        padded = words + [""] * (OVERLAP.n_grams - len(words))
        hashes.update(hash_of(" ".join(run)) for run in ngrams(padded, OVERLAP.n_grams))
    require(hashes, "data.exclude has no text")
    write_bytes(folder / QUOTES_FILE, json.dumps(sorted(quotes)).encode())
    write_bytes(folder / HASHES_FILE, np.array(sorted(hashes), OVERLAP.hash_config.np_dtype).tobytes())
    note = f"data.exclude: {too_short:,} text(s) of under {SHORTEST_QUOTE} words remove only their exact copies"
    return [note] if too_short else []


class Overlap:
    """Checks documents against what `write_overlap_index` stored in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._ngram_filter = NGramsDecontFilter(str(folder), OVERLAP, language=MatchedWords(OVERLAP.n_grams))
        self._quotes: dict[tuple[str, ...], list[list[str]]] = defaultdict(list)  # By their first words.
        for quote in read_json(folder / QUOTES_FILE):
            self._quotes[tuple(quote[:SHORTEST_QUOTE])].append(quote)

    def shared(self, text: str) -> str | None:
        """A run of words that `text` shares with the evaluation set, if there is one."""
        document = Document(text, "")
        is_clean, _ = get_filter_result(self._ngram_filter.filter(document))
        if not is_clean:
            return document.metadata["contaminated_ngram"].strip()
        words = _words(text) if self._quotes else []
        for start, beginning in enumerate(ngrams(words, SHORTEST_QUOTE)):
            for quote in self._quotes.get(tuple(beginning), ()):
                if words[start : start + len(quote)] == quote:
                    return " ".join(quote)
        return None
