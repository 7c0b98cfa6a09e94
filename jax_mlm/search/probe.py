"""A small retrieval set, which is quick enough to search at each evaluation of a run."""

from dataclasses import dataclass
from functools import cached_property

from jax_mlm.data import Beir
from jax_mlm.inference.model import Model
from jax_mlm.inference.runner import InferenceRunner
from jax_mlm.intervals import Outcomes
from jax_mlm.metrics import CUTOFF, NDCG, ranking_outcomes
from jax_mlm.search.retrieval import Results, dense_and_hybrid, keyword_search, search
from jax_mlm.search.scores import FUSION_DEPTH
from jax_mlm.text.sampling import sample_by_hash
from jax_mlm.utils import Silent

# A larger set is sampled down to so many queries, and so many documents that are relevant to none of them.
QUERIES = 500
DISTRACTORS = 1500


@dataclass(frozen=True)
class RetrievalProbe:
    """Searches the queries' judged documents and a sample of the others, so it scores higher than `evaluate`."""

    queries: dict[str, str]  # Texts by their ids, as are the documents.
    documents: dict[str, str]
    grades: dict[str, dict[str, float]]  # For each query's id, the relevance of each document that is judged for it.
    origin: str  # Where the queries come from.
    language: str | None = None

    @classmethod
    def of(cls, beir: Beir, language: str | None = None) -> "RetrievalProbe":
        queries = dict(sample_by_hash(beir.queries.items(), QUERIES, text_of=_text))
        grades = {query: beir.grades[query] for query in queries}
        relevant_ids = {key for by_document in grades.values() for key, grade in by_document.items() if grade > 0}
        relevant = beir.texts(relevant_ids)
        others = ((key, text) for key, text in beir.documents() if key not in relevant)
        distractors = dict(sample_by_hash(others, DISTRACTORS, text_of=_text))
        return cls(queries, relevant | distractors, grades, f"of {beir.qrels.name}", language)

    @cached_property
    def _by_keywords(self) -> Results:
        return keyword_search(self.queries, self.documents.items(), FUSION_DEPTH, Silent(), self.grades, self.language)

    @cached_property
    def baseline(self) -> float:
        """BM25's nDCG."""
        return ranking_outcomes(self._by_keywords, self.grades).metrics[NDCG]

    @property
    def description(self) -> str:
        sizes = f"{len(self.queries):,} queries {self.origin}, among {len(self.documents):,} documents"
        return f"{sizes}, where BM25's {NDCG} is {self.baseline:.4f}"

    def outcomes(self, model: Model, runner: InferenceRunner) -> Outcomes:
        """`runner` is not used. The method has the signature of the other probes in `evaluation/probes.py`."""
        results = search(model, self.queries, self.documents.items(), CUTOFF, Silent(), self.grades)
        return ranking_outcomes(results, self.grades)

    def in_both_modes(self, model: Model) -> list[Outcomes]:
        """The outcomes of dense search, and those of hybrid search."""
        documents = self.documents.items()
        results = dense_and_hybrid(model, self.queries, documents, self._by_keywords, CUTOFF, Silent(), self.grades)
        return [ranking_outcomes(own, self.grades) for own in results]


def _text(id_and_text: tuple[str, str]) -> str:
    return id_and_text[1]
