"""Reads a run's metrics for signs of trouble."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

Line = dict[str, Any]
BY_SOURCE = "source/"  # A validation line has each source's loss under source/NAME/LOSS, if there are several.
PLATEAU_GAP, PLATEAU_STEPS = 0.6, 300
SMOOTHING = 3  # The training loss is smoothed by the median of this many lines.
WAITING_SHARE = 0.2
LISTED_CLASSES = 10


def numbers_of(line: Line) -> dict[str, float]:
    """The line's measurements, for a chart or a tracker."""
    return {name: value for name, value in line.items() if name != "step" and isinstance(value, int | float)}


def overall(line: Line) -> Line:
    """The line without the losses of single sources."""
    return {name: value for name, value in line.items() if not name.startswith(BY_SOURCE)}


def diagnose(lines: Sequence[Line], loss: str = "loss") -> dict[str, str]:
    """The current warnings, by kind: "plateau", "diverging", "overfitting" or "waiting". `loss` names the metric."""
    lines = [line | {"loss": line.get(loss)} for line in lines if "loss" in line]
    train, held_out = ([line for line in lines if line["split"] == split] for split in ("train", "validation"))
    diverging = _diverging(train, held_out)
    held_out = [line for line in held_out if line["loss"] is not None]
    overfitting = not diverging and _overfitting(train, held_out)
    plateau = not diverging and not overfitting and _plateau(held_out)
    found = {"diverging": diverging, "plateau": plateau, "overfitting": overfitting, "waiting": _waiting(train)}
    return {kind: message for kind, message in found.items() if message}


def verdict(lines: Sequence[Line], metric: str, best_step: int | None) -> str:
    """A warning if the held-out examples do not show that fine-tuning helped. Otherwise it is empty."""
    by_step = {line["step"]: line for line in lines if line["split"] == "validation" and line.get(metric) is not None}
    if 0 not in by_step or best_step not in by_step:
        return ""
    start, best, sign = by_step[0], by_step[best_step], -1 if metric == "loss" else 1
    examples = f"{best['examples']:,} held-out examples" if "examples" in best else "held-out examples"
    if best_step == 0:
        return (
            f"No step beat the starting weights ({metric} {start[metric]:.4f} on the {examples}), so load and export "
            "use those. Try a lower optimizer.learning_rate, or more examples."
        )
    if sign * (best[metric] - start[metric]) <= 0 and best["loss"] < start["loss"]:
        return (
            f"The loss fell, but {metric} did not rise ({best[metric]:.4f} on the {examples}). The model may need "
            "more train.epochs, or a higher optimizer.learning_rate."
        )
    # Each side's margin towards the other. They are combined as if independent, which errs towards doubt.
    towards = ("high", "low") if sign > 0 else ("low", "high")
    bounds = [(line[metric], line.get(f"{metric}_{side}")) for line, side in zip((start, best), towards, strict=True)]
    margin = math.hypot(*(bound - value for value, bound in bounds if bound is not None))
    if not margin or sign * (best[metric] - start[metric]) > margin:  # Released runs logged no intervals.
        return ""
    return (
        f"The {examples} cannot tell whether training helped: {metric} went from {start[metric]:.4f} to "
        f"{best[metric]:.4f}, and chance alone can move it by {margin:.4f}. Validate on more examples."
    )


def never_found(scores: Line) -> str:
    """A warning if a classifier gets no example of some class right. Otherwise it is empty."""
    if not (missed := scores.get("never_found")):
        return ""
    names = ", ".join(map(repr, missed[:LISTED_CLASSES]))
    more = f", nor of {len(missed) - LISTED_CLASSES:,} more classes" if len(missed) > LISTED_CLASSES else ""
    return f"The model finds no example of {names}{more}. Give it more of those, or train longer."


def beside_keywords(lines: Sequence[Line], best: Line) -> str:
    """For a run that a search validates: the start, the last step and BM25, and which step is kept."""
    found, metric = [line for line in lines if line["split"] == "validation"], "ndcg@10"
    if not found or found[0]["step"]:
        return ""
    trained = best if best["step"] else found[-1]
    scores = f"the start {found[0][metric]:.4f}, the result {trained[metric]:.4f}, BM25 {best[f'bm25_{metric}']:.4f}"
    return f"nDCG@10 on {best['examples']:,} queries: {scores}. The {'result' if best['step'] else 'start'} is kept."


def _losses(lines: Sequence[Line]) -> np.ndarray:
    return np.nan_to_num(np.array([line["loss"] for line in lines], float), nan=np.inf, posinf=np.inf)


def _plateau(held_out: Sequence[Line]) -> str:
    if not held_out or held_out[-1].get("unigram_loss") is None or held_out[-1]["step"] < PLATEAU_STEPS:
        return ""
    loss, unigram = _losses(held_out)[-1], held_out[-1]["unigram_loss"]
    if loss < unigram - PLATEAU_GAP:
        return ""
    return (
        f"The run is on the plateau: its held-out loss is {loss:.2f}, where word frequencies alone give "
        f"{unigram:.2f}, so the model makes little use of context yet. Train longer. An encoder with rotary "
        "positions and a narrow model.window leaves the plateau sooner."
    )


def _diverging(train: Sequence[Line], held_out: Sequence[Line]) -> str:
    advice = "Lower optimizer.learning_rate, or lengthen the warm-up."
    if any(lines and np.isinf(_losses(lines[-1:])[0]) for lines in (train, held_out)):
        return f"The run is diverging: its last loss is not finite. {advice}"
    if len(train) < 2 * SMOOTHING:
        return ""
    smooth = np.median(np.lib.stride_tricks.sliding_window_view(_losses(train), SMOOTHING), -1)
    low, now = smooth.min(), smooth[-1]
    rising = now > low + max(0.5, 0.2 * low)
    return f"The run is diverging: its training loss has risen from {low:.2f} to {now:.2f}. {advice}" if rising else ""


def _overfitting(train: Sequence[Line], held_out: Sequence[Line]) -> str:
    if len(held_out) < 3:
        return ""
    losses = _losses(held_out)
    best = held_out[int(losses.argmin())]["step"]
    before = [line for line in train if line["step"] <= best][-SMOOTHING:] or train[:1]
    fitting = before and np.median(_losses(train[-SMOOTHING:])) < np.median(_losses(before))
    if not fitting or losses[-1] <= 1.05 * losses.min() + 0.02:
        return ""
    return (
        f"The run is overfitting: its held-out loss has risen from {losses.min():.2f} at step {best:,} to "
        f"{losses[-1]:.2f} while its training loss fell. Use more data, fewer steps or more model.dropout."
    )


def _waiting(train: Sequence[Line]) -> str:
    recent = train[-10:]
    seconds = recent[-1]["seconds"] - recent[0]["seconds"] if recent else 0
    waited = sum(line["data_wait_seconds"] for line in recent[1:])
    if seconds < 5 or waited < WAITING_SHARE * seconds:
        return ""
    return (
        f"The run is waiting for data {waited / seconds:.0%} of the time. Keep data.cache_dir on a local disk or in "
        "a bucket of the same region, and leave a processor core free."
    )
