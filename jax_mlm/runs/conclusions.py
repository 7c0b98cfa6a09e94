"""Says in words what a finished run has gained, from its validation lines and its `run.json`."""

import math
from collections.abc import Sequence

from jax_mlm.intervals import MAJORITY, with_bounds
from jax_mlm.runs.diagnostics import Line
from jax_mlm.runs.migrations import Record

# Two keys of `run.json`.
CROSS_VALIDATION = "cross_validation"
CONTINUED = "continued"  # In pre-training from a trained model: the name of the loss to compare with the start's.
LOSS_CHANGE = "loss_change"  # In a validation line: that loss, less the start's.


def conclusion(lines: Sequence[Line], record: Record, step: int) -> str:
    """The result of `step` beside its baselines, and any warning. It is empty if there is nothing to compare."""
    warning = doubt(lines, record, step)
    return "\n".join(filter(None, [comparison(lines, record, step), warning and f"Warning: {warning}"]))


def comparison(lines: Sequence[Line], record: Record, step: int) -> str:
    name = record.get("metric") or record.get(CONTINUED)
    by_step = _by_step(lines, name)
    if step not in by_step:
        return ""
    if record.get(CONTINUED):
        return _against_the_start(by_step[0], by_step[step], record) if step and 0 in by_step else ""

    result = by_step[step]
    baselines = []
    for score in frozen_score(lines, record).values():
        model = "the frozen model with a fitted head" if record.get("fitted_head") else "the starting model"
        baselines.append(f"{model} has {score:.4f}")
    if MAJORITY in result and name == "accuracy":
        baselines.append(f"the majority class has {result[MAJORITY]:.4f}")
    elif MAJORITY in result:
        baselines.append(
            f"the majority class has an accuracy of {result[MAJORITY]:.4f}, against {result['accuracy']:.4f}"
        )
    sentence = f"The result has {name} {with_bounds(result)[str(name)]}"
    if baselines:
        sentence += f", where {' and '.join(baselines)}"
    if "folds" not in result:
        return f"{sentence}, on {_examples(result)}."
    method = f"{result['folds']}-fold cross-validation on {result['examples']:,} examples"
    sentence += f". That is by {method}. The result itself has learned from all of them."
    if name != "loss" and any(result[str(name)] < score for score in frozen_score(lines, record).values()):
        sentence += " On so few examples the start's lead can be chance, so the trained model is kept."
    return sentence


def frozen_score(lines: Sequence[Line], record: Record) -> dict[str, float]:
    """The score of a fine-tuning run's start, as "frozen_METRIC", unless a random head makes it meaningless."""
    name = record.get("metric")
    start = _by_step(lines, name).get(0)
    if start is None or (record.get("partly_random") and not record.get("fitted_head")):
        return {}
    return {f"frozen_{name}": start[str(name)]}


def doubt(lines: Sequence[Line], record: Record, step: int) -> str:
    """A warning if the scores do not show that fine-tuning helped. Otherwise it is empty."""
    metric = record.get("metric")
    by_step = _by_step(lines, metric)
    if not metric or 0 not in by_step or step not in by_step:
        return ""
    start, best = by_step[0], by_step[step]
    if metric != "loss" and best[metric] <= (best.get(MAJORITY, 0) if metric == "accuracy" else 0):
        return (
            f"The result is no better than always giving the same answer ({metric} {best[metric]:.4f}). Check the "
            "labels, give more of them, or start from a stronger model."
        )
    if step == 0:
        weights = "the frozen model with a fitted head" if record.get("fitted_head") else "the starting weights"
        return (
            f"No step beat {weights} ({metric} {start[metric]:.4f} on the {_examples(best)}), so load and export "
            "use step 0. Try a lower optimizer.learning_rate, or more examples."
        )
    if record.get("fitted_head") or CROSS_VALIDATION in record:  # The start has learned, or no example is left.
        return ""
    lower, higher = (best, start) if metric == "loss" else (start, best)
    gain = higher[metric] - lower[metric]
    if gain <= 0 and best["loss"] < start["loss"]:
        return (
            f"The loss fell, but {metric} did not rise ({best[metric]:.4f} on the {_examples(best)}). The model may "
            "need more train.epochs, or a higher optimizer.learning_rate."
        )
    margin = _margin_between(lower, higher, metric)
    if not margin or gain > margin:
        return ""
    return (
        f"The {_examples(best)} cannot tell whether training helped: {metric} went from {start[metric]:.4f} to "
        f"{best[metric]:.4f}, and chance alone can move it by {margin:.4f}. Validate on more examples."
    )


def _against_the_start(start: Line, last: Line, record: Record) -> str:
    loss = record[CONTINUED]
    change = last[loss] - start[loss]
    sentence = f"The held-out {loss.replace('_', ' ')} went from {start[loss]:.4f} at the start to {last[loss]:.4f}"
    if record["partly_random"]:
        return f"{sentence}. A part of the start was random, so that does not show whether the encoder has gained."
    margin = _margin(last, LOSS_CHANGE, "high") or _margin_between(last, start, loss)
    if not margin:
        return f"{sentence}. Too little text is held out to tell that from chance."
    sentence += f", a change of {change:+.4f} ± {margin:.4f}."
    if change < -margin:
        return f"{sentence} The model now predicts this text better."
    if change > margin:
        return f"{sentence} The model now predicts this text worse: keep the start, or lower optimizer.learning_rate."
    return f"{sentence} That could be chance. It takes more held-out text to tell whether training helped."


def _by_step(lines: Sequence[Line], name: str | None) -> dict[int, Line]:
    """The validation lines that have the score `name`."""
    return {line["step"]: line for line in lines if line["split"] == "validation" and line.get(str(name)) is not None}


def _examples(line: Line) -> str:
    return f"{line['examples']:,} held-out examples" if "examples" in line else "held-out examples"


def _margin_between(lower: Line, higher: Line, name: str) -> float:
    """Each side's margin towards the other. They are combined as if independent, which errs towards doubt."""
    return math.hypot(_margin(lower, name, "high"), _margin(higher, name, "low"))


def _margin(line: Line, name: str, side: str) -> float:
    """The distance from a score to one end of its interval. It is 0 for a score that has none."""
    bound = line.get(f"{name}_{side}")
    return 0.0 if bound is None else abs(bound - line[name])
