"""`data.unlabelled`: after its last step, a classifier labels more texts, and its output layer is fitted to all.

A model learns little from its own guesses alone. So each text's guess is first averaged with those of its nearest
neighbours, as in Correct and Smooth (Huang et al., 2021, arXiv:2010.13993). The neighbours are found by the trained
encoder and not the frozen one, which would group texts by their topic whatever the classes are.
"""

import heapq
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import scipy

from jax_mlm import linear
from jax_mlm.data.held_out import hash_fraction
from jax_mlm.inference.streaming import input_chunks
from jax_mlm.models import Params
from jax_mlm.objectives.finetuning.task import one_hot
from jax_mlm.text.examples import Example, token_key
from jax_mlm.training.best_step import may_choose
from jax_mlm.training.example_pipeline import ExamplePipeline
from jax_mlm.training.head_fitting import CHUNK, HeadFitter
from jax_mlm.training.hooks import Hook
from jax_mlm.training.setup.job import Job
from jax_mlm.training.step import TrainStep
from jax_mlm.training.validation import Evaluated, run_batches
from jax_mlm.utils import require
from jax_mlm.utils.storage import digest

SELF_TRAINS = "self_trains"  # The key under which `run.json` keeps what cross-validation has decided.
MOST_READ = 200_000  # Texts of each source.
MOST_USED = 10_000
NEIGHBOURS = 10
NEIGHBOURS_SHARE = 0.8  # Of a text's smoothed guess. The rest is its own.
SMOOTHING_ROUNDS = 15
SHARPNESS = 2  # It multiplies the logits, which a regularised head keeps small.


class SelfTraining:
    def __init__(self, job: Job, pipeline: ExamplePipeline, step: TrainStep) -> None:
        task = pipeline.task
        is_suitable = task.can_fit_head and task.link == "softmax"
        require(is_suitable, "data.unlabelled needs one class for each example, and at most 1,000 classes")
        self.job = job
        self.fitter = HeadFitter(pipeline, step)
        self.sample = self.fitter.sample()
        # A copy of a held-out example would make its score too high.
        known = {token_key(example.texts) for example in (*self.sample, *pipeline.held_out_examples)}
        given = _unlabelled(job, task.spec.stats.most)
        self.unlabelled = [example for example in given if token_key(example.texts) not in known]
        require(self.unlabelled, "data.unlabelled has no text that the labelled examples do not have")
        content = digest([[ids.tolist() for ids in example.texts] for example in given])
        is_same = job.record.setdefault("unlabelled", content) == content
        require(is_same, job.run_dir.mismatch("data.unlabelled has other texts than it began with"))

    def helps(self, without: Evaluated, with_them: Evaluated) -> bool:
        """Whether the scores speak for using the unlabelled texts. It tells the user too."""
        metric = str(self.job.metric)
        is_used = with_them.gain_over(without, metric) >= 0
        change = f"{metric} goes from {without.metrics[metric]:.4f} to {with_them.metrics[metric]:.4f}"
        outcome = "the last step learns from them" if is_used else "they are left out"
        self.job.monitor.note(f"With {len(self.unlabelled):,} unlabelled texts, {change}, so {outcome}.")
        self.job.record[SELF_TRAINS] = is_used
        return is_used

    def improved(self, params: Params, labelled: Sequence[Example]) -> Params:
        """`params` with another output layer. `labelled` is a part of `sample`."""
        fitter = self.fitter
        head = fitter.head_of(params)
        # Packing needs a label for each example, but `vectors` does not read it.
        unlabelled = [Example(example.texts, labelled[0].labels) for example in self.unlabelled]
        features = fitter.features(head, fitter.vectors(params, [*labelled, *unlabelled]))
        targets = fitter.targets(labelled)
        guesses = guessed_classes(features, targets)
        all_targets = np.concatenate([targets, one_hot(guesses.tolist(), fitter.outputs)])
        return fitter.placed(params, fitter.with_output(head, features, all_targets))


class SelfTrainingHook(Hook):
    """The new output layer is taken unless the cross-validation or the held-out examples speak against it."""

    def __init__(self, job: Job, self_training: SelfTraining) -> None:
        self.job = job
        self.self_training = self_training

    def after_last_step(self, params: Params) -> Params:
        job = self.job
        if job.record.get(SELF_TRAINS) is False:
            return params
        improved = self.self_training.improved(params, self.self_training.sample)
        fitter = self.self_training.fitter
        if fitter.pipeline.held_out is None:
            return improved
        before, after = (run_batches(fitter.step, weights, fitter.pipeline.held_out) for weights in (params, improved))
        if may_choose(job, before.metrics) and not self.self_training.helps(before, after):
            return params
        return improved


def guessed_classes(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """A class for each of `features [n, size]` after the first ones, which have `targets [labelled, classes]`."""
    count = len(targets)
    logits = linear.fit(features[:count], targets, "softmax")(features[count:])
    own = np.concatenate([targets, scipy.special.softmax(SHARPNESS * logits, 1)])
    graph = _neighbour_graph(features)
    smoothed = own
    for _ in range(SMOOTHING_ROUNDS):
        smoothed = NEIGHBOURS_SHARE * (graph @ smoothed) + (1 - NEIGHBOURS_SHARE) * own
    guesses = smoothed[count:] / smoothed[count:].sum(1, keepdims=True)
    # Smoothing lets large classes swallow small ones, so the classes' shares go halfway back to those of the labels.
    return (guesses * np.sqrt(targets.mean(0) / (guesses.mean(0) + 1e-12))).argmax(1)


def _neighbour_graph(features: np.ndarray) -> "scipy.sparse.csr_array":
    """`[n, n]`: symmetric weights between each text and its nearest ones by cosine, divided by the degrees' roots."""
    count = len(features)
    neighbours = min(NEIGHBOURS, count - 1)
    vectors = features - features.mean(0)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12
    nearest = np.empty((count, neighbours), int)
    weights = np.empty((count, neighbours))
    for start in range(0, count, CHUNK):
        rows = slice(start, start + CHUNK)
        cosines = vectors[rows] @ vectors.T
        np.fill_diagonal(cosines[:, rows], -np.inf)
        nearest[rows] = np.argpartition(cosines, -neighbours, 1)[:, -neighbours:]
        weights[rows] = np.take_along_axis(cosines, nearest[rows], 1).clip(0) ** 3
    row_starts = np.arange(count + 1) * neighbours
    graph = scipy.sparse.csr_array((weights.ravel(), nearest.ravel(), row_starts), shape=(count, count))
    graph = graph + graph.T
    scale = scipy.sparse.diags_array((graph.sum(1) + 1e-12) ** -0.5)
    return scale @ graph @ scale


def _unlabelled(job: Job, texts_each: int) -> list[Example]:
    """Distinct texts or pairs, read as `predict --input` reads them. Their hashes choose which are used."""
    data = job.config.data

    def records(source_number: int) -> Iterator[tuple[str, ...]]:
        source = data.with_defaults(data.unlabelled[source_number])
        for chunk in input_chunks(source, job.monitor, "pairs" if texts_each == 2 else "text"):
            yield from ((item,) if isinstance(item, str) else tuple(item) for item in chunk.inputs)

    read = (texts for number in range(len(data.unlabelled)) for texts in islice(records(number), MOST_READ))
    distinct = {texts for texts in read if all(map(str.strip, texts))}
    chosen = heapq.nsmallest(MOST_USED, distinct, key=lambda texts: hash_fraction("\n".join(texts)))
    encoded = iter(job.tokenizer.encode([text for texts in chosen for text in texts], words=True))
    return [Example([next(encoded) for _ in texts]) for texts in chosen]
