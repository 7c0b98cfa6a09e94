"""What the user asks for: a config file and overrides, and for a run that has begun, its stored settings.

Each of these is laid over the one before it:

    a new run:      the file's settings, then the overrides
    a resumed run:  the stored settings, then the user's own file, then the overrides

So a resumed run does not depend on what a shipped config says today.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from jax_mlm.config.checking import nearest, validate
from jax_mlm.config.overrides import Overrides, is_list_of_stages, parse_overrides
from jax_mlm.config.schema import RunConfig
from jax_mlm.config.settings import (
    Settings,
    as_names,
    as_text,
    flattened,
    objective_kind,
    section,
    with_changes,
    without_keys,
)
from jax_mlm.config.shipped import shipped_configs
from jax_mlm.config.stage_keys import stages_with_overrides
from jax_mlm.config.yaml_files import read_yaml
from jax_mlm.models import ENCODERS
from jax_mlm.objectives import OBJECTIVES, objective_class
from jax_mlm.utils import InputError, import_plugins, require
from jax_mlm.utils.storage import Path, as_path

# These say where a command runs, what code it loads and where it sends things. A run may come from another machine or
# from a stranger, so a resumed run takes them from the new command alone.
COMMAND_KEYS = ("run_dir", "plugins", "distributed.", "mesh.", "prepare.", "train.trackers", "data.cache_dir")


@dataclass(frozen=True)
class RunRequest:
    """The settings of a run, before a starting model has filled in its part."""

    settings: Settings
    written: frozenset[str] = frozenset()  # The keys that come from the overrides, or from the user's own file.
    config_name: str | None = None
    stages: tuple[Settings, ...] = ()  # Each stage's own keys, dotted.
    notes: tuple[str, ...] = ()  # Where a value does not come from the place that the user may expect.

    @property
    def teacher(self) -> str | None:
        name = section(self.settings, "objective").get("teacher")
        return as_text(name) if name else None

    @cached_property
    def draft(self) -> RunConfig:
        """The settings, checked as far as that can be done before any model is opened.

        With `init_from` or a teacher, the sections that those models decide have only their defaults.
        """
        settings = self.settings
        if settings.get("init_from"):
            settings = settings | {"model": {}}
        if settings.get("init_from") or self.teacher:
            settings = settings | {"objective": {"kind": objective_kind(settings)}}
        return validate(settings)

    def summary(self) -> Settings:
        """What a run keeps of the command that began it."""
        return {"config": self.config_name, "written": sorted(self.written)}


@dataclass(frozen=True)
class StoredRun:
    """What the folder of a run that has begun says about its settings."""

    path: Path
    settings: Settings
    config_name: str | None  # None if the run did not record it.
    written: Sequence[str]  # The keys that the user wrote when it began.


@dataclass(frozen=True)
class _ConfigFile:
    name: str
    settings: Settings
    origin: Literal["shipped", "a run", "the user"]


def read_request(
    config: str | os.PathLike | None, overrides: Overrides, find_run: Callable[[str], StoredRun | None] | None = None
) -> RunRequest:
    """`find_run` gives the run that has begun in a folder, if there is one."""
    is_name = config is None or isinstance(config, str | os.PathLike)
    require(is_name, 'the config comes first, and then the overrides, as in train("modern_tiny", {"seed": 1})')
    changes = parse_overrides(overrides)
    file = _config_file(config, changes)
    written = set(changes)
    if file.origin == "the user":
        written.update(dict(flattened(without_keys(file.settings, "stages"))))

    notes: list[str] = []
    settings = {"run_dir": f"runs/{file.name}"} | file.settings
    if changes.get("init_from"):
        settings = _for_a_starting_model(settings, file, changes, notes)
    run_dir = changes.get("run_dir", settings["run_dir"])
    stored = find_run(as_text(run_dir)) if find_run and run_dir else None
    if stored:
        if config and file.origin == "shipped":
            _check_config_name(file.name, stored, notes)
        chosen = _chosen_by_the_user(settings, file, changes, is_named=bool(config))
        import_plugins(as_names(changes.get("plugins", chosen.get("plugins"))))
        settings = with_changes(without_command_keys(without_plugins(stored.settings, stored.path)), chosen)
        if "stages" not in chosen:
            changes = _without_repeated(changes, settings)
        _note_kept_keys(stored, written, notes)

    stages, changes = stages_with_overrides(settings.get("stages"), changes, notes)
    settings = with_changes(without_keys(settings, "stages"), changes)
    teacher = section(settings, "objective").get("teacher")
    if file.origin == "shipped":
        require(file.name != "continue" or settings.get("init_from"), "the config `continue` needs init_from=MODEL")
        require(file.name != "distill" or teacher, "the config `distill` needs objective.teacher=MODEL")
    if settings.get("init_layers") is not None and not settings.get("init_from"):
        settings["init_from"] = teacher
    return RunRequest(settings, frozenset(written), file.name, stages, tuple(notes))


def _config_file(config: str | os.PathLike | None, changes: Settings) -> _ConfigFile:
    default = "continue" if changes.get("init_from") else "modern_tiny"
    name = os.fspath(config or default)
    shipped = {stem: as_path(path) for stem, path in shipped_configs().items()}
    path = as_path(name) if as_path(name).is_file() else shipped.get(name.removesuffix(".yaml"))
    if path is None and as_path(name).is_dir():
        advice = f"To resume the run in it, write run_dir={name}. To train on its files, write data.train={name}"
        raise InputError(f"{name} is a folder, and not a config. {advice}")
    if path is None:
        choices = ", ".join(shipped)
        raise InputError(
            f"{name} is not a file or one of the configs {choices}; the nearest is {nearest(name, shipped)}"
        )

    settings = read_yaml(path)
    if path.stem in shipped and settings == read_yaml(shipped[path.stem]):
        # A shipped config may have a variant for a run with no starting model.
        from_scratch = shipped.get(f"{path.stem}_from_scratch")
        if from_scratch and not changes.get("init_from"):
            settings = read_yaml(from_scratch)
        return _ConfigFile(path.stem, settings, "shipped")
    is_in_a_run = (path.parent / "run.json").exists() or (path.parent / "stages.json").exists()
    if path.name == "config.yaml" and is_in_a_run:
        import_plugins(as_names(changes.get("plugins")))
        return _ConfigFile(path.stem, without_plugins(settings, path.parent), "a run")
    return _ConfigFile(path.stem, settings, "the user")


def without_plugins(settings: Settings, run: Path) -> Settings:
    """A run's stored settings. It may come from a stranger, so the plugins that it names are never imported."""
    plugins = as_names(settings.get("plugins"))
    encoder = section(settings, "model").get("encoder")
    is_registered = objective_kind(settings) in OBJECTIVES and encoder in (None, *ENCODERS)
    if plugins and not is_registered:
        raise InputError(
            f"{run} needs the plugins {plugins}, and importing a module runs its code. "
            "Name each one that you trust with --plugin MODULE, or in Python with load(..., plugins=[MODULE])"
        )
    return without_keys(settings, "plugins")


