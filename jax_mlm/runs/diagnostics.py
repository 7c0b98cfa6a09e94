"""Reads a run's metrics for signs of trouble."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Line = dict[str, Any]
BY_SOURCE = "source/"  # A validation line has each source's loss under source/NAME/LOSS, if there are several.
# The keys of a validation line that say where the run stood, and nothing about the model's quality.
BOOKKEEPING = ("step", "split", "tokens", "flops", "seconds", "scored_per_sequence")
# From this step on, a held-out loss that is less than this gap below the unigram loss is on the plateau.
PLATEAU_STEPS = 300
PLATEAU_GAP = 0.6
PLATEAU_SHARE = 0.1  # The gap is at most this share of the unigram loss, which is low for proteins and DNA.
SMOOTHING = 3  # The training loss is smoothed by the median of this many lines.
WAITING_SHARE = 0.2  # A run that waits for data this share of the time gets a warning.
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
    train = [line for line in lines if line["split"] == "train"]
    held_out = [line for line in lines if line["split"] == "validation"]
    finite_held_out = [line for line in held_out if line["loss"] is not None]
    warnings = {}
    # Each of these three faults would also look like the ones after it.
    if message := _diverging(train, held_out):
        warnings["diverging"] = message
    elif message := _overfitting(train, finite_held_out):
        warnings["overfitting"] = message
    elif message := _plateau(finite_held_out):
        warnings["plateau"] = message
    if message := _waiting(train):
        warnings["waiting"] = message
    return warnings


def never_found(scores: Line) -> str:
    """A warning if a classifier gets no example of some class right. Otherwise it is empty."""
    missed = scores.get("never_found")
    if not missed:
        return ""
    names = ", ".join(map(repr, missed[:LISTED_CLASSES]))
    if len(missed) > LISTED_CLASSES:
        names += f", nor of {len(missed) - LISTED_CLASSES:,} more classes"
    return f"The model finds no example of {names}. Give it more of those, or train longer."


def _losses(lines: Sequence[Line]) -> np.ndarray:
    """A loss that is missing or not finite counts as infinite."""
    return np.nan_to_num(np.array([line["loss"] for line in lines], float), nan=np.inf, posinf=np.inf)


def _plateau(held_out: Sequence[Line]) -> str:
    if not held_out or held_out[-1].get("unigram_loss") is None or held_out[-1]["step"] < PLATEAU_STEPS:
        return ""
    loss = _losses(held_out)[-1]
    unigram = held_out[-1]["unigram_loss"]
    if loss < unigram - min(PLATEAU_GAP, PLATEAU_SHARE * unigram):
        return ""
    return (
        f"The run is on the plateau: its held-out loss is {loss:.2f}, where word frequencies alone give "
        f"{unigram:.2f}, so the model makes little use of context yet. Train longer. An encoder with rotary "
        "positions and a narrow model.window leaves the plateau sooner."
    )


def _diverging(train: Sequence[Line], held_out: Sequence[Line]) -> str:
    advice = "Lower optimizer.learning_rate, or lengthen the warm-up."
    if np.isinf(_losses([*train[-1:], *held_out[-1:]])).any():
        return f"The run is diverging: its last loss is not finite. {advice}"
    if len(train) < 2 * SMOOTHING:
        return ""
    smooth = np.median(np.lib.stride_tricks.sliding_window_view(_losses(train), SMOOTHING), -1)
    lowest = smooth.min()
    if smooth[-1] <= lowest + max(0.5, 0.2 * lowest):
        return ""
    return f"The run is diverging: its training loss has risen from {lowest:.2f} to {smooth[-1]:.2f}. {advice}"


def _overfitting(train: Sequence[Line], held_out: Sequence[Line]) -> str:
    if len(held_out) < 3 or not train:
        return ""
    losses = _losses(held_out)
    best_step = held_out[int(losses.argmin())]["step"]
    before = [line for line in train if line["step"] <= best_step][-SMOOTHING:] or train[:1]
    training_loss_fell = np.median(_losses(train[-SMOOTHING:])) < np.median(_losses(before))
    if not training_loss_fell or losses[-1] <= 1.05 * losses.min() + 0.02:
        return ""
    return (
        f"The run is overfitting: its held-out loss has risen from {losses.min():.2f} at step {best_step:,} to "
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
