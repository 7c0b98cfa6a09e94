"""Builds a job from its settings: first the config, then the tokenizer, the corpus and the objective."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from typing import Any

from jax_mlm.cluster import workers_for
from jax_mlm.config.checking import as_settings, checked, validate
from jax_mlm.config.idle_keys import refuse_idle_keys
from jax_mlm.config.request import RunRequest
from jax_mlm.config.schema import RunConfig
from jax_mlm.config.settings import flattened, section, with_changes
from jax_mlm.data import CacheBuilder, Corpus, label_counts, stats_of
from jax_mlm.hub.families.base import Family, family_of
from jax_mlm.hub.repository import Repository
from jax_mlm.inference.load import run_as_model, tokenizer_for
from jax_mlm.models import ENCODERS, ClassifierConfig, Heads, ModelConfig, Params, Pooling, Pretrained
from jax_mlm.objectives import DEFAULT_KIND, OBJECTIVES, Objective, Task, TaskSpec
from jax_mlm.parallel.distributed import join
from jax_mlm.runs import RunDir
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.training.new_vocabulary import with_tokenizer
from jax_mlm.training.resume import same_run, stored_tokenizer
from jax_mlm.training.sources import SourcePreparer, cache_root
from jax_mlm.training.teacher import checked_teacher, with_teacher
from jax_mlm.training.warm_start import config_from_model, config_from_run, read_init_model
from jax_mlm.utils import Hosts, InputError, Monitor, Silent, require
from jax_mlm.utils.storage import Path


@dataclass
class Job:
    """What a run needs before it is put on devices."""

    config: RunConfig
    hosts: Hosts
    monitor: Monitor
    resumed: RunDir | None  # The run folder, if it has a checkpoint to go on from.
    init_model: Pretrained | None  # The model that `init_from` names, unless the run is resumed.
    tokenizer: Tokenizer
    corpus: Corpus
    objective: Objective
    record: dict[str, Any]  # What `run.json` keeps.
    later_stage: bool = False  # Whether `init_from` is the stage before this one.
    tokenizer_folder: str | None = None  # Where the cache keeps the tokenizer, if it was learned from the corpus.

    def as_model(self, params: Params) -> Pretrained:
        """The model that `load` would give, if the run had stored these NumPy parameters."""
        return run_as_model(self.config.run_dir, self.config, self.record, self.tokenizer, params)


def early_config(request: RunRequest) -> RunConfig:
    """The config before `init_from` is read. With `init_from`, the model and objective sections are not final."""
    settings = request.settings
    kind = {"kind": section(settings, "objective").get("kind", DEFAULT_KIND)}
    return validate(settings | {"model": {}, "objective": kind} if settings.get("init_from") else settings)


def join_hosts(request: RunRequest, monitor: Monitor) -> tuple[Hosts, Monitor]:
    """Connects to the other hosts. The monitor that comes back prints only on the first host."""
    hosts = join(early_config(request).distributed)
    return hosts, monitor if hosts.is_main else Silent()


def build_job(
    request: RunRequest,
    hosts: Hosts,
    monitor: Monitor,
    resumed: RunDir | None = None,
    model: Pretrained | None = None,
    checked: set[Path] | None = None,
    dry_run: bool = False,
) -> Job:
    """`model` is what `init_from` names, if the caller has already read it. The last two are `CacheBuilder`'s."""
    request, teacher = with_teacher(request, monitor)
    init_model = None if resumed else read_init_model(early_config(request), monitor, model)
    config, tokenizer = build_config(request, resumed, init_model, teacher)
    root, wanted = cache_root(config, hosts), config.example_format
    builder = CacheBuilder(root, workers_for(config.prepare, root, hosts, monitor), checked, dry_run)
    sources = SourcePreparer(config, builder, resumed, request.later_data)
    if tokenizer is None:
        tokenizer = sources.train_tokenizer()
    elif config.data.add_tokens and not resumed:
        tokenizer = sources.add_tokens(tokenizer)
        size = max(config.model.vocab_size, tokenizer.vocabulary.size)
        config = replace(config, model=replace(config.model, vocab_size=size))
    if init_model and tokenizer is not init_model.tokenizer:
        init_model = with_tokenizer(init_model, tokenizer, config.model.vocab_size, monitor)
    taught: Any = {"teacher": checked_teacher(teacher, tokenizer, config)} if teacher else {}
    tokenizer = tokenizer.for_words() if wanted and wanted.words else tokenizer
    record = resumed.record if resumed else first_record(config, init_model)
    cls, arguments = config.objective_class, (config.objective, config.model, tokenizer.vocabulary, config.data.length)
    if wanted and issubclass(cls, Task):
        corpus, entries = sources.prepare(tokenizer)
        heads = init_model.heads if init_model else Heads()
        family = family_of(config.model, heads, record["family"])
        stored = resumed.classifier if resumed else heads.classifier
        counts, several = label_counts(caches := corpus.caches[: len(config.data.train)])
        stats = replace(stats_of(caches), multi_label=several and wanted.multi_label)
        examples = sum(block.documents for cache in caches for block in cache.blocks)
        if not resumed and all(config.data.with_defaults(source).skip_labels is None for source in config.data.train):
            cls.variant(config.objective, stats).check_labels(config.objective, counts)
        head, pooling = _head(config.model, wanted.words, family, stored), record["pooling"]
        spec = TaskSpec(stats, config.train.batch_size, head, Pooling.from_record(pooling), tokenizer.prompt_length)
        spec = replace(spec, label_shares={label: count / examples for label, count in counts.items()})
        objective: Objective = (
            task := _checked(cls.variant(config.objective, stats)(*arguments, spec, **taught), corpus)
        )
        for line in task.describe_labels(counts):
            monitor.note(line)
        record = record | {"family": family.name}
        if init_model:
            kept = task.already_does(init_model) and "data.length" not in request.written
            record["max_length"] = init_model.max_length if kept else config.data.length
    else:
        objective = cls(*arguments, **taught)  # It checks its settings first, because tokenizing can take hours.
        corpus, entries = sources.prepare(tokenizer)
    record = record | objective.record() | {"sources": entries}
    job = Job(config, hosts, monitor, resumed, init_model, tokenizer, corpus, objective, record)
    return replace(job, later_stage=request.later_stage, tokenizer_folder=sources.tokenizer_folder)


