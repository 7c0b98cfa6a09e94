"""`jax-mlm evaluate`: scoring a trained model on the data that the user names."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal

from jax_mlm.data.config import DataConfig, Source
from jax_mlm.data.example_sources import open_examples
from jax_mlm.data.readers.beir import Beir
from jax_mlm.data.readers.streams import Tally
from jax_mlm.errors import InputError, require, require_at_least
from jax_mlm.examples import Example
from jax_mlm.hub.pretrained import Pretrained
from jax_mlm.monitor import Monitor
from jax_mlm.runs.folder import RunFolder
from jax_mlm.runs.loading import load, read_model
from jax_mlm.runs.model import Model, counting_cuts
from jax_mlm.runs.parsing import Overrides, as_settings, checked, parse_overrides, with_changes
from jax_mlm.runs.perplexity import language_metrics
from jax_mlm.runs.retrieval import Results, rerank, search, unit
from jax_mlm.scoring import (
    RECALL_CUTOFF,
    as_number,
    check_known,
    class_metrics,
    correlations,
    ranking_metrics,
    ratio,
    tag_metrics,
)
from jax_mlm.storage import as_path, write_bytes

_SPLITS = ("test", "dev", "validation")


@dataclass(frozen=True)
class AssessmentConfig:
    data: DataConfig = DataConfig()
    task: Literal["language", "classify", "tag", "similarity", "retrieval", "seq2seq"] | None = None
    max_length: int | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "float32"
    rows: int = 256
    positions: int = 1024
    reranker: str | None = None
    rerank_depth: int = 100
    windows: bool = False
    run_file: str | None = None

    def __post_init__(self) -> None:
        require_at_least(self, 1, "rows", "positions", "rerank_depth")
        require_at_least(self, 8, "max_length")


def assess(name: str, step: int | None, overrides: Overrides, monitor: Monitor) -> dict[str, Any]:
    """Without `data.validation`, a run is scored on its own."""
    changes, folder = parse_overrides(overrides), RunFolder(name)
    require("data.train" not in changes, "evaluate reads data.validation, not data.train")
    own = folder.is_run and "data.validation" not in changes
    config = checked(AssessmentConfig, with_changes({"data": as_settings(folder.config.data)} if own else {}, changes))
    pretrained, sources = read_model(name, step, monitor), [config.data.completed(s) for s in config.data.validation]
    task = config.task or _task_for(pretrained, sources, folder)
    require(sources or (own and task == "language"), f"name the data to score {name} on: data.validation=PATH")
    require(task == "retrieval" or not (config.reranker or config.run_file), "reranker and run_file need a BEIR folder")
    if task == "language":
        text = folder if own else replace(config.data, validation=tuple(sources))
        sizes = config.max_length, config.rows, config.positions
        return {"task": task} | language_metrics(pretrained, text, *sizes, config.dtype, monitor)
    model = Model(pretrained, config.dtype)
    model.max_length = config.max_length or model.max_length
    with counting_cuts(model, monitor):
        if task == "retrieval":
            return {"task": task} | _retrieval(model, pretrained, sources, config, monitor)
        examples = [example for source in sources for example in _examples(source, task, monitor)]
        scorer = {"classify": _classify, "tag": _tag, "similarity": _similarity, "seq2seq": _seq2seq}[task]
        return {"task": task, "examples": len(examples)} | scorer(model, examples, sources[0].path)


def _task_for(model: Pretrained, sources: list[Source], folder: RunFolder) -> str:
    head = model.heads.classifier
    if sources and Beir.find(sources[0].path, sources[0], _SPLITS):
        return "retrieval"
    if head:
        return "classify" if head.pooling else "tag"
    if model.config.decoder_layers:
        tuned = folder.is_run and folder.config.objective.kind == "seq2seq"
        return "seq2seq" if tuned or (sources and _first(sources[0], "seq2seq", titled=False)) else "language"
    fills = model.heads.tokens or model.generator
    return "language" if fills and not (sources and _first(sources[0], "similarity")) else "similarity"


def _first(source: Source, task: str, titled: bool = True) -> bool:
    """Whether the source begins with an example of this task. Without `titled`, a "text" field speaks against it."""
    try:
        tally = Tally()
        example = next(open_examples(source, task, _SPLITS).parts[0].read(tally))
        list(map(as_number, example.labels))
    except (InputError, StopIteration):
        return False
    return titled or bool(source.field) or not any("'text'" in note for note in tally.notes)


def _examples(source: Source, task: str, monitor: Monitor) -> Iterator[Example]:
    opened, tally, count = open_examples(source, task, _SPLITS), Tally(), 0
    for count, example in enumerate((example for part in opened.parts for example in part.read(tally)), 1):  # noqa: B007
        yield example
    for note in (*opened.notes, *tally.remarks()):
        monitor.note(f"{source.path}: {note}")
    require(count, f"{source.path} has no example")


def _classify(model: Model, examples: list[Example], path: str) -> dict[str, float]:
    labels, truth = model.labels, [example.labels[0] for example in examples]
    if len(labels) == 1:
        scores = list(map(as_number, truth))
        return correlations(scores, [p.score for p in model.predict([example.texts for example in examples])])
    numbers = {name: number for number, name in enumerate(labels)}
    if not numbers.keys() & set(truth):  # Data sets often give a model's labels by number.
        numbers |= {str(number): number for number in range(len(labels))}
    check_known(truth, list(numbers), path)
    guesses = [numbers[p.label] for p in model.predict([example.texts for example in examples])]
    return class_metrics([numbers[label] for label in truth], guesses, len(labels))


def _tag(model: Model, examples: list[Example], path: str) -> dict[str, float]:
    truth = [example.labels for example in examples]
    check_known((tag for tags in truth for tag in tags), model.labels, path)
    sentences = model.predict([example.texts for example in examples])
    return tag_metrics(truth, (word.label for words in sentences for word in words), model.labels)


def _similarity(model: Model, examples: list[Example], path: str) -> dict[str, float]:
    scores = [as_number(example.labels[0]) for example in examples]
    vectors = unit(model.embed([text for example in examples for text in example.texts]))
    return correlations(scores, (vectors[0::2] * vectors[1::2]).sum(-1))


def _seq2seq(model: Model, examples: list[Example], path: str) -> dict[str, float]:
    sources, targets = zip(*(example.texts for example in examples), strict=True)
    outputs = model.generate(sources, 1 + max(map(len, model.tokenizer.encode_batch_fast(targets))))
    same = sum(output.split() == target.split() for output, target in zip(outputs, targets, strict=True))
    return {"exact_match": ratio(same, len(examples))}


def _retrieval(
    model: Model, pretrained: Pretrained, sources: list[Source], config: AssessmentConfig, monitor: Monitor
) -> dict[str, Any]:
    beir = Beir.find(sources[0].path, sources[0], _SPLITS)
    if beir is None or len(sources) > 1:
        raise InputError("retrieval needs one BEIR folder: corpus.jsonl, queries.jsonl and qrels/")
    advice = f"name an embedding model as MODEL, and this one as reranker={pretrained.name}"
    require(not pretrained.heads.classifier, f"a classifier cannot search a corpus: {advice}")
    require(not config.run_file or not as_path(config.run_file).exists(), f"{config.run_file} exists; name a new file")
    with ExitStack() as stack:
        if config.reranker:  # Before the search, so that a wrong name costs nothing.
            second = load(config.reranker, dtype=config.dtype)
            second.rerank("", [])
            stack.enter_context(counting_cuts(second, monitor))
        monitor.note(f"{len(beir.queries):,} queries, judged by {beir.qrels}.")
        results = search(model, beir.queries, beir.documents(), max(RECALL_CUTOFF, config.rerank_depth), monitor)
        metrics: dict[str, Any] = {"queries": len(results)} | _scored(results, beir)
        if config.reranker:
            results = rerank(second, beir, results, config.rerank_depth, config.windows, monitor)
            metrics |= {f"reranked_{name}": value for name, value in _scored(results, beir).items()}
    for note in beir.tally.remarks():
        monitor.note(f"{sources[0].path}: {note}")
    if config.run_file:
        lines = (
            f"{query} Q0 {key} {rank} {score:.8g} jax_mlm\n"
            for query, found in results.items()
            for rank, (key, score) in enumerate(found.items(), 1)
        )
        write_bytes(as_path(config.run_file), "".join(lines).encode())
    return metrics


def _scored(results: Results, beir: Beir) -> dict[str, float]:
    return ranking_metrics({query: list(found) for query, found in results.items()}, beir.grades)
