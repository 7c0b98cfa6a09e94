"""Builds a fine-tuning objective. Its head and its loss depend on the labels that the examples turn out to have."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, cast

from jax_mlm.config.schema import RunConfig
from jax_mlm.data import Corpus, label_counts, stats_of
from jax_mlm.hub.families.base import Family, family_of
from jax_mlm.models import ClassifierConfig, Heads, Pooling
from jax_mlm.objectives import Task, TaskSpec
from jax_mlm.runs.migrations import Record
from jax_mlm.text.examples import DatasetStats
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.training.setup.start import Start
from jax_mlm.utils import InputError, Monitor, require

# With more examples, a classifier learns as well from the first token, for which the last layer does far less work.
MOST_EXAMPLES_FOR_THE_MEAN = 20_000


@dataclass(frozen=True)
class TrainingLabels:
    """What the examples of the training sources hold."""

    stats: DatasetStats
    counts: Counter[str]  # How often each label occurs, held out or not.
    examples: int  # Those that are trained on.
    task_class: type[Task]

    @classmethod
    def of(cls, config: RunConfig, corpus: Corpus) -> "TrainingLabels":
        assert config.example_format
        caches = corpus.caches[: len(config.data.train)]
        counts, has_label_lists = label_counts(caches)
        stats = replace(stats_of(caches), multi_label=has_label_lists and config.example_format.multi_label)
        task_class = cast(type[Task], config.objective_class).variant(config.objective, stats)
        return cls(stats, counts, corpus.statistics(None)["documents"], task_class)


def build_task(
    config: RunConfig,
    start: Start,
    tokenizer: Tokenizer,
    corpus: Corpus,
    labels: TrainingLabels,
    record: Record,
    monitor: Monitor,
) -> tuple[Task, Record]:
    """The task, and what it adds to the run's `record`."""
    cls = labels.task_class
    sources = [config.data.with_defaults(source) for source in config.data.train]
    user_vouches_for_labels = any(source.skip_labels is not None for source in sources)
    if not start.resumed and not user_vouches_for_labels:
        cls.check_labels(config.objective, labels.counts)

    heads = start.init_model.heads if start.init_model else Heads()
    family = family_of(config.model, heads, record["family"])
    earlier_head = start.resumed.classifier if start.resumed else heads.classifier
    spec = TaskSpec(
        labels.stats,
        config.train.batch_size,
        _head(config, family, earlier_head, labels),
        Pooling.from_record(record["pooling"]),
        tokenizer.prompt_length,
        tokenizer.decode,
    )
    options: dict[str, Any] = {"teacher": start.teacher} if start.teacher else {}  # A user's task need not take one.
    task = cls(config.objective, config.model, tokenizer.vocabulary, config.data.length, spec, **options)
    _check_sources(task, corpus)
    for line in task.describe_labels(labels.counts):
        monitor.note(line)

    added: Record = {"family": family.name}
    if start.init_model:
        keeps_its_limit = task.already_does(start.init_model) and "data.length" not in start.request.written
        added["max_length"] = start.init_model.max_length if keeps_its_limit else config.data.length
    return task, added


def _head(
    config: RunConfig, family: Family, earlier: ClassifierConfig | None, labels: TrainingLabels
) -> ClassifierConfig:
    """The `earlier` classifier if it is of the right kind, or else a new one as the model's family has it."""
    assert config.example_format
    per_token = config.example_format.per_token
    # A head without a pooling labels each token. A new head has no labels yet, because the task fills them in.
    if earlier and (earlier.pooling is None) == per_token:
        return earlier
    if per_token:
        return family.classifier(config.model, (), None)
    if config.model.causal:  # Its first token sees no text.
        return family.classifier(config.model, (), "mean")
    # Before training, the mean says far more about a text than the first token does. For a pair, neither says much.
    prefers_the_mean = labels.stats.most == 1 and labels.examples <= MOST_EXAMPLES_FOR_THE_MEAN
    if prefers_the_mean and family.mean_pooling:
        return family.classifier(config.model, (), family.mean_pooling)
    return family.classifier(config.model, (), family.poolings[0])


def _check_sources(task: Task, corpus: Corpus) -> None:
    """Checks that every source holds examples of the same kind as the training data."""
    training = task.spec.stats
    for number, (source, cache) in enumerate(zip(corpus.config.sources, corpus.caches, strict=True)):
        labelled_blocks = [bool(block.labels) for block in cache.blocks]
        # With lists of labels, an example may have none.
        is_labelled = any(labelled_blocks) if training.multi_label else all(labelled_blocks)
        if training.labels and not is_labelled:
            raise InputError(f"{source.path} has no labels, but other examples do. Give all a label column, or none")
        _, has_label_lists = label_counts([cache])
        stats = replace(stats_of([cache]), multi_label=has_label_lists)
        require(training.labels or not stats.labels, f"{source.path} has labels, but the training data has none")
        task.check_source(source.path, stats, validation=number >= len(corpus.config.train))
