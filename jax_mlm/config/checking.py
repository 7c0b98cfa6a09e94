"""Turns settings into checked config objects, and back."""

import dataclasses
import difflib
import os
import re
import typing
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, TypeVar

import pydantic

from jax_mlm.config.schema import LENGTH_KEYS, RunConfig, run_config_class
from jax_mlm.config.settings import Settings, as_names, as_text, flattened, section
from jax_mlm.data import Source
from jax_mlm.models import ENCODERS, ModelConfig
from jax_mlm.objectives import DEFAULT_KIND, OBJECTIVES, objective_class
from jax_mlm.utils import InputError, import_plugins, require

Config = TypeVar("Config")


_adapter: Any = cache(pydantic.TypeAdapter)


def validate(settings: Settings) -> RunConfig:
    """The checked config. Plugins are imported first, because they register objectives and encoders."""
    import_plugins(as_names(settings.get("plugins")))
    settings = settings | {"objective": {"kind": DEFAULT_KIND} | section(settings, "objective")}
    if not any(section(settings, "train").get(key) is not None for key in LENGTH_KEYS):
        settings["train"] = section(settings, "train") | {"steps": RunConfig.train.steps}
    return checked(config_class(settings["objective"]["kind"], section(settings, "model").get("encoder")), settings)


def config_class(kind: str, encoder: str | None = None) -> type[RunConfig]:
    known = encoder is None or str(encoder) in ENCODERS
    require(known, f"model.encoder: nothing is registered as {encoder!r}. Name the module that registers it in plugins")
    model = getattr(ENCODERS.get(str(encoder)), "Config", ModelConfig)
    return run_config_class(objective_class(str(kind)).Config, model)


def checked(cls: type[Config], settings: Settings) -> Config:
    """An instance of any config class, from plain settings."""
    try:
        return _adapter(cls).validate_python(_normalised(cls, settings, "", cls))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "value_error":
            raise InputError(f"{key}{': ' * bool(key)}{first['ctx']['error']}") from None
        raise InputError(f"{key}: {first['msg'].lower()}, got {first['input']!r}") from None


def known_keys(cls: Any, prefix: str = "") -> Iterator[str]:
    for name, hint in typing.get_type_hints(cls).items():
        yield from known_keys(hint, f"{prefix}{name}.") if dataclasses.is_dataclass(hint) else [prefix + name]


def _normalised(cls: Any, settings: Settings, prefix: str, top: Any) -> Settings:
    """Refuses unknown keys, and expands the short forms that pydantic does not know."""
    types, result = typing.get_type_hints(cls), {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if name not in types:
            key = next(flattened({key: value}), [key])[0]
            kinds = [kind for kind, other in OBJECTIVES.items() if key in known_keys(other.Config, "objective.")]
            require(not kinds or not issubclass(top, RunConfig), f"{key} needs objective.kind={' or '.join(kinds)}")
            known = known_keys(Source, prefix) if cls is Source else known_keys(top)
            raise InputError(f"unknown key {key}{suggestion(key, known)}")
        options = typing.get_args(types[name]) or (types[name],)
        if dataclasses.is_dataclass(types[name]):
            value = _normalised(types[name], section(settings, name), f"{key}.", top)
        elif Source in options:
            items = value if isinstance(value, list | tuple) else [] if value is None else [value]
            value = [_normalised(Source, x if isinstance(x, dict) else {"path": x}, f"{key}.", top) for x in items]
        elif types[name] == tuple[str, ...] or (tuple[str, ...] in options and _is_list(value, options)):
            nested = isinstance(value, list | tuple) and any(isinstance(item, dict | list) for item in value)
            require(not nested, f"{key} must be a list of names. Put a name such as '?' in quotes")
            value = as_names(value)
        elif str in options and isinstance(value, os.PathLike | int | float):
            value = as_text(value)
        elif int in options and isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d{1,2}", value):
            value = float(value)
        require(not (isinstance(value, bool) and {int, float} & set(options)), f"{key} must be a number, got {value}")
        require(float not in options or str(value).lower().lstrip("+-.") not in ("nan", "inf"), f"{key} must be finite")
        result[name] = value
    return result


def _is_list(value: Any, options: tuple) -> bool:
    """Whether a value stands for a list of names. One name does too, unless the key also takes a plain name."""
    return isinstance(value, list | tuple) or (value is not None and str not in options)


def suggestion(wrong: str, known: Iterable[str]) -> str:
    def likeness(key: str) -> float:
        pairs = [(wrong, key), (wrong.rpartition(".")[2], key.rpartition(".")[2])]
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    aliases = {"lr": "optimizer.learning_rate"}
    return f"; the nearest is {aliases.get(wrong.rpartition('.')[2]) or max(known, key=likeness)}"


def as_settings(config: Any) -> Settings:
    """A config, or one section, as plain data with every default."""
    return _adapter(type(config)).dump_python(config, mode="json")
