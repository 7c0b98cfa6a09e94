"""What a run recorded about its data, recipe and scores, in the form that a model card may make public."""

from typing import Any

from jax_mlm.config.checking import by_key
from jax_mlm.data import BUILTIN, HUB_PREFIX, TFDS_PREFIX
from jax_mlm.runs.checkpoints import Progress, read_progress
from jax_mlm.runs.conclusions import CROSS_VALIDATION
from jax_mlm.runs.diagnostics import BOOKKEEPING, overall
from jax_mlm.runs.metrics_log import read_metrics
from jax_mlm.runs.run_dir import RunDir
from jax_mlm.runs.stages import StagedRun, spent

_RECIPE = ("objective.", "optimizer.", "train.batch_size", "train.lora_rank", "train.ramp_steps", "data.length", "seed")
_NAMES = ("objective.kind", "objective.pooling", "objective.similarity", "optimizer.kind", "optimizer.schedule")


def run_history(run: RunDir, step: int | None) -> dict[str, Any]:
    """The facts about `step`, by default the step that `load` uses. No path and no free text is among them.

    For a stage, they cover the stages before it too, and the steps are counted through all of them.
    """
    progress = read_progress(run.checkpoints) or Progress()
    if step is None:
        step = progress.loaded_step
    earlier = _earlier_stages(run)
    stages = [*earlier, run]
    steps_before = spent(earlier)["step"]
    trained_on = [_described(source) for stage in stages for source in stage.training_sources]
    validated_on = [_described(source) for source in run.validation_sources]
    datasets = {_hub_name(source["path"]) for stage in stages for source in stage.record["sources"]}
    is_cross_validated = CROSS_VALIDATION in run.record
    own_part = "that data, by cross-validation" if is_cross_validated else "a part of that data that was held out"
    training_paths = {source["path"] for source in run.training_sources}
    return {
        "warm_start": bool(stages[0].config.init_from),
        "step": steps_before + step,
        "steps": steps_before + run.record["steps"],
        "train": list(dict.fromkeys(trained_on)),
        "validation": validated_on or [own_part],
        "datasets": sorted(name for name in datasets if name),
        "stages": [{"steps": stage.record["steps"]} | _recipe(stage) for stage in stages],
        "scores": _scores(run, step),
        "chosen_on_scores": step == progress.best_step and not is_cross_validated,
        "scored_on_training_data": any(source["path"] in training_paths for source in run.validation_sources),
    }


def _earlier_stages(run: RunDir) -> list[RunDir]:
    stages = StagedRun(run.path.parent).stages
    paths = [stage.path for stage in stages]
    if run.path not in paths:
        return []
    return [stage for stage in stages[: paths.index(run.path)] if stage.is_run]


def _scores(run: RunDir, step: int) -> dict[str, Any]:
    for line in reversed(read_metrics(run.path)):
        if line["split"] == "validation" and line["step"] == step:
            return {name: value for name, value in overall(line).items() if name not in BOOKKEEPING}
    return {}


def _recipe(run: RunDir) -> dict[str, Any]:
    """Only numbers and our own names, because other values may be the user's text."""
    recipe = {key: value for key, value in by_key(run.config).items() if key.startswith(_RECIPE)}
    return {key: value for key, value in recipe.items() if key in _NAMES or isinstance(value, int | float)}


def _hub_name(path: str) -> str | None:
    """OWNER/NAME, for a source on the Hub."""
    if not path.startswith(HUB_PREFIX):
        return None
    without_revision = path.partition("@")[0]
    return "/".join(without_revision.split("/")[3:5])  # The path begins with hf://datasets/OWNER/NAME.


def _described(source: dict[str, Any]) -> str:
    """A published source by its name, and any other only by its size."""
    path = source["pinned"] or source["path"]
    is_tfds_folder = path.removeprefix(TFDS_PREFIX).startswith(("/", ".", "~")) or "://" in path
    is_in_tfds_catalog = path.startswith(TFDS_PREFIX) and not is_tfds_folder
    is_public = path == BUILTIN or path.startswith(HUB_PREFIX) or is_in_tfds_catalog
    return f"{path if is_public else 'private data'} ({source['extent']})"
