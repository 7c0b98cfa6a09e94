"""From YAML and `key=value` overrides to a checked `RunConfig`."""

import dataclasses
import difflib
import os
import re
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import pydantic
import yaml

from jax_mlm.data import DataConfig, Source
from jax_mlm.models import ENCODERS, ModelConfig
from jax_mlm.objectives import DEFAULT_KIND, OBJECTIVES, objective_class
from jax_mlm.runs.config import LENGTH_KEYS, RunConfig, run_config_class
from jax_mlm.runs.yaml_files import parse_yaml
from jax_mlm.utils import MAX_YAML_BYTES, InputError, import_plugins, require
from jax_mlm.utils.storage import Path, as_path

Settings = dict[str, Any]
Config = TypeVar("Config")
Overrides = Mapping[str, Any] | Iterable[str] | None

# The keys in each group exclude each other. An override of one of them removes the others from the file's settings.
_ALTERNATIVES = [
    ("train", LENGTH_KEYS),
    ("train", ("microbatches", "device_tokens")),
    ("optimizer", ("learning_rate", "base_rate")),
    ("optimizer", ("warmup_share", "warmup_steps")),
]
SOURCE_KEYS = ("data.train", "data.validation", "data.exclude", "evaluation.probes")
_adapter: Any = cache(pydantic.TypeAdapter)


@dataclass(frozen=True)
class RunRequest:
    """Settings that are not yet checked. `written` are the keys from overrides or from the user's own file."""

    settings: Settings
    written: frozenset[str] = frozenset()
    stages: tuple[Settings, ...] = ()  # Each stage's own keys, dotted. `runs.stages` lays them over the settings.
    released: "RunRequest | None" = None  # The same command on a shipped config as it was released, if it has changed.
    later_stage: bool = False  # Whether `init_from` is the stage before this one.
    later_data: tuple[DataConfig, ...] = ()  # That of each later stage which reads the same kind of records.
    notes: tuple[str, ...] = ()  # Which of the file's values an override has displaced, where that is not evident.


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parent.parent
    folder = package / "configs" if (package / "configs").exists() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_request(config: str | os.PathLike | None, overrides: Overrides) -> RunRequest:
    """The settings of a YAML file or a shipped config, with the overrides applied."""
    changes = parse_overrides(overrides)
    name = os.fspath(config or ("continue" if changes.get("init_from") else "modern_tiny"))
    shipped = shipped_configs()
    path = as_path(name) if as_path(name).is_file() else shipped.get(name.removesuffix(".yaml"))
    if path is None:
        raise InputError(f"{name} is not a file or one of the configs {', '.join(shipped)}{_suggestion(name, shipped)}")
    is_shipped = path.stem in shipped and read_yaml(path) == read_yaml(shipped[path.stem])
    if is_shipped and not changes.get("init_from") and (longer := shipped.get(f"{path.stem}_from_scratch")):
        path, changes = longer, {"run_dir": f"runs/{path.stem}"} | changes
    request = _request_of(path, changes, is_shipped)
    names_stages = any(key.partition(".")[0] == "stages" for key in changes)  # No released config has stages.
    if is_shipped and not names_stages and (earlier := shipped[path.stem].parent / "released" / path.name).exists():
        return dataclasses.replace(request, released=_request_of(earlier, changes, True))
    return request


def _request_of(path: Path, changes: Settings, is_shipped: bool) -> RunRequest:
    settings = read_yaml(path)
    is_stored = path.name == "config.yaml" and any((path.parent / x).exists() for x in ("run.json", "stages.json"))
    if is_stored:
        settings = without_plugins(settings, as_names(changes.get("plugins")), path.parent)
    stages, changes, notes = _stages_of(settings.pop("stages", None), changes)
    written = frozenset(changes).union(() if is_shipped or is_stored else dict(flattened(settings)))
    if changes.get("init_from") and is_shipped:
        settings = _without_sizes(settings)
    elif changes.get("init_from"):  # The file may be what the parent run was made from.
        if section(settings, "data").get("tokenizer") and "data.tokenizer" not in changes:
            notes.append("init_from brings its own tokenizer. To move to the file's, give data.tokenizer again.")
        done = ["data.tokenizer", *["data.add_tokens", "init_layers"] * is_stored]
        settings = with_changes(settings, dict.fromkeys(done))
    settings = with_changes({"run_dir": f"runs/{path.stem}"} | settings, changes)
    teacher = section(settings, "objective").get("teacher")
    if is_shipped:
        require(path.stem != "continue" or settings.get("init_from"), "the config `continue` needs init_from=MODEL")
        require(path.stem != "distill" or teacher, "the config `distill` needs objective.teacher=MODEL")
    if settings.get("init_layers") is not None and not settings.get("init_from"):
        settings["init_from"] = teacher
    return RunRequest(settings, written, stages, notes=tuple(notes))


