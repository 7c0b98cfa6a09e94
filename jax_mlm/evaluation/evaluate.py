"""`jax-mlm evaluate`: scoring a trained model on the data that the user names, or on what its run held out."""

import os
from dataclasses import replace
from typing import Any

from jax_mlm.config.overrides import Overrides, parse_overrides
from jax_mlm.config.settings import Settings
from jax_mlm.data import Beir
from jax_mlm.evaluation.cached_examples import cross_validated_scores
from jax_mlm.evaluation.config import SPLITS, Scores, evaluate_config
from jax_mlm.evaluation.examples import SIMILARITY, example_scores, holds_examples, tasks_of
from jax_mlm.evaluation.held_out_loss import language_scores, scores_as_in_training
from jax_mlm.evaluation.minimal_pairs import holds_minimal_pairs, minimal_pair_scores
from jax_mlm.evaluation.retrieval import KeywordEvaluation, Searches, retrieval_scores
from jax_mlm.evaluation.training_data import trained_share, trained_share_of_held_out
from jax_mlm.inference.load import implied_prefixes, read_model, truncated, with_prefixes
from jax_mlm.inference.model import Model, reporting_truncation
from jax_mlm.runs import CROSS_VALIDATION, RunDir, never_found
from jax_mlm.runs.stages import stage_at
from jax_mlm.search.keywords import names_bm25
from jax_mlm.utils import Monitor, require

# Besides these tasks, each fine-tuning objective may score the models that it makes.
TASKS = ("language", "minimal_pairs", "retrieval", "similarity")


def evaluate(model: str | os.PathLike, overrides: Overrides = None, *, step: int | None = None) -> dict[str, Any]:
    """Scores a model, and returns what `jax-mlm evaluate --json` prints.

    Args:
        model: a run, a Hugging Face folder, a Hub name, or "bm25".
        overrides: such as `{"data.validation": "test.csv"}`. Without that key, a run is scored on what it held out.
        step: one of a run's kept steps, instead of the best or the newest.
    """
    return evaluate_model(os.fspath(model), step, overrides, Monitor())


def evaluate_model(name: str, step: int | None, overrides: Overrides, monitor: Monitor) -> dict[str, Any]:
    evaluation = evaluation_of(name, step, parse_overrides(overrides), monitor)
    scores = evaluation.scores()
    result = {"task": evaluation.task} | scores.metrics
    if warning := never_found(result):
        monitor.note(f"Warning: {warning}")
    if share := evaluation.trained_share():
        shown = f"{share:.0%}" if share >= 0.01 else "under 1%"
        monitor.note(f"{name} was trained on {shown} of this data, so it will score lower on new data.")
        result["trained_share"] = share
    return result | scores.breakdown


def evaluation_of(name: str, step: int | None, changes: Settings, monitor: Monitor) -> "Evaluation | KeywordEvaluation":
    if not names_bm25(name):
        return Evaluation(name, step, changes, monitor)
    require(step is None, f"{name} is not a run, so it has no step {step}")
    return KeywordEvaluation(changes, monitor)


