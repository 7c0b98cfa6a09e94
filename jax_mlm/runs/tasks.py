"""What fine-tuning adds to a job: its sources of examples, and the head that they and the model call for."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import jax

from jax_mlm.data.config import Source
from jax_mlm.data.corpus import Corpus
from jax_mlm.data.example_sources import Mining, open_examples
from jax_mlm.data.sources import MissingSourceError, OpenSource
from jax_mlm.errors import InputError, require
from jax_mlm.examples import Survey
from jax_mlm.hub.configs import classifier_of, family_of
from jax_mlm.hub.pretrained import Pooling, Pretrained
from jax_mlm.hub.repository import Repository
from jax_mlm.models.encoder import Heads
from jax_mlm.models.heads import ClassifierConfig
from jax_mlm.monitor import Monitor
from jax_mlm.objectives.embed import EmbedConfig
from jax_mlm.objectives.rerank import Listwise
from jax_mlm.objectives.task import Brief, Task
from jax_mlm.runs.config import RunConfig
from jax_mlm.runs.loading import load
from jax_mlm.runs.model import counting_cuts
from jax_mlm.runs.retrieval import search
from jax_mlm.scoring import as_number, check_known
from jax_mlm.storage import as_path, stamp, walk


def open_task_source(config: RunConfig, source: Source, validation: bool, monitor: Monitor) -> OpenSource:
    objective, prefixes = config.objective, tuple[str, ...]()
    if isinstance(objective, EmbedConfig) and (objective.query_prefix or objective.document_prefix):
        prefixes = objective.query_prefix, objective.document_prefix
    splits = ("dev", "validation", "test") if validation else ("train",)
    return open_examples(source, objective.kind, splits, _mining(config, monitor), prefixes)


def _mining(config: RunConfig, monitor: Monitor) -> Mining | None:
    name, count = config.data.negatives_from, config.data.negatives
    if name is None:
        return None
    path = as_path(name)
    if path.is_file():
        return Mining(path, [str(path), stamp(path)], count)
    try:
        Repository(name)
    except InputError as error:
        raise MissingSourceError(f"data.negatives_from: {error}", name) from error
    identity: Any = (
        [(str(file), stamp(file)) for file in walk(path, 1) if file.name[0] != "."] if path.exists() else name
    )
    return Mining(partial(_search, name, monitor), identity, count)


def _search(
    name: str, monitor: Monitor, queries: Mapping[str, str], documents: Iterable[tuple[str, str]], depth: int
) -> dict[str, list[str]]:
    monitor.note(f"Mining negatives with {name}.")
    # Rounding can change the ranking, and a run on CPUs must find the same negatives on any of them.
    model = load(name, dtype="float32" if jax.default_backend() == "cpu" else "auto")
    with counting_cuts(model, monitor):
        return {query: list(found) for query, found in search(model, queries, documents, depth, monitor).items()}


def task_family(config: RunConfig, origin: Pretrained | None) -> str:
    return family_of(config.model, origin.heads, origin.family) if origin else family_of(config.model, Heads())


def brief_of(config: RunConfig, survey: Survey, origin: Pretrained | None, stored: ClassifierConfig | None) -> Brief:
    """The head is the `stored` one, or the starting model's if it suits, or else a new one for its family."""
    by_token = config.objective.kind == "tag"
    family = task_family(config, origin)
    head = stored or (origin.heads.classifier if origin else None)
    if head is None or (head.pooling is None) != by_token:
        pooling = "mean" if family == "modernbert" or config.model.causal else "first"
        head = classifier_of(family, config.model, (), None if by_token else pooling)
    return Brief(survey, config.train.batch_size, head)


def check_examples(config: RunConfig, corpus: Corpus, task: Task) -> None:
    """Whether all sources hold examples of one kind, with no label that training lacks."""
    kind, (training, *others) = config.objective.kind, corpus.surveys()
    sources: Sequence[Source] = config.data.train + config.data.validation
    blocks = [(source, block) for source, cache in zip(sources, corpus.caches, strict=True) for block in cache.blocks]
    for source, block in blocks:
        require(
            kind != "classify" or block.fewest_texts == block.most_texts == training.most,
            f"{source.path} has {block.fewest_texts} text(s) an example, and other examples have {training.most}",
        )
        require(bool(block.labels) == bool(training.labels), f"{source.path} has no labels, or is alone in having them")
    head = task.heads.classifier
    for source, survey in zip(config.data.validation, others, strict=True):
        require(
            survey.most > 2 or not isinstance(task, Listwise),
            f"{source.path} has no negatives to rank its documents against",
        )
        if head and len(head.labels) > 1:
            check_known(survey.labels, head.labels, source.path)
        elif head:
            list(map(as_number, survey.labels))


def task_record(config: RunConfig, task: Task, survey: Survey) -> dict[str, Any]:
    """What `run.json` needs so that the model is used as it was trained."""
    objective, head = config.objective, task.heads.classifier
    record: dict[str, Any] = {"classifier": head and asdict(head), "pooling": None}
    if isinstance(objective, EmbedConfig):
        prefixes = {"query_prefix": objective.query_prefix, "document_prefix": objective.document_prefix}
        record["pooling"] = asdict(Pooling(objective.pooling, normalize=True)) | prefixes
    if objective.kind in ("classify", "rerank"):
        record["texts"] = min(survey.most, 2)
    return record | {"max_length": config.data.length}