def without_plugins(settings: Settings, named: Sequence[str], run: Path) -> Settings:
    """A run's stored settings. It may come from a stranger, so only the `named` plugins are imported."""
    import_plugins(named)
    plugins, encoder = as_names(settings.get("plugins")), section(settings, "model").get("encoder")
    kind = section(settings, "objective").get("kind", DEFAULT_KIND)
    if plugins and not (kind in OBJECTIVES and encoder in (None, *ENCODERS)):
        raise InputError(
            f"{run} needs the plugins {plugins}, and importing a module runs its code. "
            "Name each one that you trust with --plugin MODULE, or in Python with load(..., plugins=[MODULE])"
        )
    return {key: value for key, value in settings.items() if key != "plugins"}


def _without_sizes(settings: Settings) -> Settings:
    """A shipped config's settings for a run whose sizes come from init_from."""
    objective = section(settings, "objective")
    sizes = objective_class(objective.get("kind", DEFAULT_KIND)).size_keys
    settings = {key: value for key, value in settings.items() if key not in ("model", "init_layers")}
    return settings | {"objective": {key: value for key, value in objective.items() if key not in sizes}}


def _stages_of(in_file: Any, changes: Settings) -> tuple[tuple[Settings, ...], Settings, list[str]]:
    """The stages with the overrides applied, the overrides that are left for the top level, and notes.

    An override also wins over the value that the file gives a stage, except for the stage's length and sources.
    """
    listed = changes.get("stages", in_file) or []
    mappings = isinstance(listed, list | tuple) and all(isinstance(stage, Mapping) for stage in listed)
    require(mappings, "stages must be a list with the keys of each stage, as in [{name: long, data.length: 512}]")
    stages = [{"name": f"stage{n}"} | dict(flattened(stage)) for n, stage in enumerate(listed, 1)]
    top, notes = {key: value for key, value in changes.items() if key.partition(".")[0] != "stages"}, []
    kept = {*SOURCE_KEYS, *_rivals("train.steps")}
    for key in sorted(() if "stages" in changes else top.keys() - kept):
        for stage in (stage for stage in stages if stage.keys() & _rivals(key)):
            notes.append(f"{key}={top[key]} replaces the value of stage {stage['name']} too.")
            _set(stage, key, top[key])
    by_name = {str(stage["name"]): stage for stage in stages}
    for key in (key for key in changes if key.startswith("stages.")):
        name, _, own = key.removeprefix("stages.").partition(".")
        require(own and name in by_name, f"{key} must be stages.NAME.KEY, with one of the names {list(by_name)}")
        _set(by_name[name], own, changes[key])
    return tuple(stages), top, notes


def _rivals(key: str) -> set[str]:
    """The key, and those that it excludes."""
    groups = ({f"{name}.{leaf}" for leaf in leaves} for name, leaves in _ALTERNATIVES)
    return next((group for group in groups if key in group), {key})


def _set(stage: Settings, key: str, value: Any) -> None:
    for rival in _rivals(key):
        stage.pop(rival, None)
    stage[key] = value


def read_yaml(path: Path) -> Settings:
    require(path.stat().length <= MAX_YAML_BYTES, f"{path} is past the limit of {MAX_YAML_BYTES:,} bytes for a config")
    try:
        settings = parse_yaml(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    require(isinstance(settings or {}, dict), f"{path} must hold keys and values, as the shipped configs do")
    return with_changes({}, dict(flattened(settings or {})))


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


def as_names(value: Any) -> list[str]:
    """A list of strings, for a key at which one name may be written without brackets."""
    return list(map(_as_text, value if isinstance(value, list | tuple) else [] if value is None else [value]))


def _as_text(value: Any) -> str:
    return (
        str(value).lower()
        if isinstance(value, bool)
        else os.fspath(value)
        if isinstance(value, os.PathLike)
        else str(value)
    )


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
            raise InputError(f"unknown key {key}{_suggestion(key, known)}")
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
            value = _as_text(value)
        elif int in options and isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d{1,2}", value):
            value = float(value)
        require(not (isinstance(value, bool) and {int, float} & set(options)), f"{key} must be a number, got {value}")
        require(float not in options or str(value).lower().lstrip("+-.") not in ("nan", "inf"), f"{key} must be finite")
        result[name] = value
    return result


def _is_list(value: Any, options: tuple) -> bool:
    """Whether a value stands for a list of names. One name does too, unless the key also takes a plain name."""
    return isinstance(value, list | tuple) or (value is not None and str not in options)


def _suggestion(wrong: str, known: Iterable[str]) -> str:
    def likeness(key: str) -> float:
        pairs = [(wrong, key), (wrong.rpartition(".")[2], key.rpartition(".")[2])]
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    aliases = {"lr": "optimizer.learning_rate"}
    return f"; the nearest is {aliases.get(wrong.rpartition('.')[2]) or max(known, key=likeness)}"


def as_settings(config: Any) -> Settings:
    """A config, or one section, as plain data with every default."""
    return _adapter(type(config)).dump_python(config, mode="json")
