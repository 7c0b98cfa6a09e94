"""Scores a fine-tuning run that has too few examples to hold any out.

Before the run's first step, each fold is scored by a model that is trained on the other folds as the run will be. So
the run's only validation lines are those of its start and of its last step.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jax_mlm.data import ListedExamples
from jax_mlm.decisions import Decisions
from jax_mlm.intervals import Metrics
from jax_mlm.models import Params
from jax_mlm.objectives.finetuning.pairs import InBatchNegatives
from jax_mlm.optim.optimizers import TrainState, scheduled
from jax_mlm.runs import CROSS_VALIDATION, DECISIONS_FILE, Line, Progress, conclusion
from jax_mlm.text.examples import Example
from jax_mlm.text.words import folded
from jax_mlm.training.best_step import FEW_EXAMPLES
from jax_mlm.training.example_pipeline import ExamplePipeline
from jax_mlm.training.hooks import Validator
from jax_mlm.training.self_training import SelfTraining
from jax_mlm.training.setup.job import Job
from jax_mlm.training.step import TrainStep
from jax_mlm.training.validation import Evaluated, run_batches

Selection = Callable[[Example], bool]  # Whether an example may be learned from.


class CrossValidation:
    """Examples with the same first text share a fold, so that no copy and no query is on both sides."""

    def __init__(self, job: Job, pipeline: ExamplePipeline, step: TrainStep) -> None:
        self.job = job
        self.pipeline = pipeline
        self.step = step
        self.examples = job.corpus.training_examples()
        groups = defaultdict(list)
        for number, example in enumerate(self.examples):
            groups[self._key(example)].append(number)
        self.folds = min(job.config.evaluation.folds, len(groups))

        # The groups are dealt out in the order of their labels, so that each fold gets its share of each class.
        keys = list(groups)
        np.random.RandomState(0).shuffle(keys)
        keys.sort(key=lambda key: list(self.examples[groups[key][0]].labels))
        self._fold_of = {key: place % self.folds for place, key in enumerate(keys)}
        self._members = [
            [number for key in keys[fold :: self.folds] for number in groups[key]] for fold in range(self.folds)
        ]

    def run(self, first_state: Callable[[Selection], TrainState], self_training: SelfTraining | None) -> None:
        """Puts the scores into the job's record. `first_state` gives a start that has seen only a selection."""
        # A ranking is among a fold's own examples, and among very few any model is right.
        fewest = self.folds * FEW_EXAMPLES if isinstance(self.pipeline.task, InBatchNegatives) else 2
        if self.folds < 2 or len(self.examples) < fewest:
            self.job.monitor.note("There are too few different examples to cross-validate, so the run has no score.")
            return
        results: dict[str, list[Evaluated]] = defaultdict(list)
        for fold in range(self.folds):
            for name, evaluated in self._scores_of(fold, first_state, self_training).items():
                results[name].append(evaluated)
        scores = {name: Evaluated.joined(parts) for name, parts in results.items()}

        self_trains = self_training is not None and self_training.helps(scores["trained"], scores["self_trained"])
        start = scores["start"]
        trained = scores["self_trained" if self_trains else "trained"]
        keeps_start = trained.is_clearly_worse(start, str(self.job.metric))
        self.job.record[CROSS_VALIDATION] = {
            "start": start.metrics | {"folds": self.folds},
            "trained": trained.metrics | {"folds": self.folds},
            "keeps_start": keeps_start,
        }
        self._keep_decisions((start if keeps_start else trained).decisions)

    def _key(self, example: Example) -> str:
        example_format = self.job.config.example_format
        ids = np.concatenate(example.texts) if example_format and example_format.words else example.texts[0]
        text = self.job.tokenizer.decode(ids)
        return folded(text)

    def _scores_of(
        self, fold: int, first_state: Callable[[Selection], TrainState], self_training: SelfTraining | None
    ) -> dict[str, Evaluated]:
        def is_selected(example: Example) -> bool:
            return self._fold_of.get(self._key(example)) != fold

        held_out = self.pipeline.as_held_out([self.examples[number] for number in self._members[fold]])
        state = first_state(is_selected)
        scores = {"start": run_batches(self.step, state.params, held_out)}
        params = self._trained(state, list(filter(is_selected, [*self.examples, *self.pipeline.names])), fold)
        scores["trained"] = run_batches(self.step, params, held_out)
        if self_training:
            params = self_training.improved(params, list(filter(is_selected, self_training.sample)))
            scores["self_trained"] = run_batches(self.step, params, held_out)
        return scores

    def _trained(self, state: TrainState, examples: Sequence[Example], fold: int) -> Params:
        """It takes as many epochs as the run does, and goes through the run's schedule in fewer steps."""
        pipeline = self.pipeline
        seed = self.job.config.seed
        rows = ListedExamples(examples, seed)
        steps = math.ceil(pipeline.steps * len(examples) / pipeline.examples.per_epoch)
        for number in range(steps):
            position = number * pipeline.steps // steps
            taken = rows.take(number * pipeline.batch_size + np.arange(pipeline.batch_size))["examples"]
            batch = pipeline.batch_of(taken, position)
            batch, microbatches = pipeline.place_with_votes(batch, position)
            jax.block_until_ready(state)  # Otherwise all steps would be queued at once.
            now = scheduled(self.job.config.optimizer, position, pipeline.steps)
            state, _ = self.step.train(state, batch, seed, now, microbatches)
            detail = f"fold {fold + 1} of {self.folds}; evaluation.folds=0 skips this"
            self.job.monitor.progress("Cross-validating", fold + (number + 1) / steps, self.folds, detail)
        return state.params

    def _keep_decisions(self, decisions: Decisions | None) -> None:
        """They are numbered as the training examples are, so that `evaluate` and a report can show the texts."""
        if decisions:
            numbers = np.concatenate(self._members)
            renumbered = decisions._replace(example=numbers[decisions.example], log_odds=decisions.log_odds.round(3))
            self.job.files[DECISIONS_FILE] = {name: array.tolist() for name, array in renumbered._asdict().items()}


class CrossValidator(Validator):
    """Gives the scores that `CrossValidation` has recorded, at the steps that they belong to."""

    def __init__(self, job: Job, progress: Progress, steps: int) -> None:
        self.record = job.record
        self.progress = progress
        self.by_step = {0: job.record[CROSS_VALIDATION]["start"], steps: job.record[CROSS_VALIDATION]["trained"]}

    def metrics(self, params: Params) -> Metrics | None:
        return self.by_step.get(self.progress.step)

    def conclusion(self, lines: Sequence[Line], progress: Progress) -> str:
        return conclusion(lines, self.record, progress.loaded_step)
