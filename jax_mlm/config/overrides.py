"""Overrides: the `key=value` words of a command, or the dictionary of a call from Python."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from jax_mlm.config.settings import Settings, flattened, holds_sources
from jax_mlm.config.yaml_files import parse_yaml
from jax_mlm.data.sources.memory import saved_sources
from jax_mlm.utils import InputError, require
from jax_mlm.utils.storage import Path, as_path, user_cache

Overrides = Mapping[str, Any] | Iterable[str] | None

_STRUCTURED = re.compile(r"null|~|\[.*\]|\{.*\}", re.DOTALL)
_PLAIN_LIST = re.compile(r"\[[^{}'\"]*\]")
_QUESTION_MARK_ITEM = re.compile(r"(?<=[\[,])\s*\?\s*(?=[\],])")


def parse_overrides(overrides: Overrides) -> Settings:
    """Maps dotted keys to values."""
    if isinstance(overrides, Mapping):
        changes = dict(flattened(overrides))
        return _with_saved_sources(changes, as_path(changes.get("data.cache_dir") or user_cache()))
    if overrides is None:
        return {}
    words = [overrides] if isinstance(overrides, str) else list(overrides)
    # A data frame, which has `columns`, would pass for a list of words, because iterating it gives their names.
    are_words = all(isinstance(word, str) for word in words) and not hasattr(overrides, "columns")
    require(are_words, 'overrides must be keys and values, as in {"data.validation": records}')
    changes = {}
    for word in words:
        key, equals, text = word.partition("=")
        advice = "Name data with data.train=PATH or data.validation=PATH"
        require(equals and key, f"{word!r} is not of the form key=value. {advice}")
        key = key.lstrip("-")
        require(key not in changes or not key.startswith("data."), f"{key} is given twice; write a list as [a,b]")
        changes.update(flattened({key: _value(key, text)}))
    return changes


def _value(key: str, text: str) -> Any:
    """A single value stays text until its key's type is known, so a folder may be named 2024 or "no"."""
    if not _STRUCTURED.fullmatch(text):
        return text
    text = _QUESTION_MARK_ITEM.sub("'?'", text)  # In YAML, ? begins a key.
    try:
        return parse_yaml(text)
    except yaml.YAMLError as error:
        if _PLAIN_LIST.fullmatch(text):  # In YAML, * and [ are syntax. Here they are wildcards, as in [*.bias].
            return [item.strip() for item in text[1:-1].split(",")]
        problem = getattr(error, "problem", error)
        raise InputError(f"{key}: {text} is not a valid list or mapping ({problem})") from error


def _with_saved_sources(changes: Settings, cache: Path) -> Settings:
    """Replaces data in memory by the path of a file that holds it, because a config must be stored."""
    result = dict(changes)
    for key, value in changes.items():
        if holds_sources(key):
            result[key] = saved_sources(value, cache, key)
        elif key == "stages" and is_list_of_stages(value):
            result[key] = [_with_saved_sources(dict(flattened(stage)), cache) for stage in value]
    return result


def is_list_of_stages(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(stage, Mapping) for stage in value)
