"""Trains an embedding model and then a reranker on a BEIR set's training split, and scores both on its test split.

    python benchmarks/retrieval.py SCIFACT_FOLDER WORK_FOLDER

Splits can share documents, so each score is also given for the "unseen" queries: those none of whose documents is
relevant to a training query.
"""

import argparse
import warnings

from jax_mlm import load, train
from jax_mlm.data.config import ReadOptions
from jax_mlm.data.readers.beir import Beir
from jax_mlm.metrics import ranking_outcomes
from jax_mlm.search.retrieval import Results, rerank, search
from jax_mlm.utils.progress import Monitor

START, RERANKED = "google/bert_uncased_L-2_H-128_A-2", 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("beir")
    parser.add_argument("work")
    args, monitor = parser.parse_args(), Monitor()
    warnings.filterwarnings("ignore", ".*cut off")
    training, test = (Beir.find(args.beir, ReadOptions(), (split,)) for split in ("train", "test"))
    seen = {key for judged in training.grades.values() for key in judged}
    unseen = {query: judged for query, judged in test.grades.items() if not seen & judged.keys()}

    def report(name: str, results: Results) -> Results:
        rankings = {query: list(found) for query, found in results.items()}
        every, new = (ranking_outcomes(rankings, grades).metrics["ndcg@10"] for grades in (test.grades, unseen))
        print(
            f"{name}: nDCG@10 {every:.4f} on {len(test.grades)} queries, {new:.4f} on {len(unseen)} unseen", flush=True
        )
        return results

    def retrieve(name: str, folder: str) -> Results:
        model = load(folder)
        model.max_length = 256
        return report(name, search(model, test.queries, test.documents(), 100, monitor))

    common = {"init_from": START, "data.train": args.beir, "data.holdout": 0, "optimizer.learning_rate": 3e-4}
    retrieve("Embeddings, untrained", START)
    embedder = train("embed", common | {"run_dir": f"{args.work}/embed", "train.epochs": 5})
    first = retrieve("Embeddings, trained", embedder.folder)
    common |= {"data.negatives_from": embedder.folder}
    for name, changes in {"untrained": {"train.steps": 1, "optimizer.learning_rate": 0}, "trained": {}}.items():
        run = train("rerank", common | changes | {"run_dir": f"{args.work}/rerank_{name}"})
        report(f"Top {RERANKED} reranked, {name}", rerank(load(run), test, first, RERANKED, False, monitor))


if __name__ == "__main__":
    main()
