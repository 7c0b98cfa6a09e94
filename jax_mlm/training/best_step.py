"""Which checkpoint of a fine-tuning run is the best. The starting weights compete too.

A score is the list `[metric, -loss]`. So higher is better, and the loss breaks ties.
"""

import math

from jax_mlm.runs import CROSS_VALIDATION, Line, Progress
from jax_mlm.training.setup.job import Job
from jax_mlm.utils import InputError

FEW_EXAMPLES = 10  # On fewer held-out examples than this, chance would choose the step.


def keep_if_best(job: Job, progress: Progress, metrics: Line) -> bool:
    """Makes the current step the best one if its held-out `metrics` beat those so far, and says whether they did."""
    name = job.metric
    if name is None:
        return False
    check_metric(name, metrics)

    score = _score(name, metrics)
    best = progress.best_score
    if best is None:
        wins = True
    elif CROSS_VALIDATION in job.record:
        wins = not job.record[CROSS_VALIDATION]["keeps_start"]
    elif not may_choose(job, metrics):  # A later step wins, unless it is clearly worse.
        wins = _highest_plausible_score(name, metrics) >= best
    elif progress.step and progress.best_step == 0 and job.record.get("partly_random"):
        # A random head can be lucky, so it stays the best only while training is clearly worse, in its loss too.
        has_lower_loss = score[1] > best[1]
        wins = _highest_plausible_score(name, metrics) > best or has_lower_loss
    else:
        wins = score >= best  # A score that never changes cannot speak against the training.
    if not wins or not math.isfinite(sum(score)):
        return False
    progress.best_step = progress.step
    progress.best_score = score
    return True


def check_metric(name: str, metrics: Line) -> None:
    if name not in metrics:
        known = [key for key in metrics if not key.endswith(("_low", "_high")) and key != "examples"]
        raise InputError(f"evaluation.metric (or the objective's) must be one of {known}, got {name!r}")


def _score(name: str, metrics: Line) -> list[float]:
    if name == "loss":
        return [0.0, -metrics["loss"]]
    return [metrics[name], -metrics.get("loss", 0)]


def _highest_plausible_score(name: str, metrics: Line) -> list[float]:
    """The score at the better end of the metric's interval. Without an interval, any score is plausible."""
    if name == "loss":
        return [0.0, -metrics.get("loss_low", -math.inf)]
    return [metrics.get(f"{name}_high", math.inf), math.inf]


def may_choose(job: Job, metrics: Line) -> bool:
    """Whether the held-out data may choose the best step. A test split may not: its score would then be too high."""
    is_test_split = any(source["test_split"] for source in job.record["sources"])
    return metrics.get("examples", math.inf) >= FEW_EXAMPLES and not is_test_split
