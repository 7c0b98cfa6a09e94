"""What a run recorded about its data, recipe and scores, in the form that a model card may make public."""

from typing import Any

from jax_mlm.config.checking import as_settings
from jax_mlm.config.settings import flattened
from jax_mlm.data import BUILTIN, HUB_PREFIX, TFDS_PREFIX
from jax_mlm.runs.checkpoints import Progress, read_progress
from jax_mlm.runs.diagnostics import overall
from jax_mlm.runs.metrics_log import read_metrics
from jax_mlm.runs.run_dir import RunDir
from jax_mlm.runs.stages import StagedRun, spent

_RECIPE = ("objective.", "optimizer.", "train.batch_size", "train.lora_rank", "train.ramp_steps", "data.length", "seed")
_NAMES = ("objective.kind", "objective.pooling", "objective.similarity", "optimizer.kind", "optimizer.schedule")
_NOT_SCORES = ("step", "split", "tokens", "flops", "seconds", "scored_per_sequence")


def run_history(run: RunDir, step: int | None) -> dict[str, Any]:
    """The facts about `step`, by default the step that `load` uses. No path and no free text is among them.

    For a stage, they cover the stages before it too, and the steps are counted through all of them.
    """
    config, progress = run.config, read_progress(run.checkpoints) or Progress()
    step = progress.loaded_step if step is None else step
    lines = [line for line in read_metrics(run.path) if (line["split"], line["step"]) == ("validation", step)]
    earlier = _earlier_stages(run)
    runs, before = [*earlier, run], spent(earlier)["step"]
    paths = [source["path"] for source in run.record["sources"]]
    names = (_hub_name(source["path"]) for own in runs for source in own.record["sources"])
    return {
        "warm_start": bool(runs[0].config.init_from),
        "step": before + step,
        "steps": before + run.record["steps"],
        "train": list(dict.fromkeys(_described(source) for own in runs for source in _sources(own)[0])),
        "validation": list(map(_described, _sources(run)[1])) or ["a part of that data that was held out"],
        "datasets": sorted(set(filter(None, names))),
        "stages": [{"steps": own.record["steps"]} | _recipe(own) for own in runs],
        "scores": {name: x for line in lines[-1:] for name, x in overall(line).items() if name not in _NOT_SCORES},
        "chosen_on_scores": step == progress.best_step,
        "scored_on_training_data": bool(set(paths[: len(config.data.train)]) & set(paths[len(config.data.train) :])),
    }


def _earlier_stages(run: RunDir) -> list[RunDir]:
    stages = StagedRun(run.path.parent).stages
    paths = [stage.path for stage in stages]
    return [stage for stage in stages[: paths.index(run.path)] if stage.is_run] if run.path in paths else []


def _sources(run: RunDir) -> tuple[list[dict[str, str]], list[dict[str, str]]]:
    """The records of the training sources, and of the validation sources."""
    count = len(run.config.data.train)
    return run.record["sources"][:count], run.record["sources"][count:]


def _recipe(run: RunDir) -> dict[str, Any]:
    settings = ((key, value) for key, value in flattened(as_settings(run.config)) if key.startswith(_RECIPE))
    return {key: value for key, value in settings if key in _NAMES or isinstance(value, int | float)}


def _hub_name(path: str) -> str | None:
    return "/".join(path.partition("@")[0].split("/")[3:5]) if path.startswith(HUB_PREFIX) else None


def _described(source: dict[str, str]) -> str:
    """A published source by its name, and any other only by its size."""
    path = source.get("pinned") or source["path"]
    in_catalog = path.startswith(TFDS_PREFIX) and not any(c in path.removeprefix(TFDS_PREFIX)[:1] for c in "/.~")
    public = path == BUILTIN or path.startswith(HUB_PREFIX) or (in_catalog and "://" not in path)
    return f"{path if public else 'private data'} ({source['extent']})"
