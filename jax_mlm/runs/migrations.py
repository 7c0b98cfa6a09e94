"""All that this version knows about run folders of earlier formats.

Format 2 is the current one. Format 1 recorded less, and the runs of that format whose sources have no `later_stages`
were read by other rules. Such a run goes on by the rules that it began with, also after it is stored in format 2.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jax_mlm.config.schema import TrainConfig
from jax_mlm.data import OpenSource, Source
from jax_mlm.runs.checkpoints import Progress, read_progress
from jax_mlm.runs.metrics_log import read_metrics
from jax_mlm.utils.storage import Path, check_format, read_json

if TYPE_CHECKING:
    from jax_mlm.runs.run_dir import RunDir

FORMAT = 2
Record = dict[str, Any]

_UNKNOWN_COMMAND: Record = {"config": None, "written": []}
_COLUMN_KEYS = ("data.field", "data.label", "data.header", "data.format", "data.skip_labels")


def read_record(file: Path) -> Record:
    """A `run.json` or a `stages.json`, in the current format."""
    record = read_json(file)
    if record.get("format") == 1:
        record = _from_format_1(record)
    check_format(file, record.get("format"), FORMAT)
    if "sources" in record:  # A run that does not say otherwise has cut any document at a row's end.
        record["sources"] = [{"whole": False} | source for source in record["sources"]]
    return record


def _from_format_1(record: Record) -> Record:
    record = record | {"format": 2, "command": _UNKNOWN_COMMAND}
    if "stages" in record:
        return record
    run_defaults = {"device": None, "dtype": "float32", "attention": None, "ramp_parts": None}
    source_defaults = {"rules": 0, "converted": False, "test_split": False, "pinned": None, "later_stages": None}
    sources = [source_defaults | source for source in record["sources"]]
    return run_defaults | record | {"sources": sources}


# What follows depends on the data or on the devices, so it is settled only when the run resumes.


def keeps_held_out_copies(run: "RunDir") -> bool:
    """Whether the run began before copies of held-out text were left out of training."""
    return run.record["sources"][0]["later_stages"] is None


def may_read_other_text(run: "RunDir", source: OpenSource) -> bool:
    """Whether the run converted, cleaned or cut the same files into other text than this version does."""
    data = run.config.data
    examples = run.config.example_format
    is_cut = examples and (examples.matching or examples.for_teacher or examples.rankers or data.negatives_from)
    return keeps_held_out_copies(run) and bool(source.converted or data.cleaning_stages or is_cut)


def _guessed_its_examples(run: "RunDir") -> bool:
    """Whether the run read labelled files by the first rules, which guessed columns and took any label for a class."""
    is_labelled = run.config.example_format is not None and not run.config.rankers
    return is_labelled and run.record["sources"][0]["rules"] == 0


def newly_needed_keys(run: "RunDir") -> list[str]:
    """The keys that a resumed run may set, because this version asks for them. Its text must stay the same."""
    keys: list[str] = []
    if run.record["command"] == _UNKNOWN_COMMAND:  # Runs of format 1 guessed a file's code page.
        keys.append("data.encoding")
    if _guessed_its_examples(run):
        keys += _COLUMN_KEYS
    return keys


def with_all_its_labels(run: "RunDir", source: Source) -> Source:
    """`source`, without the checks for suspicious labels if the run began without them."""
    if _guessed_its_examples(run) and source.skip_labels is None:
        return replace(source, skip_labels=())
    return source


def fine_tuning_steps(run: "RunDir", steps: int, steps_with_rounded_batch: int) -> int:
    """The first runs counted their steps with the batch rounded down to a multiple of the microbatches."""
    return steps_with_rounded_batch if run.record["steps"] == steps_with_rounded_batch else steps


def ramp_parts(run: "RunDir", devices: int, steps_of: Callable[[TrainConfig], int]) -> int:
    """The parts in which the run's batch grows. The first runs did not record them, and they depended on the mesh.

    For those, it finds a number of devices that gives the run's rows so far and its length, trying `devices` first.
    """
    if run.record["ramp_parts"]:
        return run.record["ramp_parts"]
    train = run.config.train
    length = run.config.data.length
    progress = read_progress(run.checkpoints) or Progress()
    divisors = [count for count in range(1, train.batch_size + 1) if train.batch_size % count == 0]
    ramps = [train.schedule(length, train.ramp_parts(length, count)) for count in (devices, *divisors)]
    for ramp in ramps:
        if ramp.rows_before(progress.step) == progress.rows and steps_of(ramp) == run.record["steps"]:
            return ramp.microbatches
    return ramps[0].microbatches


def with_comparable_best(run: "RunDir", progress: Progress, metric: str | None) -> Progress:
    """Some of the first runs chose their best step by another metric. For them, the choice begins again."""
    for line in read_metrics(run.path) if metric else ():
        is_best = line["split"] == "validation" and line["step"] == progress.best_step
        if is_best and metric not in line:
            return replace(progress, best_score=None)
    return progress
