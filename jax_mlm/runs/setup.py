"""A job on its devices: the compiled step, the state to start from, and its feed."""

from dataclasses import replace
from typing import cast

import jax

from jax_mlm.errors import require
from jax_mlm.models.config import Execution
from jax_mlm.objectives.task import Task
from jax_mlm.runs.feeds import feed_of
from jax_mlm.runs.folder import RunFolder
from jax_mlm.runs.job import Job
from jax_mlm.runs.origin import initial_params
from jax_mlm.storage import Path, is_remote
from jax_mlm.training.checkpoint_writer import clear_the_way
from jax_mlm.training.checkpoints import Progress, read_state
from jax_mlm.training.kernels import ChosenKernels, choose_execution
from jax_mlm.training.optimizers import OptimizerConfig, learning_rate
from jax_mlm.training.sharding import make_mesh
from jax_mlm.training.step import Stepper, TrainState

USUAL = OptimizerConfig(base_rate=5e-5)  # For a model that is already trained.


def keep_compiled_programs(folder: Path) -> None:
    """Turns JAX's compilation cache on for an accelerator, unless the user has named a folder for it."""
    if jax.config.values["jax_compilation_cache_dir"] is None and jax.default_backend() != "cpu":
        jax.config.update("jax_compilation_cache_dir", str(folder))
    if is_remote(jax.config.values["jax_compilation_cache_dir"] or ""):
        # JAX would hand the address on to XLA's own caches for the GPU, which fail on anything but a local folder.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


class Setup:
    """Writes the run folder only once every check has passed."""

    def __init__(self, job: Job, folder: RunFolder) -> None:
        self.job, self.folder, config = job, folder, job.config
        mesh = make_mesh(config.mesh)
        self.feed = feed_of(job, mesh)
        self.steps = self.feed.steps
        keep_compiled_programs(job.workshop.root / "compiled")
        self.execution = self._choose_execution()
        self.stepper = Stepper(job.objective, self.execution, config.optimizer, mesh, self.steps)
        self._describe()
        self.state, self.progress = self._resume() if job.resumed else self._begin()
        self.feed.seek(self.progress)
        job.hosts.barrier("read")
        if job.hosts.leads and self.progress.step < self.steps:
            clear_the_way(folder.checkpoints, self.progress.step)
            attention = cast(ChosenKernels, self.execution.attention).names()
            used = {"steps": self.steps, "dtype": self.execution.dtype.name, "attention": attention}
            used["device"] = jax.local_devices()[0].device_kind
            folder.write(config, job.tokenizer, job.record | used)
        job.hosts.barrier("written")
        require(folder.is_run, f"run_dir {folder.path} is not shared by all hosts; use a bucket (gs://...)")
        job.hosts.barrier("ready")

    def _choose_execution(self) -> Execution:
        """A resumed run keeps what "auto" chose for it, so that it goes on bit for bit."""
        config, device, earlier = self.job.config, jax.local_devices()[0], None
        compute = config.compute
        if self.job.resumed:
            record = self.folder.record
            if (compute.dtype, device.platform, record.get("dtype", "float32")) == ("auto", "cpu", "float32"):
                compute = replace(compute, dtype="float32")
            if record.get("device") == device.device_kind and self.folder.config.compute == config.compute:
                earlier = record["attention"]
        return choose_execution(
            compute, config.model, config.data.length, device, self.job.monitor.note, earlier=earlier
        )

    def _begin(self) -> tuple[TrainState, Progress]:
        config, origin, monitor = self.job.config, self.job.origin, self.job.monitor
        if config.init_optimizer:
            parent = RunFolder(str(config.init_from))
            require(parent.is_run, "init_optimizer needs init_from to be a run: other models keep no optimizer state")
            require(
                parent.config.optimizer.kind == config.optimizer.kind,
                f"init_optimizer needs optimizer.kind={parent.config.optimizer.kind}",
            )
            shape = [(c.objective.kind, getattr(c.objective, "disentangled", None)) for c in (parent.config, config)]
            require(shape[0] == shape[1], f"init_optimizer needs the objective of {parent.path}")
            state, progress = read_state(
                parent.checkpoints, config.init_step, self.stepper.abstract_state, self.job.hosts, monitor.note
            )
            monitor.note(f"Branching from step {progress.step:,} of {parent.path}, with its optimizer state.")
            return state, Progress(rows=progress.rows)  # On the same corpus, that avoids a replay.
        head = self.job.objective.heads.classifier if isinstance(self.job.objective, Task) else None
        given = {} if origin is None else initial_params(origin, self.stepper.blueprint.shapes, monitor, head)
        given = self.feed.first_params() | given
        if origin is None and config.is_task:
            monitor.note("With no init_from, the weights start at random.")
        rate, usual = config.optimizer.learning_rate, USUAL.at(config.model.width).learning_rate
        if origin is not None and rate > 10 * usual:
            monitor.note(f"A learning rate of {rate:.3g} is high for a trained model; about {usual:.0e} is usual.")
        shardings = self.stepper.shardings.params
        placed = {
            name: jax.make_array_from_callback(x.shape, shardings[name], x.__getitem__) for name, x in given.items()
        }
        return self.stepper.init(config.seed, placed), Progress()

    def _resume(self) -> tuple[TrainState, Progress]:
        note, optimizer, planned = (self.job.monitor.note, self.job.config.optimizer, self.folder.record["steps"])
        state, progress = read_state(self.folder.checkpoints, None, self.stepper.abstract_state, self.job.hosts, note)
        require(
            progress.step <= self.steps,
            f"{self.folder.path} is at step {progress.step:,}, past the {self.steps:,} asked for; set another run_dir",
        )
        note(f"Resuming from the checkpoint of step {progress.step:,}.")
        if planned != self.steps:
            old, new = (float(learning_rate(optimizer, progress.step, steps)) for steps in (planned, self.steps))
            note(
                f"The run now has {self.steps:,} steps, not {planned:,}, and its schedule follows the new "
                f"length: the next learning rate is {new:.3g} instead of {old:.3g}."
            )
        return state, progress

    def _describe(self) -> None:
        job, mesh = self.job, self.stepper.mesh
        kind = jax.devices()[0].device_kind
        parameters = self.stepper.blueprint.parameter_count
        job.monitor.note(
            f"Model: {parameters:,} parameters in {self.execution.dtype} on {mesh.size} x {kind} "
            f"(data {mesh.shape['data']}, fsdp {mesh.shape['fsdp']}), {self.feed.pace.microbatches} microbatch(es) "
            f"a step, learning rate {job.config.optimizer.learning_rate:.3g}. Run folder: {self.folder.path}"
        )
        job.monitor.note(self.feed.describe())
        if not job.corpus.validation_blocks:
            job.monitor.note("Nothing is held out, so there is no evaluation; set data.validation to have one.")
