"""Turns settings into checked config objects, and back."""

import dataclasses
import difflib
import os
import re
import typing
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NoReturn, TypeVar

import pydantic

from jax_mlm.config.recipe import BATCH_SIZE, LEAST_HOLDOUT, USUAL_LENGTH
from jax_mlm.config.schema import LENGTH_KEYS, RunConfig, run_config_class
from jax_mlm.config.settings import (
    Settings,
    as_list,
    as_names,
    as_text,
    auto_keys,
    flattened,
    objective_kind,
    section,
    with_changes,
)
from jax_mlm.config.sizing import REFERENCE_WIDTH, sizes
from jax_mlm.data import Source
from jax_mlm.models import ENCODERS, ModelConfig
from jax_mlm.objectives import OBJECTIVES, objective_class
from jax_mlm.utils import InputError, import_plugins, require

Config = TypeVar("Config")

_SCIENTIFIC = re.compile(r"\d+(\.\d+)?[eE]\+?\d{1,2}")  # A whole number such as 3e6.
_COMMON_NAMES = {"lr": "optimizer.learning_rate"}  # Short names that `nearest` would not find by their spelling.
_adapter: Any = cache(pydantic.TypeAdapter)


def validate(settings: Settings) -> RunConfig:
    """The checked config of a run. Plugins are imported first, because they register objectives and encoders."""
    import_plugins(as_names(settings.get("plugins")))
    kind = objective_kind(settings)
    settings = _with_provisional_values(settings)
    train = section(settings, "train")
    if all(train.get(name) is None for name in LENGTH_KEYS):
        train = train | {"steps": RunConfig.train.steps}
    settings = settings | {"objective": section(settings, "objective") | {"kind": kind}, "train": train}
    return checked(config_class(kind, section(settings, "model").get("encoder")), settings)


def _with_provisional_values(settings: Settings) -> Settings:
    """Until the data is read, each "auto" stands for about what a large data set would get."""
    provisional: dict[str, Settings] = {
        "data.holdout": {"data.holdout": LEAST_HOLDOUT},
        "data.length": {"data.length": USUAL_LENGTH},
        "evaluation.folds": {"evaluation.folds": 0},
        "train.batch_size": {"train.batch_size": BATCH_SIZE},
        "train.steps": {"train.epochs": objective_class(objective_kind(settings)).fewest_epochs},
        "optimizer.learning_rate": {"optimizer.learning_rate": RunConfig.optimizer.learning_rate},
    }
    for key, value in sizes(REFERENCE_WIDTH).items():
        provisional.setdefault(key, {key: value})
    for key in auto_keys(settings):
        settings = with_changes(settings, provisional[key])
    return settings


def config_class(kind: str, encoder: str | None = None) -> type[RunConfig]:
    """The class of a run's config. An objective and a custom encoder each bring keys of their own."""
    model_class = ModelConfig
    if encoder is not None:
        advice = "Name the module that registers it in plugins"
        require(str(encoder) in ENCODERS, f"model.encoder: nothing is registered as {encoder!r}. {advice}")
        model_class = getattr(ENCODERS[str(encoder)], "Config", ModelConfig)
    return run_config_class(objective_class(kind).Config, model_class)


def checked(cls: type[Config], settings: Settings) -> Config:
    """An instance of any config class, from plain settings."""
    try:
        return _adapter(cls).validate_python(_expanded_section(cls, settings, "", root=cls))
    except pydantic.ValidationError as error:
        raise InputError(_message(error.errors()[0])) from None


def as_settings(config: Any) -> Settings:
    """A config, or one section, as plain data with every default."""
    return _adapter(type(config)).dump_python(config, mode="json")


def with_values(config: RunConfig, values: Settings) -> RunConfig:
    """`config` with other values for some dotted keys."""
    return checked(type(config), with_changes(as_settings(config), values)) if values else config


