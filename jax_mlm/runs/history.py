"""What a run recorded about its data, recipe and scores, in the form that a model card may make public."""

from typing import Any

from jax_mlm.data import BUILTIN, HUB_PREFIX, TFDS_PREFIX
from jax_mlm.runs.checkpoints import Progress, read_progress
from jax_mlm.runs.config_parser import as_settings, flattened
from jax_mlm.runs.diagnostics import overall
from jax_mlm.runs.metrics_log import read_metrics
from jax_mlm.runs.run_dir import RunDir

_RECIPE = ("objective.", "optimizer.", "train.batch_size", "train.lora_rank", "train.ramp_steps", "data.length", "seed")
_NAMES = ("objective.kind", "objective.pooling", "objective.similarity", "optimizer.kind", "optimizer.schedule")
_NOT_SCORES = ("step", "split", "tokens", "flops", "seconds", "scored_per_sequence")


def run_history(run: RunDir, step: int | None) -> dict[str, Any]:
    """The facts about `step`, by default the step that `load` uses. No path and no free text is among them."""
    config, progress = run.config, read_progress(run.checkpoints) or Progress()
    step = next(number for number in (step, progress.best_step, progress.step) if number is not None)
    settings = {key: value for key, value in flattened(as_settings(config)) if key.startswith(_RECIPE)}
    lines = [line for line in read_metrics(run.path) if (line["split"], line["step"]) == ("validation", step)]
    sources = [_described(source) for source in run.record["sources"]]
    paths = [source["path"] for source in run.record["sources"]]
    return {
        "warm_start": bool(config.init_from),
        "step": step,
        "steps": run.record["steps"],
        "train": sources[: len(config.data.train)],
        "validation": sources[len(config.data.train) :] or ["a part of that data that was held out"],
        "datasets": sorted({name for path in paths if (name := _hub_name(path))}),
        "recipe": {key: x for key, x in settings.items() if key in _NAMES or isinstance(x, int | float)},
        "scores": {name: x for line in lines[-1:] for name, x in overall(line).items() if name not in _NOT_SCORES},
        "chosen_on_scores": step == progress.best_step,
        "scored_on_training_data": bool(set(paths[: len(config.data.train)]) & set(paths[len(config.data.train) :])),
    }


def _hub_name(path: str) -> str | None:
    return "/".join(path.partition("@")[0].split("/")[3:5]) if path.startswith(HUB_PREFIX) else None


def _described(source: dict[str, str]) -> str:
    """A published source by its name, and any other only by its size."""
    path = source.get("pinned") or source["path"]
    in_catalog = path.startswith(TFDS_PREFIX) and not any(c in path.removeprefix(TFDS_PREFIX)[:1] for c in "/.~")
    public = path == BUILTIN or path.startswith(HUB_PREFIX) or (in_catalog and "://" not in path)
    return f"{path if public else 'private data'} ({source['extent']})"
