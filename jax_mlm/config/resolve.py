"""Makes the one frozen `RunConfig` of a run, from its request and the models that the request names."""

from collections.abc import Collection
from dataclasses import replace

from jax_mlm.config.checking import as_settings, by_key, validate, with_values
from jax_mlm.config.idle_keys import refuse_idle_keys, without_keys_of_other_objectives
from jax_mlm.config.request import RunRequest
from jax_mlm.config.schema import DEFAULTS, RunConfig
from jax_mlm.config.settings import Settings, alternatives, auto_keys, section, with_changes
from jax_mlm.models import ENCODERS, ModelConfig, Pretrained
from jax_mlm.objectives import default_objective, objective_class, objective_taught_by
from jax_mlm.utils import InputError, require

# The model's keys that may differ from those of `init_from`. They change neither the shape nor the meaning of a weight.
OVERRIDABLE = (
    "rotary_base",
    "local_rotary_base",
    "window",
    "global_every",
    "causal",
    "relative_max_distance",
    "dropout",
    "attention_dropout",
    "norm_eps",
    "init",
)
# The keys and sections that a resumed run may change.
ADJUSTABLE = (
    "run_dir",
    "plugins",
    "data.cache_dir",
    "train.steps",
    "train.tokens",
    "train.epochs",
    "train.minutes",
    "train.microbatches",
    "train.device_tokens",
    "train.log_every",
    "train.profile_steps",
    "train.trackers",
    "evaluation.every",
    "evaluation.rows",
    "evaluation.probes",
    "checkpoint.",
    "compute.",
    "mesh.",
    "distributed.",
    "prepare.",
)


def resolve_new(
    request: RunRequest,
    init_model: Pretrained | None = None,
    teacher: Pretrained | None = None,
    vocab_size: int | None = None,
) -> RunConfig:
    """The config of a new run. `vocab_size` is that of a tokenizer which the run is given."""
    settings = _with_teachers_objective(request.settings, teacher) if teacher else request.settings
    if init_model:
        config = _from_model(settings, init_model)
    elif teacher:
        config = validate(settings)
    else:
        config = request.draft
    if vocab_size:
        config = with_vocab_size(config, vocab_size)
    config = without_keys_of_other_objectives(config, request.written, DEFAULTS)
    if config.evaluation.folds and "data.holdout" in auto_keys(settings):
        config = with_values(config, {"data.holdout": 0})  # Cross-validation takes the place of a held-out part.
    refuse_idle_keys(config, request.written)
    if "model.width" in auto_keys(settings) and config.optimizer.base_rate is not None:
        raise InputError("optimizer.base_rate needs a number as model.width. Or set optimizer.learning_rate")
    return _with_derived_values(config)


def resolve_resumed(request: RunRequest, stored: RunConfig) -> RunConfig:
    """The config of a run that has begun. Its request holds what it inherited, so `init_from` need not exist."""
    # With `init_from` or a teacher, the draft has only defaults in the sections that those models decide.
    is_complete = not (request.draft.init_from or request.teacher)
    config = request.draft if is_complete else validate(request.settings)
    stored_values = by_key(stored)
    derived = {other: stored_values[other] for key in auto_keys(request.settings) for other in alternatives(key)}
    config = with_values(config, derived)
    if config.data.tokenizer or config.data.add_tokens or request.teacher:  # The tokenizer decided the size.
        config = with_vocab_size(config, stored.model.vocab_size)
    config = without_keys_of_other_objectives(config, request.written, stored)
    return _with_derived_values(config)


def with_vocab_size(config: RunConfig, size: int) -> RunConfig:
    return replace(config, model=replace(config.model, vocab_size=size))


def _with_derived_values(config: RunConfig) -> RunConfig:
    optimizer = config.optimizer.for_width(config.model.width, lora=bool(config.train.lora_rank))
    # The modules of a custom objective and encoder are stored, so that `load` can say which ones it needs.
    plugins = list(config.plugins)
    for cls in (config.objective_class, ENCODERS.get(str(config.model.encoder))):
        if cls and not cls.__module__.startswith(("jax_mlm.", "__main__")):
            plugins.append(cls.__module__)
    return replace(config, optimizer=optimizer, plugins=tuple(dict.fromkeys(plugins)))


def _with_teachers_objective(settings: Settings, teacher: Pretrained) -> Settings:
    """By default, a student learns what its teacher does."""
    given = section(settings, "objective")
    cls = objective_taught_by(teacher, given.get("kind"))
    return settings | {"objective": cls.inherited_settings(teacher, given) | {"kind": cls.kind} | given}


def _from_model(settings: Settings, init_model: Pretrained) -> RunConfig:
    """Lays `settings` over the model and the objective of `init_from`, and checks that its weights still fit."""
    given = section(settings, "objective")
    cls = objective_class(str(given["kind"])) if "kind" in given else default_objective(init_model)
    inherited = cls.inherited_settings(init_model, given) | {"kind": cls.kind}
    model = as_settings(init_model.config)
    if cls.causal is not None:
        model["causal"] = cls.causal
    settings = settings | {"model": model | section(settings, "model"), "objective": inherited | given}
    data = section(settings, "data")
    if data.get("tokenizer") or data.get("add_tokens"):  # The tokenizer will decide the size.
        settings = with_changes(settings, {"model.vocab_size": model["vocab_size"]})

    config = validate(settings)
    _check_weights_fit(config, model)
    for name in inherited.keys() & cls.size_keys:
        value = getattr(config.objective, name)
        require(
            value == inherited[name], f"objective.{name}={value} does not fit init_from, which has {inherited[name]}"
        )
    return config


def _check_weights_fit(config: RunConfig, inherited: Settings) -> None:
    overridable = list(OVERRIDABLE)
    if not config.model.has_position_table:
        overridable.append("max_positions")
    for name, value in as_settings(config.model).items():
        # A custom encoder's own keys may differ. If one changes a shape, `initial_params` refuses it.
        if not hasattr(ModelConfig, name) or name in overridable or value == inherited[name]:
            continue
        message = f"model.{name}={value} does not fit init_from, which has {inherited[name]}"
        message += f". Only {', '.join(overridable)} can differ"
        if config.init_layers is not None:
            message += ". For a student of your own sizes, set init_layers=null"
        raise InputError(message)


def differences(config: RunConfig, stored: RunConfig, ignored: Collection[str] = ()) -> list[str]:
    """In words, each way in which `config` describes another run than the `stored` one."""
    theirs = _identity(stored)
    return [
        f"{key} is {theirs.get(key)} there, not {value}"
        for key, value in _identity(config).items()
        if theirs.get(key) != value and key not in ignored
    ]


def _identity(config: RunConfig) -> Settings:
    """The values that make a run what it is."""
    values = {key: value for key, value in by_key(config).items() if not key.startswith(ADJUSTABLE)}
    if config.objective_class.metric:  # Scores on other rows could not be compared with the best one so far.
        values["evaluation.rows"] = config.evaluation.rows
    # Sources may move. They are compared later, by their text.
    del values["data.train"], values["data.validation"], values["data.exclude"], values["data.unlabelled"]
    values["the list of weights in data.train"] = [source.weight for source in config.data.train]
    values["the list of filters in data.train"] = [source.filters for source in config.data.train]
    values["the number of sources in data.validation"] = len(config.data.validation)
    values["the number of sources in data.unlabelled"] = len(config.data.unlabelled)
    return values
