"""Settings are nested dictionaries that are not yet checked. Changes to them have dotted keys."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any

import yaml

from jax_mlm.config.schema import LENGTH_KEYS
from jax_mlm.config.yaml_files import parse_yaml
from jax_mlm.objectives import DEFAULT_KIND
from jax_mlm.utils import InputError, require

Settings = dict[str, Any]


Overrides = Mapping[str, Any] | Iterable[str] | None


# The keys in each group exclude each other. An override of one of them removes the others from the file's settings.
_ALTERNATIVES = [
    ("train", LENGTH_KEYS),
    ("train", ("microbatches", "device_tokens")),
    ("optimizer", ("learning_rate", "base_rate")),
    ("optimizer", ("warmup_share", "warmup_steps")),
]


SOURCE_KEYS = ("data.train", "data.validation", "data.exclude", "evaluation.probes")


def alternatives(key: str) -> set[str]:
    """The key, and those that it excludes."""
    groups = ({f"{name}.{leaf}" for leaf in leaves} for name, leaves in _ALTERNATIVES)
    return next((group for group in groups if key in group), {key})


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields (dotted key, value) for each setting. A list counts as one value, and so does a source."""
    for key, value in settings.items():
        if isinstance(value, Mapping) and re.sub(r"^stages\.[^.]*\.", "", f"{prefix}{key}") not in SOURCE_KEYS:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def parse_overrides(overrides: Overrides) -> Settings:
    """Maps dotted keys to values. These stay text until their type is known, so a folder may be named 2024 or "no"."""
    if isinstance(overrides, Mapping):
        return dict(flattened(overrides))
    changes: Settings = {}
    for override in [overrides] if isinstance(overrides, str) else overrides or ():
        key, equals, text = override.partition("=")
        require(equals and key, f"{override!r} is not of the form key=value")
        require(key not in changes or not key.startswith("data."), f"{key} is given twice; write a list as [a,b]")
        structured = text in ("null", "~") or re.fullmatch(r"\[.*\]|\{.*\}", text, re.DOTALL)
        text = re.sub(r"(?<=[\[,])\s*\?\s*(?=[\],])", "'?'", text) if structured else text  # In YAML, ? begins a key.
        try:
            changes |= flattened({key.lstrip("-"): parse_yaml(text) if structured else text})
        except yaml.YAMLError as error:
            if not re.fullmatch(r"\[[^{}'\"]*\]", text):
                raise InputError(
                    f"{key}: {text} is not a valid list or mapping ({getattr(error, 'problem', error)})"
                ) from error
            # In YAML, * and [ are syntax. Here they are wildcards, as in [*.bias].
            changes[key.lstrip("-")] = [item.strip() for item in text[1:-1].split(",")]
    return changes


def section(settings: Settings, name: str) -> Settings:
    found = settings.get(name) or {}
    require(isinstance(found, dict), f"{name} is a section: set its keys, as in {name}.KEY=VALUE")
    return found


def with_changes(settings: Settings, changes: Settings) -> Settings:
    settings = deepcopy(settings)
    for name, keys in _ALTERNATIVES:
        if any(changes.get(f"{name}.{key}") is not None for key in keys):
            settings[name] = {key: value for key, value in section(settings, name).items() if key not in keys}
    if changes.get("objective.kind") not in (None, section(settings, "objective").get("kind", DEFAULT_KIND)):
        settings["objective"] = {}
    for key, value in changes.items():
        *parents, leaf = key.split(".")
        target = settings
        for parent in parents:
            require(isinstance(target.get(parent) or {}, dict), f"unknown key {key}: {parent} has no keys of its own")
            target[parent] = target = target.get(parent) or {}
        target[leaf] = value
    return settings


def as_names(value: Any) -> list[str]:
    """A list of strings, for a key at which one name may be written without brackets."""
    return list(map(as_text, value if isinstance(value, list | tuple) else [] if value is None else [value]))


def as_text(value: Any) -> str:
    return (
        str(value).lower()
        if isinstance(value, bool)
        else os.fspath(value)
        if isinstance(value, os.PathLike)
        else str(value)
    )
