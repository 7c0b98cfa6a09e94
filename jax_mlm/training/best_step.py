"""Which checkpoint of a fine-tuning run is the best. The starting weights compete too."""

import math

from jax_mlm.runs import Line, Progress
from jax_mlm.training.builder import Job
from jax_mlm.utils import InputError

FEW_EXAMPLES = 10  # On fewer held-out examples than this, chance would choose the step.


def metric_of(job: Job) -> str | None:
    return job.config.evaluation.metric or job.objective.metric


def _score(name: str, metrics: Line, optimistic: bool) -> list[float]:
    """The metric and minus the loss, so that higher is better. If `optimistic`, the better end of the interval."""
    if name == "loss":
        return [0.0, -(metrics.get("loss_low", -math.inf) if optimistic else metrics["loss"])]
    return [metrics.get(f"{name}_high", math.inf), math.inf] if optimistic else [metrics[name], -metrics.get("loss", 0)]


def _may_choose(job: Job, metrics: Line) -> bool:
    """A test split may not, because its score would then be too high."""
    is_test = any(source.get("test_split") for source in job.record["sources"])
    return metrics.get("examples", math.inf) >= FEW_EXAMPLES and not is_test


def keep_if_best(job: Job, progress: Progress, metrics: Line) -> bool:
    """Makes the current step the best one if its held-out `metrics` beat those so far, and says whether they did."""
    if (name := metric_of(job)) is None:
        return False
    if name not in metrics:
        known = [key for key in metrics if not key.endswith(("_low", "_high")) and key != "examples"]
        raise InputError(f"evaluation.metric (or the objective's) must be one of {known}, got {name!r}")
    score = _score(name, metrics, optimistic=False)
    if (best := progress.best_score) is None:
        wins = True
    elif not _may_choose(job, metrics):  # A later step wins, unless it is clearly worse.
        wins = _score(name, metrics, optimistic=True) >= best
    elif progress.step and progress.best_step == 0 and job.record.get("partly_random"):
        # A random head can be lucky, so it stays the best only while training is clearly worse, in its loss too.
        wins = _score(name, metrics, optimistic=True) > best or score[1] > best[1]
    else:
        wins = score >= best  # A score that never changes cannot speak against the training.
    if not wins or not math.isfinite(sum(score)):
        return False
    progress.best_step, progress.best_score = progress.step, score
    return True
