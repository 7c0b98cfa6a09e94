"""From YAML and `key=value` overrides to a checked `RunConfig`."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from jax_mlm.config.checking import suggestion
from jax_mlm.config.settings import (
    SOURCE_KEYS,
    Overrides,
    Settings,
    alternatives,
    as_names,
    flattened,
    parse_overrides,
    section,
    with_changes,
)
from jax_mlm.config.shipped import shipped_configs
from jax_mlm.config.yaml_files import parse_yaml
from jax_mlm.data import DataConfig
from jax_mlm.models import ENCODERS
from jax_mlm.objectives import DEFAULT_KIND, OBJECTIVES, objective_class
from jax_mlm.utils import MAX_YAML_BYTES, InputError, import_plugins, require
from jax_mlm.utils.storage import Path, as_path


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


def read_request(config: str | os.PathLike | None, overrides: Overrides) -> RunRequest:
    """The settings of a YAML file or a shipped config, with the overrides applied."""
    changes = parse_overrides(overrides)
    name = os.fspath(config or ("continue" if changes.get("init_from") else "modern_tiny"))
    shipped = {name: as_path(path) for name, path in shipped_configs().items()}
    path = as_path(name) if as_path(name).is_file() else shipped.get(name.removesuffix(".yaml"))
    if path is None:
        raise InputError(f"{name} is not a file or one of the configs {', '.join(shipped)}{suggestion(name, shipped)}")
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
    kept = {*SOURCE_KEYS, *alternatives("train.steps")}
    for key in sorted(() if "stages" in changes else top.keys() - kept):
        for stage in (stage for stage in stages if stage.keys() & alternatives(key)):
            notes.append(f"{key}={top[key]} replaces the value of stage {stage['name']} too.")
            _set(stage, key, top[key])
    by_name = {str(stage["name"]): stage for stage in stages}
    for key in (key for key in changes if key.startswith("stages.")):
        name, _, own = key.removeprefix("stages.").partition(".")
        require(own and name in by_name, f"{key} must be stages.NAME.KEY, with one of the names {list(by_name)}")
        _set(by_name[name], own, changes[key])
    return tuple(stages), top, notes


def _set(stage: Settings, key: str, value: Any) -> None:
    for rival in alternatives(key):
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
