"""Resuming a run: checking that the command describes the same run, and restoring its newest checkpoint."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jax_mlm.config.checking import as_settings
from jax_mlm.config.request import RunRequest
from jax_mlm.config.schema import RunConfig, TrainConfig
from jax_mlm.config.settings import flattened
from jax_mlm.hub.repository import Repository
from jax_mlm.optim.optimizers import TrainState, learning_rate
from jax_mlm.parallel.devices import ComputeConfig
from jax_mlm.runs import Progress, RunDir, read_metrics, read_progress, read_state
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.training.step import TrainStep
from jax_mlm.utils import Hosts, InputError, Monitor, require
from jax_mlm.utils.storage import as_path

# The keys that a resumed run may change. Its sources may move too, because they are compared by their content.
ADJUSTABLE = (
    *("run_dir", "plugins", "evaluation.every", "evaluation.rows", "evaluation.probes", "data.cache_dir"),
    *("checkpoint.", "compute.", "mesh.", "distributed.", "prepare.", "train.steps", "train.tokens", "train.epochs"),
    *("train.microbatches", "train.device_tokens", "train.log_every", "train.profile_steps", "train.trackers"),
)
READING_KEYS = ("data.field", "data.label", "data.header", "data.format", "data.skip_labels")


def as_begun(request: RunRequest, config_of: Callable[[RunRequest], RunConfig], monitor: Monitor) -> RunRequest:
    """The request, or its form under the released version of a shipped config, if the run in its folder began so."""
    if request.released is None or not (run := RunDir(config_of(request).run_dir)).is_run:
        return request
    stored = dict(flattened(as_settings(run.config)))

    def differences(version: RunRequest) -> int:
        return sum(stored.get(key) != value for key, value in flattened(as_settings(config_of(version))))

    if not request.stages and differences(request) <= differences(request.released):
        return request
    monitor.note("The config has changed since this run began, and the run goes on as it was. A new run_dir would not.")
    return request.released


def same_run(config: RunConfig, run: RunDir) -> RunConfig:
    """Refuses a config that differs from the run's."""
    if config.rankers and run.config.rankers and config.rankers.language is None:  # The run keeps its own.
        config = replace(config, objective=replace(config.objective, language=run.config.rankers.language))  # type: ignore[call-arg]
    stored, given = _identity(run.config), _identity(config)
    if config.example_format and "rules" not in run.record["sources"][0]:
        # Today's readers may ask for keys that the released ones guessed. The examples themselves must stay the same.
        given = {key: value for key, value in given.items() if key not in READING_KEYS}
    differences = [f"{key} is {stored.get(key)} there, not {x}" for key, x in given.items() if stored.get(key) != x]
    require(not differences, run.mismatch("; ".join(differences[:6])))
    return config


def _identity(config: RunConfig) -> dict[str, Any]:
    settings = {key: value for key, value in flattened(as_settings(config)) if not key.startswith(ADJUSTABLE)}
    if config.objective_class.metric:  # Scores on other rows could not be compared with the best one so far.
        settings["evaluation.rows"] = config.evaluation.rows
    # Sources may move. Their text is compared later.
    del settings["data.train"], settings["data.validation"], settings["data.exclude"]
    settings["the list of weights in data.train"] = [source.weight for source in config.data.train]
    settings["the list of filters in data.train"] = [source.filters for source in config.data.train]
    return settings | {"the number of sources in data.validation": len(config.data.validation)}


def stored_tokenizer(run: RunDir, name: str) -> Tokenizer:
    """The run's tokenizer. If the file that it came from still exists, that must have the same vocabulary."""
    ours, added = run.tokenizer.backend.get_vocab(), run.config.data.add_tokens
    theirs = Repository(name).tokenizer().backend.get_vocab() if as_path(name).exists() else ours
    same = theirs.items() <= ours.items() if added else theirs == ours
    require(same, run.mismatch(f"the tokenizer {name} is not the one that it was trained with"))
    return run.tokenizer


def earlier_choices(run: RunDir, compute: ComputeConfig, device: Any) -> tuple[ComputeConfig, dict[str, str] | None]:
    """The dtype and the attention kernels that "auto" chose before. A run needs the same ones to resume bit for bit."""
    same_setup = run.record.get("device") == device.device_kind and run.config.compute == compute
    if (compute.dtype, device.platform, run.record.get("dtype", "float32")) == ("auto", "cpu", "float32"):
        compute = replace(compute, dtype="float32")
    return compute, run.record["attention"] if same_setup else None


def stored_ramp_parts(run: RunDir, devices: int, steps_of: Callable[[TrainConfig], int]) -> int:
    """The parts in which the run's batch grows. Released runs did not record them, and they depended on the mesh.

    For those, it finds a number of devices that gives the run's rows so far and its length, trying `devices` first.
    """
    if "ramp_parts" in run.record:
        return run.record["ramp_parts"]
    train, progress = run.config.train, read_progress(run.checkpoints) or Progress()
    counts = [devices, *(n for n in range(1, train.batch_size + 1) if train.batch_size % n == 0)]
    length = run.config.data.length
    ramps = [train.schedule(length, train.ramp_parts(length, count)) for count in counts]
    fitting = (x for x in ramps if (x.rows_before(progress.step), steps_of(x)) == (progress.rows, run.record["steps"]))
    return next(fitting, ramps[0]).microbatches


def restore(run: RunDir, train_step: TrainStep, hosts: Hosts, monitor: Monitor) -> tuple[TrainState, Progress]:
    state, progress = read_state(run.checkpoints, None, train_step.abstract_state, hosts, monitor.note)
    if (name := run.config.evaluation.metric or train_step.objective.metric) and progress.best_step is not None:
        best = [x for x in read_metrics(run.path) if (x["split"], x["step"]) == ("validation", progress.best_step)]
        if best and name not in best[0]:  # An earlier release chose by another metric, so the choice begins again.
            progress.best_score = None
    planned, steps = run.record["steps"], train_step.steps
    if progress.step > steps:
        raise InputError(f"{run.path} is at step {progress.step:,}, past the {steps:,} asked for; set another run_dir")
    monitor.note(f"Resuming from the checkpoint of step {progress.step:,}.")
    if planned != steps:
        old, new = (float(learning_rate(train_step.config, progress.step, length)) for length in (planned, steps))
        monitor.note(
            f"The run now has {steps:,} steps, not {planned:,}, and its schedule follows the new "
            f"length: the next learning rate is {new:.3g} instead of {old:.3g}."
        )
    return state, progress
