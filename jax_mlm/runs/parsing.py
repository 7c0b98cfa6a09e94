"""From YAML and `key=value` overrides to a checked `RunConfig`."""

import dataclasses
import difflib
import os
import re
import typing
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from functools import cache
from typing import Any, TypeVar

import pydantic
import yaml

from jax_mlm.data.config import Source
from jax_mlm.errors import InputError, require
from jax_mlm.objectives.registry import ObjectiveConfig
from jax_mlm.runs.config import RunConfig
from jax_mlm.runs.pace import LENGTH_KEYS
from jax_mlm.storage import Path, as_path

Raw = dict[str, Any]
Config = TypeVar("Config")
Overrides = Mapping[str, Any] | Iterable[str] | None

OBJECTIVES: dict[str, Any] = {cls.kind: cls for cls in typing.get_args(ObjectiveConfig)}
# Setting one key of a group replaces whichever of them the file has.
_ALTERNATIVES = [
    ("train", LENGTH_KEYS),
    ("train", ("microbatches", "device_tokens")),
    ("optimizer", ("learning_rate", "base_rate")),
    ("optimizer", ("warmup_share", "warmup_steps")),
]
_adapter: Any = cache(pydantic.TypeAdapter)


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parent.parent
    folder = package / "configs" if (package / "configs").exists() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_settings(config: str | os.PathLike | None, overrides: Overrides) -> Raw:
    """The file's settings with the overrides applied, not yet checked."""
    changes = parse_overrides(overrides)
    name = os.fspath(config or ("continue" if changes.get("init_from") else "modern_tiny"))
    shipped = shipped_configs()
    path = as_path(name) if as_path(name).is_file() else shipped.get(name.removesuffix(".yaml"))
    if path is None:
        raise InputError(
            f"{name} is no file and no shipped config{_suggestion(name, shipped)}; those are {', '.join(shipped)}"
        )
    settings = read_yaml(path)
    is_shipped = path.stem in shipped and path.read_bytes() == shipped[path.stem].read_bytes()
    if not changes.get("init_from"):
        require(not is_shipped or path.stem != "continue", "the config `continue` needs init_from=MODEL")
    elif not is_shipped:  # Often the config of the run that this one branches from.
        settings["data"] = section(settings, "data") | {"tokenizer": None}
    else:
        # Sizes come from the source; only those that the user wrote are held against it.
        settings = {key: value for key, value in settings.items() if key != "model"}
        settings["objective"] = {
            k: v for k, v in section(settings, "objective").items() if not k.startswith("generator_")
        }
    return with_changes({"run_dir": f"runs/{path.stem}"} | settings, changes)


