from jax_mlm.inference.model import Ranked
from jax_mlm.inference.streaming import ScoredDocument, as_chunk, best_documents


class PrefersLongDocuments:
    def rerank(self, query, documents):
        return [Ranked(index, float(len(document))) for index, document in enumerate(documents)]


def test_the_best_documents_are_numbered_through_all_chunks_and_ties_keep_their_order():
    chunks = [as_chunk(texts, "text") for texts in (["a", "b\nb"], ["cccc", "ddd"], ["e"])]
    expected = [ScoredDocument(2, 4, "cccc"), ScoredDocument(1, 3, "b b"), ScoredDocument(3, 3, "ddd")]
    assert best_documents(PrefersLongDocuments(), "query", chunks, top_k=3) == expected
    everything = best_documents(PrefersLongDocuments(), "query", chunks, top_k=None)
    assert [document.position for document in everything] == [2, 1, 3, 0, 4]