def build_config(
    request: RunRequest,
    resumed: RunDir | None = None,
    init_model: Pretrained | None = None,
    teacher: Pretrained | None = None,
) -> tuple[RunConfig, Tokenizer | None]:
    """The config, and the tokenizer unless it has to be trained. Neither has the tokens of `data.add_tokens` yet."""
    config, tokenizer = early_config(request), init_model.tokenizer if init_model else None
    if init_model:
        config = config_from_model(request.settings, init_model)
    elif resumed and config.init_from:
        config = config_from_run(request.settings, config.init_from, resumed)
    if name := config.data.tokenizer:
        tokenizer = stored_tokenizer(resumed, name) if resumed else Repository(name).tokenizer()
        tokenizer = tokenizer_for(tokenizer, config.model, init_model.pooling) if init_model else tokenizer
    elif teacher and not config.init_from:
        tokenizer = teacher.tokenizer
    if tokenizer and (name or not config.init_from):
        config = replace(config, model=replace(config.model, vocab_size=tokenizer.vocabulary.size))
    config = _without_inapplicable_keys(config, request.written, resumed.config if resumed else RunConfig("unused"))
    if not resumed:
        refuse_idle_keys(config, request.written)
    # Store the modules of a custom objective and encoder as plugins, so that `load` can say which ones it needs.
    homes = [cls.__module__ for cls in (config.objective_class, ENCODERS.get(str(config.model.encoder))) if cls]
    homes = [name for name in homes if not name.startswith(("jax_mlm.", "__main__"))]
    plugins = dict.fromkeys([*config.plugins, *homes])
    optimizer = config.optimizer.for_width(config.model.width, lora=bool(config.train.lora_rank))
    config = replace(config, plugins=tuple(plugins), optimizer=optimizer)
    return (same_run(config, resumed), resumed.tokenizer) if resumed else (config, tokenizer)


def _without_inapplicable_keys(config: RunConfig, written: Collection[str], baseline: RunConfig) -> RunConfig:
    """Resets the keys of other objectives to their values in `baseline`. If the user changed one, that is an error."""
    given, kept, usual = (dict(flattened(as_settings(side))) for side in (config, baseline, RunConfig("unused")))
    others = set().union(*(cls.run_keys() for cls in OBJECTIVES.values())) - config.objective_class.run_keys()
    if "data.label" in others and "data.train" in written and any(source.label for source in config.data.train):
        require(config.data.train == baseline.data.train, f"objective.kind={config.objective.kind} reads no label")
    if "data.filters" in others and "data.train" in written and any(source.filters for source in config.data.train):
        raise InputError(f"objective.kind={config.objective.kind} takes no filters. They are only for pre-training")
    for key in sorted(others):
        kinds = ", ".join(sorted(kind for kind, cls in OBJECTIVES.items() if key in cls.run_keys()))
        if key in written and given[key] not in (kept[key], usual[key]):
            raise InputError(f"{key} does not apply to objective.kind={config.objective.kind}. It is only for {kinds}")
    return checked(type(config), with_changes(as_settings(config), {key: kept[key] for key in others}))


def first_record(config: RunConfig, init_model: Pretrained | None) -> dict[str, Any]:
    if init_model is None:
        return {"family": None, "pooling": None, "max_length": config.data.length}
    pooling, length = init_model.pooling, max(init_model.max_length, config.data.length)
    if pooling and not config.example_format:  # Pre-training does not carry dense layers along.
        pooling = replace(pooling, dense=())
    base = {"base_model": init_model.base_model}
    return {"family": init_model.family, "pooling": pooling and asdict(pooling), "max_length": length} | base


def _head(model: ModelConfig, by_word: bool, family: Family, stored: ClassifierConfig | None) -> ClassifierConfig:
    """The `stored` classifier if it is of the right kind, or else a new one as the model's family has it."""
    if stored and (stored.pooling is None) == by_word:
        return stored
    pooling = "mean" if model.causal else family.poolings[0]  # A causal model's first token sees no text.
    return family.classifier(model, (), None if by_word else pooling)


def _checked(task: Task, corpus: Corpus) -> Task:
    """Checks that every source holds examples of the same kind as the training data."""
    for number, (source, cache) in enumerate(zip(corpus.config.sources, corpus.caches, strict=True)):
        labelled = (any if task.spec.stats.multi_label else all)(block.labels for block in cache.blocks)
        if task.spec.stats.labels and not labelled:
            raise InputError(f"{source.path} has no labels, but other examples do. Give all a label column, or none")
        stats = replace(stats_of([cache]), multi_label=label_counts([cache])[1])
        require(task.spec.stats.labels or not stats.labels, f"{source.path} has labels, but the training data has none")
        task.check_source(source.path, stats, validation=number >= len(corpus.config.train))
    return task