def read_yaml(path: Path) -> Raw:
    try:
        settings = yaml.load(path.read_bytes(), _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    require(isinstance(settings or {}, dict), f"{path} must hold keys and values, as the shipped configs do")
    return with_changes({}, dict(flattened(settings or {})))


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for key, _ in node.value:
            if keys.count(key.value) > 1:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """(dotted key, value) for each leaf. A list is a leaf, and so is a source."""
    for key, value in settings.items():
        if isinstance(value, Mapping) and f"{prefix}{key}" not in ("data.train", "data.validation"):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def parse_overrides(overrides: Overrides) -> Raw:
    """Values stay text until their key's type is known, so that a folder may be named 2024 or "no"."""
    if isinstance(overrides, Mapping):
        return dict(flattened(overrides))
    changes: Raw = {}
    for override in [overrides] if isinstance(overrides, str) else overrides or ():
        key, equals, text = override.partition("=")
        require(equals and key, f"{override!r} is not of the form key=value")
        require(key not in changes or not key.startswith("data."), f"{key} is given twice; write a list as [a,b]")
        structured = text in ("null", "~") or re.fullmatch(r"\[.*\]|\{.*\}", text, re.DOTALL)
        try:
            changes |= flattened({key.lstrip("-"): yaml.safe_load(text) if structured else text})
        except yaml.YAMLError as error:
            raise InputError(f"{key}: {text} is not a valid list or mapping") from error
    return changes


def section(settings: Raw, name: str) -> Raw:
    found = settings.get(name) or {}
    require(isinstance(found, dict), f"{name} is a section: set its keys, as in {name}.KEY=VALUE")
    return found


def with_changes(settings: Raw, changes: Raw) -> Raw:
    settings = deepcopy(settings)
    for name, keys in _ALTERNATIVES:
        if any(changes.get(f"{name}.{key}") is not None for key in keys):
            settings[name] = {key: value for key, value in section(settings, name).items() if key not in keys}
    if changes.get("objective.kind") not in (None, section(settings, "objective").get("kind", "masked")):
        settings["objective"] = {}
    for key, value in changes.items():
        *parents, leaf = key.split(".")
        target = settings
        for parent in parents:
            require(isinstance(target.get(parent) or {}, dict), f"unknown key {key}: {parent} has no keys of its own")
            target[parent] = target = target.get(parent) or {}
        target[leaf] = value
    return settings


def validate(settings: Raw) -> RunConfig:
    settings = settings | {"objective": {"kind": "masked"} | section(settings, "objective")}
    kind = str(settings["objective"]["kind"])
    require(kind in OBJECTIVES, f"objective.kind must be one of {', '.join(OBJECTIVES)}, got {kind!r}")
    if not any(section(settings, "train").get(key) is not None for key in LENGTH_KEYS):
        settings["train"] = section(settings, "train") | {"steps": RunConfig.train.steps}
    return checked(RunConfig, settings, kind)


def checked(cls: type[Config], settings: Raw, kind: str = "masked") -> Config:
    """Any config class from plain settings. `kind` says which objective's keys are known."""
    try:
        return _adapter(cls).validate_python(_normalised(cls, settings, "", kind, cls))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = ".".join(str(part) for part in first["loc"] if part != kind)
        if first["type"] == "value_error":
            raise InputError(f"{key}{': ' * bool(key)}{first['ctx']['error']}") from None
        raise InputError(f"{key}: {first['msg'].lower()}, got {first['input']!r}") from None


def _types(cls: Any, kind: str) -> Raw:
    return typing.get_type_hints(cls) | ({"objective": OBJECTIVES[kind]} if cls is RunConfig else {})


def known_keys(kind: str, cls: Any = RunConfig, prefix: str = "") -> Iterator[str]:
    for name, hint in _types(cls, kind).items():
        yield from (known_keys(kind, hint, f"{prefix}{name}.") if dataclasses.is_dataclass(hint) else [prefix + name])


def _normalised(cls: Any, settings: Raw, prefix: str, kind: str, top: Any) -> Raw:
    """Refuses unknown keys, and spells out the shorthands that pydantic does not know."""
    types, result = _types(cls, kind), {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if name not in types:
            key = next(flattened({key: value}), [key])[0]
            kinds = [other for other in OBJECTIVES if key in known_keys(other, top)]
            require(not kinds, f"{key} needs objective.kind={' or '.join(kinds)}")
            known = known_keys(kind, Source, prefix) if cls is Source else known_keys(kind, top)
            raise InputError(f"unknown key {key}{_suggestion(key, known)}")
        options = typing.get_args(types[name]) or (types[name],)
        if dataclasses.is_dataclass(types[name]):
            value = _normalised(types[name], section(settings, name), f"{key}.", kind, top)
        elif Source in options:
            items = value if isinstance(value, list | tuple) else [] if value is None else [value]
            value = [
                _normalised(Source, item if isinstance(item, dict) else {"path": item}, f"{key}.", kind, top)
                for item in items
            ]
        elif tuple[str, ...] in options and isinstance(value, list | tuple):
            value = list(map(str, value))
        elif str in options and isinstance(value, os.PathLike | int | float):
            value = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        elif int in options and isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d{1,2}", value):
            value = float(value)
        require(not (isinstance(value, bool) and {int, float} & set(options)), f"{key} must be a number, got {value}")
        require(float not in options or str(value).lower().lstrip("+-.") not in ("nan", "inf"), f"{key} must be finite")
        result[name] = value
    return result


def _suggestion(wrong: str, known: Iterable[str]) -> str:
    def likeness(key: str) -> float:
        pairs = [(wrong, key), (wrong.rpartition(".")[2], key.rpartition(".")[2])]
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    aliases = {"lr": "optimizer.learning_rate"}
    return f"; the nearest is {aliases.get(wrong.rpartition('.')[2]) or max(known, key=likeness)}"


def as_settings(config: Any) -> Raw:
    """A config, or one section, as plain data with every default."""
    return _adapter(type(config)).dump_python(config, mode="json")