class Evaluation:
    """A model, its data, and the task that is chosen from the two. Making it checks them, and scores nothing yet."""

    def __init__(self, name: str, step: int | None, changes: Settings, monitor: Monitor) -> None:
        self.name = name
        self.step = step
        self.monitor = monitor
        self.run = RunDir(stage_at(name, step)[0])
        # Whether a run is scored on the data that it was validated on.
        self.on_own_data = self.run.is_run and "data.validation" not in changes
        self.config = evaluate_config(self.run, changes)
        self.sources = [self.config.data.with_defaults(source) for source in self.config.data.validation]
        self.searches = Searches()

        model = read_model(name, step, monitor)
        model = with_prefixes(model, implied_prefixes(model))
        model = with_prefixes(model, self.config.search.prefixes)
        self.model = truncated(model, self.config.truncate_dim)
        self.tasks = tasks_of(self.model)

        self.task = self.config.task or self._default_task()
        choices = [*TASKS, *self.tasks]
        require(self.task in choices, f"{name} has no head for task={self.task}. Choose from {', '.join(choices)}")
        self.as_in_training = self._needs_the_trainers_validation()
        if self.as_in_training:
            require(not changes, f"{', '.join(changes)} needs data.validation")
            self.task = self.run.config.objective.kind
        else:
            self._check(changes)
        if self.task == "retrieval" and "search.language" not in changes:
            self._search_in_the_runs_language()

    @property
    def _is_fine_tuned_run(self) -> bool:
        return self.run.is_run and self.run.config.example_format is not None

    @property
    def _predicts_text(self) -> bool:
        return not self._is_fine_tuned_run and (self.run.is_run or self.model.predicts_tokens)

    def _default_task(self) -> str:
        """A model that predicts text is scored on text, unless the source holds examples for another of its tasks."""
        source = self.sources[0] if self.sources else None
        if source and Beir.find(source.path, source, SPLITS):
            return "retrieval"
        if source and not self.on_own_data and not source.field and holds_minimal_pairs(source):
            return "minimal_pairs"
        formats = {kind: task.example_format for kind, task in self.tasks.items()} or {"similarity": SIMILARITY}
        trained_for = self.model.objective.get("kind", "")
        task = trained_for if trained_for in formats else next(iter(formats))
        if self._predicts_text and not (source and holds_examples(source, formats[task])):
            return "language"
        return task

    def _needs_the_trainers_validation(self) -> bool:
        """Only the trainer can find the examples that a run held out, or score an objective that has no scorer."""
        if not (self.on_own_data and self._is_fine_tuned_run):
            return False
        has_scorer = self.run.config.objective.kind in self.tasks
        can_search = self.task == "retrieval" and not self.model.heads.classifier
        return not (self.sources and (has_scorer or can_search))

    def _check(self, changes: Settings) -> None:
        task = self.task
        has_data = self.sources or (self.on_own_data and task == "language")
        require(has_data, f"name the data to score {self.name} on: data.validation=PATH")
        self.config.check_keys_for(task)
        if task not in ("retrieval", "similarity"):
            require(not self.config.truncate_dim, f"truncate_dim applies only to vectors, and this is task={task}")
        if task == "language":
            read_options = [key for key in changes if key.startswith("data.") and key != "data.cache_dir"]
            require(not (self.on_own_data and read_options), f"{', '.join(read_options)} needs data.validation")
            require(self._predicts_text or self.model.predicts_tokens, f"{self.name} has no head that predicts tokens")

    def _search_in_the_runs_language(self) -> None:
        """A model that was adapted in some language gets that language's BM25 as its baseline."""
        rankers = self.run.config.rankers if self.run.is_run else None
        if rankers:
            self.config = replace(self.config, search=replace(self.config.search, language=rankers.language))

    def trained_share(self) -> float:
        """The share of the scored data that the model was trained on, as far as its run shows."""
        if self.on_own_data:
            return trained_share_of_held_out(self.name, self.run)
        return trained_share(self.name, self.sources)

    def scores(self) -> Scores:
        config = self.config
        if self.as_in_training and CROSS_VALIDATION in self.run.record:
            return cross_validated_scores(self.run, self.step)
        if self.as_in_training:
            return scores_as_in_training(self.model, self.run, config.dtype, self.monitor)
        if self.task == "language":
            return language_scores(self.model, self.on_own_data, config, self.monitor)
        model = Model(self.model, config.dtype)
        model.max_length = config.max_length or model.max_length
        if self.task == "minimal_pairs":
            return minimal_pair_scores(model, self.sources, self.monitor)
        with reporting_truncation(model, self.monitor):
            if self.task == "retrieval":
                return retrieval_scores(model, config, self.monitor, self.searches)
            return example_scores(model, self.tasks.get(self.task), self.sources, self.run.is_run, self.monitor)
