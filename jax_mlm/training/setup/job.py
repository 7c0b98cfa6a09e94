"""Builds what a run needs before it is put on devices: the tokenizer, the tokenized corpus and the objective."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from jax_mlm.cluster import workers_for
from jax_mlm.config.resolve import with_vocab_size
from jax_mlm.config.schema import RunConfig
from jax_mlm.data import CacheBuilder, Corpus, DataConfig
from jax_mlm.data.config import CHARACTERS
from jax_mlm.inference.load import run_as_model
from jax_mlm.models import Params, Pretrained
from jax_mlm.objectives import Objective
from jax_mlm.runs import RunDir
from jax_mlm.runs.migrations import Record
from jax_mlm.text.batch import Vocabulary
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.training.setup.derived import Derivation
from jax_mlm.training.setup.fine_tuning import TrainingLabels, build_task
from jax_mlm.training.setup.hooks import SetupHooks
from jax_mlm.training.setup.opening import SourceOpener
from jax_mlm.training.setup.sources import SourcePreparer, cache_root
from jax_mlm.training.setup.start import Start
from jax_mlm.utils import Hosts, InputError, Monitor, require
from jax_mlm.utils.storage import Path


@dataclass
class Job:
    """A run, or one stage of it, that is ready to be put on devices."""

    config: RunConfig
    setup_hooks: SetupHooks  # They choose the data, the first weights and the validator. A `Hook` follows the loop.
    hosts: Hosts
    monitor: Monitor
    resumed: RunDir | None  # The run's folder, if it has a checkpoint to go on from.
    init_model: Pretrained | None  # What `init_from` names, until the first state has been made from it.
    tokenizer: Tokenizer
    tokenizer_folder: str | None  # Where the cache keeps the tokenizer, if it was learned from the corpus.
    corpus: Corpus
    objective: Objective
    record: Record  # What `run.json` keeps.
    derivation: Derivation
    files: dict[str, Any] = field(default_factory=dict)  # More JSON files for the run's folder, by name.
    later_stage: bool = False  # Whether `init_from` is the stage before this one.

    @property
    def run_dir(self) -> RunDir:
        return self.resumed or RunDir(self.config.run_dir)

    @property
    def metric(self) -> str | None:
        """The validation metric that chooses the best step. In pre-training there is none."""
        return self.config.evaluation.metric or self.objective.metric

    def as_model(self, params: Params) -> Pretrained:
        """The model that `load` would give, if the run had stored these NumPy parameters."""
        return run_as_model(self.config.run_dir, self.config, self.record, self.tokenizer, params)


def build_job(
    start: Start,
    hooks: SetupHooks,
    hosts: Hosts,
    monitor: Monitor,
    later_data: Sequence[DataConfig] = (),
    checked: set[Path] | None = None,
    dry_run: bool = False,
) -> Job:
    """All hosts call it together. What an earlier command has tokenized is taken from the cache.

    Args:
        later_data: the data of later stages, whose held-out text must not be trained on here either.
        checked, dry_run: as for `CacheBuilder`.
    """
    config = start.config
    root = cache_root(config, hosts)
    builder = CacheBuilder(root, workers_for(config.prepare, root, hosts, monitor), checked, dry_run)
    derivation = Derivation(start, hosts)
    opener = SourceOpener(config.data, hooks, builder, start.resumed)
    config = derivation.with_split(config, opener)
    config = derivation.with_vocabulary(config, derivation.corpus_tokens(config, opener))
    sources = SourcePreparer(config, hooks, builder, start.resumed, later_data)

    tokenizer = start.tokenizer
    if tokenizer is None:
        tokenizer = sources.train_tokenizer()
        if config.data.tokenizer == CHARACTERS:
            config = with_vocab_size(config, tokenizer.vocabulary.size)
    elif config.data.add_tokens and not start.resumed:
        tokenizer = sources.add_tokens(tokenizer)
        # The text decides how many tokens are added.
        config = with_vocab_size(config, max(config.model.vocab_size, tokenizer.vocabulary.size))
    dropped = config.model.dropped_token
    mask = tokenizer.vocabulary.mask
    require(dropped in (None, mask), f"model.dropped_token is {dropped}, but the tokenizer's mask token is {mask}")
    if start.teacher:
        _check_teacher(start.teacher, tokenizer, config)

    record = dict(start.resumed.record) if start.resumed else first_record(start)
    objective: Objective
    if config.example_format:
        if config.example_format.words:
            tokenizer = tokenizer.for_words()
        corpus, record["sources"] = sources.prepare(tokenizer)
        labels = TrainingLabels.of(config, corpus)
        config = derivation.for_examples(config, labels)
        objective, task_record = build_task(config, start, tokenizer, corpus, labels, record, monitor)
        record |= task_record
    else:
        # Building the objective checks its keys. That comes first, because tokenizing can take hours.
        build_objective(config, tokenizer.vocabulary, start.teacher)
        corpus, record["sources"] = sources.prepare(tokenizer)
        config = derivation.with_sizes(config, corpus.statistics(None)["tokens"])
        config = derivation.with_length(config, corpus, tokenizer.vocabulary)
        if not start.resumed:
            record["max_length"] = _max_length(config, start.init_model)
        objective = build_objective(config, tokenizer.vocabulary, start.teacher)
        config = derivation.for_text(config, corpus.statistics(objective.layout)["rows"])
    record |= objective.record()

    init_model = start.init_model
    start.init_model = None  # Only the job holds the weights, so that it can free them.
    return Job(
        config=config,
        setup_hooks=hooks,
        hosts=hosts,
        monitor=monitor,
        resumed=start.resumed,
        init_model=init_model,
        tokenizer=tokenizer,
        tokenizer_folder=sources.tokenizer_folder,
        corpus=corpus,
        objective=objective,
        record=record,
        derivation=derivation,
    )


def build_objective(config: RunConfig, vocabulary: Vocabulary, teacher: Pretrained | None) -> Objective:
    """A pre-training objective. Unlike a task, it does not depend on the data."""
    options: dict[str, Any] = {"teacher": teacher} if teacher else {}  # A user's objective need not take one.
    return config.objective_class(config.objective, config.model, vocabulary, config.data.length, **options)


def first_record(start: Start) -> Record:
    """What the `run.json` of a new run says before its data is read."""
    config = start.config
    record = {
        "command": start.request.summary(),
        "family": None,
        "pooling": None,
        "max_length": _max_length(config, start.init_model),
        "ramp_parts": None,
    }
    model = start.init_model
    if model is None:
        return record
    if model.pooling:
        # Pre-training does not carry an embedding model's dense layers along.
        pooling = model.pooling if config.example_format else replace(model.pooling, dense=())
        record["pooling"] = asdict(pooling)
    return record | {"family": model.family, "base_model": model.base_model}


def _max_length(config: RunConfig, init_model: Pretrained | None) -> int:
    return max(config.data.length, init_model.max_length if init_model else 0)


def _check_teacher(teacher: Pretrained, tokenizer: Tokenizer, config: RunConfig) -> None:
    """Both models read the same rows, so they need the same tokens, and the teacher enough positions."""
    advice = f"To move the student to the teacher's, set data.tokenizer={teacher.name} and leave out data.add_tokens"
    is_same = tokenizer.backend.get_vocab() == teacher.tokenizer.backend.get_vocab()
    require(is_same, f"the student and the teacher have different vocabularies. {advice}")
    limit = teacher.config.max_positions
    if teacher.config.has_position_table and config.data.length > limit:
        raise InputError(f"data.length={config.data.length} is past the teacher's {limit} learned positions")
