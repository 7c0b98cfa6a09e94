"""Settings are nested dictionaries that are not yet checked. Changes to them are flat, with dotted keys."""

import os
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from jax_mlm.config.schema import LENGTH_KEYS
from jax_mlm.objectives import DEFAULT_KIND
from jax_mlm.utils import require

Settings = dict[str, Any]

SOURCE_KEYS = ("data.train", "data.validation", "data.exclude", "data.unlabelled", "evaluation.probes")
SIZE_KEYS = ("model.vocab_size", "model.width", "model.layers", "model.heads", "model.mlp_width", "model.window")
AUTO = "auto"  # As the value of one of the next keys, it means that a new run derives the value from its data.
AUTO_KEYS = (
    *SIZE_KEYS,
    "data.holdout",
    "data.length",
    "evaluation.folds",
    "train.batch_size",
    "train.steps",
    "optimizer.learning_rate",
)
# The keys in each group exclude each other, so setting one of them removes the others.
_ALTERNATIVES = [
    {f"train.{name}" for name in LENGTH_KEYS},
    {"train.microbatches", "train.device_tokens"},
    {"optimizer.learning_rate", "optimizer.base_rate"},
    {"optimizer.warmup_share", "optimizer.warmup_steps"},
]


def alternatives(key: str) -> set[str]:
    """The key itself, and the keys that it excludes."""
    for group in _ALTERNATIVES:
        if key in group:
            return group
    return {key}


def holds_sources(key: str) -> bool:
    """Whether the key names data to read, for the whole run or for one stage."""
    return re.sub(r"^stages\.[^.]*\.", "", key) in SOURCE_KEYS


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields (dotted key, value) for each setting. A list counts as one value, and so does a source."""
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and not holds_sources(key):
            yield from flattened(value, f"{key}.")
        else:
            yield key, value


def auto_keys(settings: Settings) -> list[str]:
    values = dict(flattened(settings))
    return [key for key in AUTO_KEYS if values.get(key) == AUTO]


def section(settings: Settings, name: str) -> Settings:
    keys = settings.get(name) or {}
    require(isinstance(keys, dict), f"{name} is a section: set its keys, as in {name}.KEY=VALUE")
    return keys


def objective_kind(settings: Settings) -> str:
    return str(section(settings, "objective").get("kind", DEFAULT_KIND))


def without_keys(settings: Settings, *names: str) -> Settings:
    return {name: value for name, value in settings.items() if name not in names}


def with_changes(settings: Settings, changes: Settings) -> Settings:
    """A copy of `settings` with `changes` laid over it."""
    settings = deepcopy(settings)
    for key, value in changes.items():
        if value is not None:
            _remove_alternatives(settings, key)
    if changes.get("objective.kind") not in (None, objective_kind(settings)):
        settings["objective"] = {}  # Another objective has other keys.
    for key, value in changes.items():
        _assign(settings, key, value)
    return settings


def _remove_alternatives(settings: Settings, key: str) -> None:
    for other in alternatives(key) - {key}:
        section_name, name = other.split(".")
        section(settings, section_name).pop(name, None)


def _assign(settings: Settings, key: str, value: Any) -> None:
    *parents, name = key.split(".")
    target = settings
    for parent in parents:
        target[parent] = target.get(parent) or {}
        target = target[parent]
        require(isinstance(target, dict), f"unknown key {key}: {parent} has no keys of its own")
    target[name] = value


def as_list(value: Any) -> list[Any]:
    """The items of a key at which one item may be written without brackets."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def as_names(value: Any) -> list[str]:
    return [as_text(item) for item in as_list(value)]


def as_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value)
