"""`jax-mlm evaluate`: scoring a trained model on the data that the user names."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jax_mlm.config.checking import as_settings
from jax_mlm.config.request import RunRequest
from jax_mlm.config.settings import Overrides, parse_overrides
from jax_mlm.data import Beir, ReadStats, Source, open_examples
from jax_mlm.evaluation.config import SPLITS, EvaluateConfig, Scores, configured, language_of
from jax_mlm.evaluation.perplexity import pseudo_perplexity
from jax_mlm.evaluation.retrieval import KeywordEvaluation, Searches, retrieval_scores
from jax_mlm.evaluation.training_data import trained_share
from jax_mlm.inference.load import implied_prefixes, read_model, truncated, with_prefixes
from jax_mlm.inference.model import Model, reporting_truncation
from jax_mlm.inference.runner import InferenceRunner
from jax_mlm.intervals import Outcomes
from jax_mlm.kernels.choice import inference_execution
from jax_mlm.metrics import as_number, score_outcomes, why_no_entities
from jax_mlm.models import Execution, Pretrained
from jax_mlm.objectives import OBJECTIVES, Task
from jax_mlm.optim.optimizers import OptimizerConfig
from jax_mlm.parallel.sharding import MeshConfig, make_mesh
from jax_mlm.runs import RunDir, never_found
from jax_mlm.runs.stages import stage_at
from jax_mlm.search.keywords import names_bm25
from jax_mlm.search.scores import similarities
from jax_mlm.text.examples import Example, ExampleFormat
from jax_mlm.training.builder import Job, build_job
from jax_mlm.training.input_pipeline import make_pipeline
from jax_mlm.training.step import TrainStep
from jax_mlm.training.validation import HeldOutSet, evaluate_groups, held_out_rows
from jax_mlm.training.warm_start import initial_params
from jax_mlm.utils import Hosts, InputError, Monitor, Silent, require
from jax_mlm.utils.storage import digest

BATCH_TOKENS, DEFAULT_LENGTH = 2048, 128  # For task=language: tokens per device in a batch, and tokens per row.
SIMILARITY = ExampleFormat("similarity", range(2, 3), graded=True)
# Besides these three tasks, each fine-tuning objective may score the models that it makes.
TASKS = ("language", "retrieval", "similarity")


def evaluate_model(name: str, step: int | None, overrides: Overrides, monitor: Monitor) -> dict[str, Any]:
    evaluation = evaluation_of(name, step, parse_overrides(overrides), monitor)
    result = {"task": evaluation.task} | evaluation.scores().metrics
    if warning := never_found(result):
        monitor.note(f"Warning: {warning}")
    if share := evaluation.trained_share():
        monitor.note(f"{name} was trained on {share:.0%} of this data, so it will score lower on new data.")
        result["trained_share"] = share
    return result


def evaluation_of(
    name: str, step: int | None, changes: dict[str, Any], monitor: Monitor
) -> "Evaluation | KeywordEvaluation":
    if not names_bm25(name):
        return Evaluation(name, step, changes, monitor)
    require(step is None, f"{name} is not a run, so it has no step {step}")
    return KeywordEvaluation(changes, monitor)


class Evaluation:
    """A model, its data, and the task that is chosen from the two. By default, a run uses its held-out data."""

    def __init__(self, name: str, step: int | None, changes: dict[str, Any], monitor: Monitor) -> None:
        self.run = run = RunDir(stage_at(name, step)[0])
        self.own = own = run.is_run and "data.validation" not in changes
        self.config = config = configured(run, changes)
        model = read_model(name, step, monitor)
        model = with_prefixes(with_prefixes(model, implied_prefixes(model)), config.search.prefixes)
        self.name, self.model = name, truncated(model, config.truncate_dim)
        self.sources = sources = [config.data.with_defaults(source) for source in config.data.validation]
        self.monitor = monitor
        self.searches = Searches()
        self.tasks = {
            kind: cls for kind, cls in OBJECTIVES.items() if issubclass(cls, Task) and cls.can_evaluate(model)
        }
        self.formats = {kind: cls.example_format(cls.Config()) or SIMILARITY for kind, cls in self.tasks.items()}
        tuned, choices = run.is_run and run.config.example_format is not None, [*TASKS, *self.tasks]
        predicts_text = not tuned and (run.is_run or model.predicts_tokens)
        task = config.task or _task_for(model, self.formats or {"similarity": SIMILARITY}, predicts_text, sources)
        require(task in choices, f"{name} has no head for task={task}. Choose from {', '.join(choices)}")
        searches = task == "retrieval" and not model.heads.classifier
        self.as_in_training = own and tuned and not (sources and (run.config.objective.kind in self.tasks or searches))
        self.task = run.config.objective.kind if self.as_in_training else task
        if self.as_in_training:
            require(not changes, f"{', '.join(changes)} needs data.validation")
            return
        require(sources or (own and task == "language"), f"name the data to score {name} on: data.validation=PATH")
        config.check_keys_for(task)
        embeds = task in ("retrieval", "similarity")
        require(embeds or not config.truncate_dim, f"truncate_dim applies only to vectors, and this is task={task}")
        if task == "retrieval":
            self.config = configured(run, language_of(name) | changes)
        if task == "language":
            unused = [key for key in changes if own and key.startswith("data.") and key != "data.cache_dir"]
            require(not unused, f"{', '.join(unused)} needs data.validation")
            require(predicts_text or model.predicts_tokens, f"{name} has no head that predicts tokens")

    def trained_share(self) -> float:
        """The share of the scored data that the model was trained on, as far as its run shows."""
        if self.own and "later_stages" in self.run.record["sources"][0]:  # Its training left all held-out text out.
            return 0.0
        return trained_share(self.name, self.sources) if self.sources else 0.0

    def scores(self) -> Scores:
        config, monitor = self.config, self.monitor
        if self.as_in_training:
            job = build_job(self.run.request, Hosts(), monitor, self.run)
            pipeline = make_pipeline(job, make_mesh(MeshConfig()), Execution())
            return _as_in_training(self.model, job, pipeline.held_out, config.dtype)
        if self.task == "language":
            return _language(self.model, self.own, config, monitor)
        model = Model(self.model, config.dtype)
        model.max_length = config.max_length or model.max_length
        with reporting_truncation(model, monitor):
            if self.task == "retrieval":
                return retrieval_scores(model, config, monitor, self.searches)
            return self._on_examples(model)

    def _on_examples(self, model: Model) -> Scores:
        wanted, monitor = self.formats.get(self.task, SIMILARITY), self.monitor
        read = [example for source in self.sources for example in _examples(source, wanted, monitor)]
        # The readers compose accents, which the names of a model's labels need not do.
        names = {unicodedata.normalize("NFC", name): name for name in model.labels}
        examples = [Example(texts, [names.get(label, label) for label in labels]) for texts, labels in read]
        examples = examples if self.run.is_run else _with_label_names(examples, model.labels, monitor)
        for note in why_no_entities(model.labels) if wanted.words else ():
            monitor.note(note)
        score = self.tasks[self.task].evaluate if self.task in self.tasks else _similarity
        outcomes = score(model, examples, self.sources[0].path)
        return Scores(outcomes.with_intervals(), outcomes, len(examples), digest(read))


def default_length(model: Pretrained) -> int:
    """The length of the rows in which a model's text is scored."""
    run = RunDir(model.name)
    return run.config.data.length if run.is_run else min(DEFAULT_LENGTH, model.max_length)


