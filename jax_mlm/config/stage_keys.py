"""Which of a command's overrides go to which of its config's `stages`."""

from typing import Any

from jax_mlm.config.overrides import is_list_of_stages
from jax_mlm.config.settings import SOURCE_KEYS, Settings, alternatives, flattened
from jax_mlm.utils import require

# An override for the whole run replaces a stage's own value, except for the stage's sources and length.
_KEPT_BY_A_STAGE = {*SOURCE_KEYS, *alternatives("train.steps")}


def stages_with_overrides(in_file: Any, changes: Settings, notes: list[str]) -> tuple[tuple[Settings, ...], Settings]:
    """Each stage's own keys, and the overrides that are left for the whole run. It adds to `notes`."""
    listed = changes.get("stages", in_file) or []
    example = "[{name: long, data.length: 512}]"
    require(is_list_of_stages(listed), f"stages must be a list with the keys of each stage, as in {example}")
    stages = [{"name": f"stage{number}"} | dict(flattened(stage)) for number, stage in enumerate(listed, 1)]

    for_whole_run = {key: value for key, value in changes.items() if key.partition(".")[0] != "stages"}
    if "stages" not in changes:
        for key in sorted(for_whole_run.keys() - _KEPT_BY_A_STAGE):
            for stage in stages:
                if stage.keys() & alternatives(key):
                    notes.append(f"{key}={changes[key]} replaces the value of stage {stage['name']} too.")
                    _set(stage, key, changes[key])

    by_name = {str(stage["name"]): stage for stage in stages}
    for key, value in changes.items():
        if key.startswith("stages."):
            name, _, stage_key = key.removeprefix("stages.").partition(".")
            is_valid = stage_key and name in by_name
            require(is_valid, f"{key} must be stages.NAME.KEY, with one of the names {list(by_name)}")
            _set(by_name[name], stage_key, value)
    return tuple(stages), for_whole_run


def _set(stage: Settings, key: str, value: Any) -> None:
    for other in alternatives(key):
        stage.pop(other, None)
    stage[key] = value
