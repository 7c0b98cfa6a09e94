"""`data.negatives_from`: hard negatives from an embedding model's search, or from a TREC run."""

from collections.abc import Iterable, Mapping

import jax

from jax_mlm.data.sources.base import MissingSourceError
from jax_mlm.data.sources.examples import Mining
from jax_mlm.hub.repository import Repository
from jax_mlm.inference.load import load
from jax_mlm.inference.model import counting_cuts
from jax_mlm.search.retrieval import search
from jax_mlm.utils.errors import InputError
from jax_mlm.utils.progress import Monitor
from jax_mlm.utils.storage import as_path, stamp, walk


def mining_from(name: str, count: int, monitor: Monitor) -> Mining:
    if (path := as_path(name)).is_file():
        return Mining(path, [str(path), stamp(path)], count)
    try:
        Repository(name)
    except InputError as error:
        raise MissingSourceError(f"data.negatives_from: {error}", name) from error

    def rank(queries: Mapping[str, str], documents: Iterable[tuple[str, str]], depth: int) -> dict[str, list[str]]:
        monitor.note(f"Mining negatives with {name}.")
        # Rounding can change the ranking, and a run must find the same negatives on every kind of CPU.
        model = load(name, dtype="float32" if jax.default_backend() == "cpu" else "auto")
        with counting_cuts(model, monitor):
            return {query: list(found) for query, found in search(model, queries, documents, depth, monitor).items()}

    files = [(str(file), stamp(file)) for file in walk(path, 1) if file.name[0] != "."] if path.exists() else name
    return Mining(rank, files, count)