def _with_label_names(examples: list[Example], names: tuple[str, ...], monitor: Monitor) -> list[Example]:
    """Replaces the labels 0, 1, ... by the model's label names, because data sets often hold only the numbers."""
    numbered = {str(number): name for number, name in enumerate(names)}
    given = {label for example in examples for label in example.labels}
    if len(names) < 2 or not given <= numbered.keys() - set(names):
        return examples
    monitor.note(f"The labels are read as the model numbers them: {numbered}")
    return [Example(texts, [numbered[label] for label in labels]) for texts, labels in examples]


def _as_in_training(model: Pretrained, job: Job, held_out: HeldOutSet | None, dtype: str) -> Scores:
    """Runs the evaluator that training uses for its validation."""
    if held_out is None:
        raise InputError(f"{model.name} has no held-out data. Name the data to score it on with data.validation")
    execution = inference_execution(model.config, dtype, job.monitor.note)
    train_step = TrainStep(job.objective, execution, OptimizerConfig(), make_mesh(MeshConfig()), 1)
    params = initial_params(model, job.objective, train_step.model_def.shapes, Silent())
    metrics, by_group = evaluate_groups(train_step, jax.device_put(params, train_step.shardings.params), held_out)
    return Scores(metrics, by_group, held_out.size)


def _language(model: Pretrained, own: bool, config: EvaluateConfig, monitor: Monitor) -> Scores:
    """Scores text under the model's pre-training objective: the run's `own` held-out text, or `data.validation`."""
    run, length, data, mesh = RunDir(model.name), config.max_length, config.data, make_mesh(MeshConfig())
    if own:
        require(length is None, "max_length needs data.validation; a run's own text is scored at its own length")
        job = build_job(run.request, Hosts(), monitor, run)
        rows = job.corpus.validation_rows(job.objective.layout)
        baseline = job.corpus.unigram_losses(model.config.vocab_size)
    else:  # There is no unigram baseline, because its frequencies would come from the scored text itself.
        length = length or default_length(model)
        text = as_settings(replace(data, train=data.validation, validation=(), holdout=0, length=length))
        request = RunRequest({"run_dir": "unused", "init_from": model.name, "data": text})
        job = build_job(request, Hosts(), monitor, model=model)
        rows, baseline = job.corpus.training_rows(job.objective.layout, 0), None
    held_out = held_out_rows(rows, config.rows, mesh, BATCH_TOKENS // job.objective.length, baseline)
    scores = _as_in_training(model, job, held_out, config.dtype)
    assert rows is not None
    batch, predictor = rows.take(np.arange(scores.count)), model.generator or model
    metrics = {"rows": scores.count, "length": job.objective.length} | scores.metrics
    del metrics["scored_per_sequence"]
    inputs = batch["tokens"].tolist()
    if model.config.causal and predictor.heads.tokens:
        losses = {end: metrics.get(job.objective.text_loss + end) for end in ("", "_low", "_high")}
        metrics |= {f"perplexity{end}": math.exp(min(loss, 700)) for end, loss in losses.items() if loss is not None}
    elif predictor.heads.tokens and model.tokenizer.vocabulary.mask is not None:
        # Unlike the loss, this does not depend on how the model's objective masks.
        outcomes = pseudo_perplexity(InferenceRunner(predictor, config.dtype), batch, config.positions, monitor)
        bounds = outcomes.with_intervals()
        metrics |= {"positions": bounds.pop("examples")} | bounds
        return Scores(metrics, outcomes, len(outcomes.rows), digest(inputs))
    return replace(scores, metrics=metrics, inputs=digest([inputs, as_settings(job.config.objective)]))


def _task_for(model: Pretrained, formats: dict[str, ExampleFormat], predicts_text: bool, sources: list[Source]) -> str:
    """A model that predicts text is scored on text, unless the source holds examples for one of its other tasks."""
    if sources and Beir.find(sources[0].path, sources[0], SPLITS):
        return "retrieval"
    task = kind if (kind := model.objective.get("kind", "")) in formats else next(iter(formats))
    return "language" if predicts_text and not (sources and _holds(sources[0], formats[task])) else task


def _holds(source: Source, wanted: ExampleFormat) -> bool:
    """Whether the source begins with an example of this format."""
    try:
        first = next(open_examples(source, wanted, SPLITS).parts[0].read(ReadStats()))
        if wanted is SIMILARITY:
            as_number(first.labels[0])
    except (InputError, StopIteration):
        return False
    return True


def _examples(source: Source, wanted: ExampleFormat, monitor: Monitor) -> list[Example]:
    opened, stats = open_examples(source, wanted, SPLITS), ReadStats()
    examples = [example for part in opened.parts for example in part.read(stats)]
    for note in (*opened.notes, *stats.remarks()):
        monitor.note(f"{source.path}: {note}")
    require(examples, f"{source.path} has no example")
    return examples


def _similarity(model: Any, examples: Sequence[Example], path: str) -> Outcomes:
    scores = [as_number(example.labels[0]) for example in examples]
    vectors = model.embed([text for example in examples for text in example.texts])
    pairs = ((vectors[n : n + 1], vectors[n + 1 : n + 2]) for n in range(0, 2 * len(examples), 2))
    return score_outcomes(scores, [similarities(first, second, model.similarity).item() for first, second in pairs])