def by_key(config: Any) -> Settings:
    """Each of a config's values, by its dotted key."""
    return dict(flattened(as_settings(config)))


def known_keys(cls: Any, prefix: str = "") -> Iterator[str]:
    for name, hint in typing.get_type_hints(cls).items():
        if dataclasses.is_dataclass(hint):
            yield from known_keys(hint, f"{prefix}{name}.")
        else:
            yield prefix + name


def nearest(wrong: str, known: Iterable[str]) -> str:
    """The known name that a mistyped one most likely means. The part after the last dot counts twice."""
    last_part = wrong.rpartition(".")[2]

    def likeness(key: str) -> float:
        whole = difflib.SequenceMatcher(None, wrong, key).ratio()
        return whole + difflib.SequenceMatcher(None, last_part, key.rpartition(".")[2]).ratio()

    return _COMMON_NAMES.get(last_part) or max(known, key=likeness)


def _message(error: Any) -> str:
    """One of pydantic's errors, in the words of a config."""
    key = ".".join(map(str, error["loc"]))
    if error["type"] != "value_error":
        return f"{key}: {error['msg'].lower()}, got {error['input']!r}"
    our_message = str(error["ctx"]["error"])
    return f"{key}: {our_message}" if key else our_message


def _expanded_section(cls: Any, settings: Settings, prefix: str, root: Any) -> Settings:
    """Refuses unknown keys, and expands the short forms that pydantic does not know. `root` is the whole config."""
    hints = typing.get_type_hints(cls)
    result: Settings = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if name not in hints:
            known = known_keys(Source, prefix) if cls is Source else known_keys(root)
            _refuse_unknown(key, value, known, is_run=issubclass(root, RunConfig))
        if dataclasses.is_dataclass(hints[name]):
            result[name] = _expanded_section(hints[name], section(settings, name), f"{key}.", root)
        elif Source in typing.get_args(hints[name]):
            sources = [item if isinstance(item, dict) else {"path": item} for item in as_list(value)]
            result[name] = [_expanded_section(Source, source, f"{key}.", root) for source in sources]
        else:
            result[name] = _expanded_value(key, value, hints[name])
    return result


def _refuse_unknown(key: str, value: Any, known: Iterable[str], is_run: bool) -> NoReturn:
    keys_within = [name for name, _ in flattened({key: value})]
    if keys_within:  # For a mistyped section, the whole key gives the better suggestion.
        key = keys_within[0]
    kinds = [kind for kind, cls in OBJECTIVES.items() if key in known_keys(cls.Config, "objective.")]
    if kinds and is_run:
        raise InputError(f"{key} needs objective.kind={' or '.join(kinds)}")
    raise InputError(f"unknown key {key}; the nearest is {nearest(key, known)}")


def _expanded_value(key: str, value: Any, hint: Any) -> Any:
    allowed = typing.get_args(hint) or (hint,)
    if _stands_for_names(value, hint):
        is_nested = any(isinstance(item, dict | list) for item in as_list(value))
        require(not is_nested, f"{key} must be a list of names. Put a name such as '?' in quotes")
        return as_names(value)
    if str in allowed and isinstance(value, os.PathLike | int | float):
        return as_text(value)
    if int in allowed and isinstance(value, str) and _SCIENTIFIC.fullmatch(value):
        return float(value)
    if int in allowed or float in allowed:
        require(not isinstance(value, bool), f"{key} must be a number, got {value}")
    if float in allowed:
        require(str(value).lower().lstrip("+-.") not in ("nan", "inf"), f"{key} must be finite")
    return value


def _stands_for_names(value: Any, hint: Any) -> bool:
    """Whether a value means a list of names. One name does too, unless the key also takes a plain name."""
    if hint == tuple[str, ...]:
        return True
    allowed = typing.get_args(hint)
    if value is None or tuple[str, ...] not in allowed:
        return False
    return isinstance(value, list | tuple) or str not in allowed
