"""`jax-mlm evaluate`: scoring a trained model on the data that the user names."""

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
from jax_mlm.monitor import Hosts, Monitor
from jax_mlm.runs.feeds import feed_of
from jax_mlm.runs.folder import RunFolder
from jax_mlm.runs.job import Job
from jax_mlm.runs.loading import load, read_model
from jax_mlm.runs.model import Model, counting_cuts
from jax_mlm.runs.parsing import Overrides, Raw, as_settings, checked, parse_overrides, with_changes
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
from jax_mlm.training.kernels import inference_execution
from jax_mlm.training.sharding import MeshConfig, make_mesh
from jax_mlm.training.step import Stepper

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
    own, config = folder.is_run and "data.validation" not in changes, _configured(folder, changes)
    kind = folder.config.objective.kind if folder.is_run else None
    pretrained, sources = read_model(name, step, monitor), [config.data.completed(s) for s in config.data.validation]
    task = config.task or _task_for(pretrained, sources, folder)
    if own and folder.config.is_task and (not sources or kind == "rerank" or (kind, task) == ("embed", "similarity")):
        require(not changes, f"{', '.join(changes)} needs data.validation")
        return {"task": kind} | _as_in_training(pretrained, folder, monitor)
    require(sources or (own and task == "language"), f"name the data to score {name} on: data.validation=PATH")
    require(task == "retrieval" or not (config.reranker or config.run_file), "reranker and run_file need a BEIR folder")
    if task == "language":
        text = folder if own else replace(config.data, validation=tuple(sources))
        sizes = config.max_length, config.rows, config.positions
        return {"task": task} | language_metrics(pretrained, text, *sizes, config.dtype, monitor)
    head = pretrained.heads.classifier
    own_task = head and ("classify" if head.pooling else "tag")
    require(task not in ("classify", "tag") or task == own_task, f"{name} has no head for task={task}")
    model = Model(pretrained, config.dtype)
    model.max_length = config.max_length or model.max_length
    with counting_cuts(model, monitor):
        if task == "retrieval":
            return {"task": task} | _retrieval(model, pretrained, sources, config, monitor)
        examples = [example for source in sources for example in _examples(source, task, monitor)]
        examples = examples if folder.is_run else _with_label_names(examples, model.labels, monitor)
        scorer = {"classify": _classify, "tag": _tag, "similarity": _similarity, "seq2seq": _seq2seq}[task]
        return {"task": task, "examples": len(examples)} | scorer(model, examples, sources[0].path)


def _configured(folder: RunFolder, changes: Raw) -> AssessmentConfig:
    """A run lends its `data` section. For another file it lends only the fields, which a task's files share."""
    require("data.train" not in changes, "evaluate reads data.validation, not data.train")
    data = as_settings(folder.config.data) if folder.is_run else {}
    if data and "data.validation" in changes:
        labelled = folder.config.objective.kind in ("classify", "tag", "seq2seq")
        data = {key: data[key] for key in ("field", "label") if labelled}
    return checked(AssessmentConfig, with_changes({"data": data}, changes))


def _with_label_names(examples: list[Example], names: tuple[str, ...], monitor: Monitor) -> list[Example]:
    """Data sets often give a released model's labels by their numbers."""
    numbered = {str(number): name for number, name in enumerate(names)}
    given = {label for example in examples for label in example.labels}
    if len(names) < 2 or not given <= numbered.keys() - set(names):
        return examples
    monitor.note(f"The labels are read as the model numbers them: {numbered}")
    return [Example(texts, [numbered[label] for label in labels]) for texts, labels in examples]


def _as_in_training(model: Pretrained, folder: RunFolder, monitor: Monitor) -> dict[str, Any]:
    job, mesh = Job(as_settings(folder.config), Hosts(), monitor, folder), make_mesh(MeshConfig())
    execution = inference_execution(job.config.model, "float32", monitor.note)
    stepper = Stepper(job.objective, execution, job.config.optimizer, mesh, 1)
    metrics = feed_of(job, mesh).validate(stepper, model.params)
    require(metrics, f"{model.name} held nothing out; name the data to score it on: data.validation=PATH")
    return dict(metrics or {})


def _task_for(model: Pretrained, sources: list[Source], folder: RunFolder) -> str:
    head = model.heads.classifier
    if sources and Beir.find(sources[0].path, sources[0], _SPLITS):
        return "retrieval"
    if head:
        return "classify" if head.pooling else "tag"
    if model.config.decoder_layers:
        tuned = folder.is_run and folder.config.objective.kind == "seq2seq"
        return "seq2seq" if tuned or (sources and _holds(sources[0], "seq2seq")) else "language"
    fills = model.heads.tokens or model.generator
    return "language" if fills and not (sources and _holds(sources[0], "similarity")) else "similarity"


def _holds(source: Source, task: str) -> bool:
    """Whether the source begins with something that this task can read."""
    try:
        first = next(open_examples(source, task, _SPLITS).parts[0].read(Tally()))
        if task == "similarity":
            as_number(first.labels[0])
    except (InputError, StopIteration):
        return False
    return True


def _examples(source: Source, task: str, monitor: Monitor) -> list[Example]:
    opened, tally = open_examples(source, task, _SPLITS), Tally()
    examples = [example for part in opened.parts for example in part.read(tally)]
    for note in (*opened.notes, *tally.remarks()):
        monitor.note(f"{source.path}: {note}")
    require(examples, f"{source.path} has no example")
    return examples


def _classify(model: Model, examples: list[Example], path: str) -> dict[str, float]:
    labels, truth = model.labels, [example.labels[0] for example in examples]
    if len(labels) == 1:
        scores = list(map(as_number, truth))
        return correlations(scores, [p.score for p in model.predict([example.texts for example in examples])])
    numbers = {name: number for number, name in enumerate(labels)}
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