def _for_a_starting_model(settings: Settings, file: _ConfigFile, changes: Settings, notes: list[str]) -> Settings:
    """A file's settings without what an override of `init_from` decides."""
    if file.origin == "shipped":
        sizes = objective_class(objective_kind(settings)).size_keys
        objective = without_keys(section(settings, "objective"), *sizes)
        return without_keys(settings, "model", "init_layers") | {"objective": objective}
    # The file may be what the starting model was made from, and then these steps are done already.
    done = ["data.tokenizer"]
    if file.origin == "a run":
        done += ["data.add_tokens", "init_layers"]
    if section(settings, "data").get("tokenizer") and "data.tokenizer" not in changes:
        notes.append("init_from brings its own tokenizer. To move to the file's, give data.tokenizer again.")
    return with_changes(settings, dict.fromkeys(done))


def _check_config_name(name: str, stored: StoredRun, notes: list[str]) -> None:
    """A shipped config's values are not compared with a resumed run's, so its name is."""
    if stored.config_name is None:
        notes.append(f"{stored.path} holds a run, which uses its saved config and not {name}.")
    elif stored.config_name != name:
        raise InputError(different_run(stored.path, f"it began from the config {stored.config_name}, not {name}"))


def _chosen_by_the_user(settings: Settings, file: _ConfigFile, changes: Settings, is_named: bool) -> Settings:
    """What a file lays over a resumed run's settings. Naming a shipped config chooses no more than its objective."""
    in_file = dict(flattened(settings))
    if file.origin != "shipped":
        return in_file
    chosen = {"run_dir": in_file["run_dir"]}
    if is_named and "objective.kind" in in_file and "objective.kind" not in changes:
        chosen["objective.kind"] = in_file["objective.kind"]
    return chosen


def without_command_keys(stored: Settings) -> Settings:
    """Stored settings, and their stages, without the `COMMAND_KEYS`."""

    def kept(settings: Settings) -> Settings:
        return {key: value for key, value in flattened(settings) if not key.startswith(COMMAND_KEYS)}

    result = with_changes({}, kept(stored))
    if is_list_of_stages(stored.get("stages")):
        result["stages"] = [kept(stage) for stage in stored["stages"]]
    return result


def _without_repeated(changes: Settings, stored: Settings) -> Settings:
    """An override that the stored run has already must not replace its stages' own values a second time."""
    values = dict(flattened(without_keys(stored, "stages")))
    repeated = [key for key in changes if key in values and changes[key] == values[key]]
    return without_keys(changes, *repeated)


def _note_kept_keys(stored: StoredRun, written: set[str], notes: list[str]) -> None:
    """Names the keys that the first command had and this one leaves out."""
    left_out = [key for key in stored.written if key not in written and not key.startswith(COMMAND_KEYS)]
    if left_out:
        kept = ", ".join(left_out)
        notes.append(f"The run in {stored.path} keeps its saved {kept}.")


def different_run(folder: Path, difference: str) -> str:
    """The message for a command that does not match the run in `folder`."""
    advice = "Set another run_dir, or go on from its weights with init_from"
    return f"{folder} holds a different run: {difference}. {advice}"
