"""Keys that would have no effect in a run. If the user sets one, it is refused and not passed over."""

from collections.abc import Callable, Collection

from jax_mlm.config.checking import by_key, with_values
from jax_mlm.config.schema import DEFAULTS, RunConfig
from jax_mlm.objectives import OBJECTIVES
from jax_mlm.utils import InputError, require

_BUCKETED = ("relative", "disentangled")
# The keys, what they need in words, and the test for it. A custom `model.encoder` may read keys in ways of its own, so
# it passes some of the tests.
_NEEDS: list[tuple[tuple[str, ...], str, Callable[[RunConfig], object]]] = [
    (
        ("optimizer.beta1", "optimizer.beta2", "optimizer.eps"),
        "optimizer.kind=adamw or muon",
        lambda config: config.optimizer.kind != "adafactor",
    ),
    (
        ("optimizer.decay_share",),
        "optimizer.schedule=wsd or wsd_sqrt",
        lambda config: config.optimizer.schedule in ("wsd", "wsd_sqrt"),
    ),
    (
        ("model.rotary_base", "model.local_rotary_base"),
        "model.positions=rotary",
        lambda config: config.model.encoder or config.model.positions == "rotary",
    ),
    (
        ("model.global_every", "model.local_rotary_base"),
        "model.window",
        lambda config: config.model.encoder or config.model.window,
    ),
    (
        ("model.relative_buckets", "model.relative_max_distance"),
        "model.positions=relative or disentangled",
        lambda config: config.model.encoder or config.model.positions in _BUCKETED,
    ),
    (("model.position_offset",), "learned positions", lambda config: config.model.has_position_table),
    (("model.tied_output",), "model.decoder_layers", lambda config: config.model.decoder_layers),
    (("data.negatives",), "data.negatives_from", lambda config: config.data.negatives_from),
    (
        ("data.label_separator",),
        "objective.kind=classify",
        lambda config: config.example_format and config.example_format.multi_label,
    ),
    (
        ("evaluation.folds",),
        "data.holdout=0 and no data.validation",
        lambda config: not config.data.validation and not config.data.holdout,
    ),
    (("data.skip_labels",), "a fine-tuning objective", lambda config: config.example_format),
]
CONDITIONAL_KEYS = {key for keys, _, _ in _NEEDS for key in keys}


def refuse_idle_keys(config: RunConfig, written: Collection[str]) -> None:
    """Raises an `InputError` if the user has `written` a value, other than the default, without what it needs."""
    values = by_key(config)
    defaults = by_key(DEFAULTS)
    for keys, need, is_met in _NEEDS:
        for key in keys:
            if key in written and values[key] != defaults[key] and not is_met(config):
                raise InputError(f"{key} has no effect without {need}. Set that too, or leave {key} out")
    if config.optimizer.kind == "muon" and (config.train.lora_rank or config.model.encoder):
        reason = "LoRA freezes them" if config.train.lora_rank else "model.encoder replaces them"
        raise InputError(f"optimizer.kind=muon updates the layers' matrices, and {reason}. Set optimizer.kind=adamw")


def without_keys_of_other_objectives(config: RunConfig, written: Collection[str], baseline: RunConfig) -> RunConfig:
    """Resets the keys that only other objectives read to their values in `baseline`.

    `baseline` is the defaults for a new run, and the stored config for a resumed one. If the user has `written` a value
    that is neither the baseline's nor the default, that is an error.
    """
    all_keys = {key for cls in OBJECTIVES.values() for key in cls.run_keys()}
    other_keys = all_keys - config.objective_class.run_keys()
    objective = f"objective.kind={config.objective.kind}"
    if "data.train" in written:  # A source may have these two keys of its own.
        sources = config.data.train
        if "data.label" in other_keys and any(source.label for source in sources):
            require(sources == baseline.data.train, f"{objective} reads no label")
        if "data.filters" in other_keys and any(source.filters for source in sources):
            raise InputError(f"{objective} takes no filters. They are only for pre-training")

    values = by_key(config)
    baseline_values = by_key(baseline)
    defaults = by_key(DEFAULTS)
    changed = sorted(key for key in other_keys if values[key] != baseline_values[key])
    for key in changed:
        if key in written and values[key] != defaults[key]:
            kinds = sorted(kind for kind, cls in OBJECTIVES.items() if key in cls.run_keys())
            raise InputError(f"{key} does not apply to {objective}. It is only for {', '.join(kinds)}")
    return with_values(config, {key: baseline_values[key] for key in changed})
