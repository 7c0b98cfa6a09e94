"""A run's whole config. Most sections' classes live beside the code that they configure."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field, make_dataclass, replace
from functools import cache

from jax_mlm.cluster import PrepareConfig
from jax_mlm.data import DataConfig
from jax_mlm.data.config import Source
from jax_mlm.models import ModelConfig
from jax_mlm.objectives import Objective, ObjectiveConfig, objective_class
from jax_mlm.optim.optimizers import OptimizerConfig
from jax_mlm.parallel.devices import ComputeConfig
from jax_mlm.parallel.distributed import DistributedConfig
from jax_mlm.parallel.sharding import MeshConfig
from jax_mlm.text.examples import ExampleFormat, Rankers
from jax_mlm.utils import InputError, require, require_at_least

LENGTH_KEYS = ("steps", "tokens", "epochs", "minutes")
TRACKERS = ("wandb", "mlflow")
MOST_STEPS = 1 << 40
EVALUATIONS = 5  # A run is evaluated this many times after its start, unless evaluation.every is set.
RAMP_TOKENS = 8192  # The default size of a ramp's parts. Unlike the microbatch, it must not depend on the device.


@dataclass(frozen=True)
class TrainConfig:
    steps: int | None = None
    tokens: int | None = None
    epochs: float | None = None
    minutes: float | None = None  # A new run times a few steps, and takes as many as fit.
    batch_size: int = 16  # Rows over all devices, or examples in fine-tuning.
    microbatches: int = 1
    device_tokens: int | None = None  # The most tokens on a device at once. The microbatches follow from it.
    ramp_steps: int = 0  # The batch grows to its full size over so many steps.
    unigram_start: bool = False  # Whether a new token head's bias starts at the tokens' log frequencies.
    cooccurrence_start: bool = False  # Whether new token embeddings start from the corpus's counts.
    log_every: int = 50
    profile_steps: tuple[int, int] | None = None
    freeze: tuple[str, ...] = ()  # Shell wildcards over the parameters' dotted names.
    lora_rank: int | None = None
    trackers: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        given = [name for name in LENGTH_KEYS if getattr(self, name) is not None]
        require(len(given) == 1, f"give exactly one of steps, tokens, epochs and minutes, not {given or 'none'}")
        require(0 < getattr(self, given[0]) < math.inf, f"{given[0]} must be above 0")
        require_at_least(self, 1, "batch_size", "microbatches", "device_tokens", "log_every", "lora_rank")
        require(self.microbatches == 1 or not self.device_tokens, "give microbatches or device_tokens, not both")
        require_at_least(self, 0, "ramp_steps")
        if self.ramp_steps and self.batch_size % self.microbatches:
            raise InputError("ramp_steps adds equal microbatches, so batch_size must be a multiple of microbatches")
        require(set(self.trackers) <= set(TRACKERS), f"trackers must be among {list(TRACKERS)}, got {self.trackers}")
        first, last = self.profile_steps or (1, 1)
        require(1 <= first <= last, "profile_steps must be [first, last], counted from 1")

    @property
    def length_key(self) -> str:
        """Which of the `LENGTH_KEYS` gives the run's length."""
        return next(name for name in LENGTH_KEYS if getattr(self, name) is not None)

    def ramp_parts(self, length: int, devices: int = 1) -> int:
        """The equal parts in which a ramp grows the batch: the microbatches, or else the largest that fit a device."""
        if self.microbatches > 1:
            return self.microbatches
        rows = max(self.batch_size // devices, 1)
        most_rows = max((self.device_tokens or RAMP_TOKENS) // length, 1)
        equal_sizes = [size for size in range(1, min(rows, most_rows) + 1) if rows % size == 0]
        return rows // max(equal_sizes)

    def schedule(self, length: int, parts: int | None = None) -> "TrainConfig":
        """A copy for counting rows and steps. Its `microbatches` are the `parts` that a ramp adds one by one.

        The parts decide which rows each step takes, so they must stay the same on any mesh.
        """
        if parts is None:
            parts = self.ramp_parts(length) if self.ramp_steps else 1
        ramp_steps = self.ramp_steps if parts > 1 else 0
        return replace(self, microbatches=parts, device_tokens=None, ramp_steps=ramp_steps)

    def active(self, step: int) -> int:
        """How many microbatches `step` (from 0) has: one at first, and all of them from `ramp_steps` on."""
        if step >= self.ramp_steps:
            return self.microbatches
        return 1 + step * (self.microbatches - 1) // self.ramp_steps

    def rows_before(self, step: int) -> int:
        """How many rows the steps before `step` take in all."""
        additions = max(self.microbatches - 1, 1)
        first_steps = [math.ceil(number * self.ramp_steps / additions) for number in range(self.microbatches)]
        microbatches_taken = sum(max(step - first, 0) for first in first_steps)
        return microbatches_taken * (self.batch_size // self.microbatches)

    def total_steps(self, row_length: int, rows_per_epoch: int) -> int:
        """Epochs are rounded up, so that every row is seen. Tokens are rounded down, so that a budget is kept."""
        if self.steps is not None:
            return self.steps
        if self.tokens is not None:
            too_many_rows = self.tokens // row_length + 1
            return max(self.steps_to_take(too_many_rows) - 1, 1)
        return self.steps_to_take((self.epochs or 0) * rows_per_epoch)

    def steps_to_take(self, rows: float) -> int:
        """The fewest steps that take at least `rows` rows."""
        return bisect_left(range(MOST_STEPS), rows, key=self.rows_before)


@dataclass(frozen=True)
class EvaluationConfig:
    every: int | None = None  # In steps. By default, it is a fifth of the run.
    rows: int = 1024  # The most rows or examples that are scored.
    metric: str | None = None  # It picks the best checkpoint in fine-tuning.
    folds: int = 0  # If nothing is held out, fine-tuning is scored by cross-validation with this many folds.
    probes: tuple[Source, ...] = ()  # Sets on which the model is scored during the run, to see if it suits a task.

    def __post_init__(self) -> None:
        require_at_least(self, 1, "every", "rows")
        require(self.folds == 0 or self.folds >= 2, f"folds must be 0 or at least 2, got {self.folds}")
        require(not any(source.weight or source.filters for source in self.probes), "probes take no weight or filters")

    def period(self, steps: int) -> int:
        """The steps from one evaluation to the next, in a run of `steps`."""
        return self.every or math.ceil(steps / EVALUATIONS)


@dataclass(frozen=True)
class CheckpointConfig:
    every: int | None = None  # The most steps between checkpoints.
    minutes: float | None = 15.0  # The most time between checkpoints.
    keep: int = 3  # How many of the newest stay, besides the best.
    keep_every: int | None = None  # Multiples of this step are saved and never deleted.

    def __post_init__(self) -> None:
        require_at_least(self, 1, "every", "keep", "keep_every")
        require_at_least(self, 0, "minutes")

    def due(self, step: int) -> bool:
        return any(period and step % period == 0 for period in (self.every, self.keep_every))


@dataclass(frozen=True)
class RunConfig:
    run_dir: str
    seed: int = 0
    plugins: tuple[str, ...] = ()
    init_from: str | None = None
    init_generator: str | None = None  # The generator, where `init_from` is a discriminator of replaced tokens.
    init_step: int | None = None
    init_optimizer: bool = False
    init_layers: tuple[int, ...] | float | None = None  # The layers of `init_from` to keep, or an evenly spaced share.
    model: ModelConfig = ModelConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    data: DataConfig = DataConfig()
    prepare: PrepareConfig = PrepareConfig()
    train: TrainConfig = TrainConfig(steps=1000)
    optimizer: OptimizerConfig = OptimizerConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    compute: ComputeConfig = ComputeConfig()
    mesh: MeshConfig = MeshConfig()
    distributed: DistributedConfig = DistributedConfig()

    def __post_init__(self) -> None:
        require(self.run_dir, "run_dir is empty")
        require(0 <= self.seed < 1 << 31, f"seed must be from 0 to 2^31 - 1, got {self.seed}")
        if not self.init_from and (self.init_generator or self.init_step is not None or self.init_optimizer):
            raise InputError("init_generator, init_step and init_optimizer need init_from")
        self._check_changes_to_the_start()
        limit = self.model.max_positions
        if self.model.has_position_table and self.data.length > limit:
            raise InputError(f"data.length={self.data.length} is past the model's {limit} learned positions")
        if self.train.lora_rank and self.optimizer.kind == "adafactor":
            raise InputError("train.lora_rank needs adamw, as Adafactor barely moves weights that start at 0")
        require(self.init_from or not self.train.lora_rank, "train.lora_rank adapts a trained model, so set init_from")

    def _check_changes_to_the_start(self) -> None:
        layers = self.init_layers
        data = self.data
        if layers is not None:
            require(self.init_from, "init_layers needs a model to take them from: set objective.teacher or init_from")
            if isinstance(layers, tuple):
                valid = len(layers) > 0 and layers[0] >= 0 and list(layers) == sorted(set(layers))
            else:
                valid = 0 < layers < 1
            require(valid, "init_layers must be a rising list of layers from 0, as in [0,5], or a share below 1")
        if data.add_tokens and not (self.init_from or data.named_tokenizer):
            raise InputError("data.add_tokens extends the tokenizer of init_from or data.tokenizer. Set one of them")
        if self.init_optimizer and (layers or data.tokenizer or data.add_tokens):
            raise InputError("init_optimizer needs the same weights, so no init_layers, data.tokenizer or add_tokens")

    @property
    def objective_class(self) -> type[Objective]:
        return objective_class(self.objective.kind)

    @property
    def example_format(self) -> ExampleFormat | None:
        """The examples that a fine-tuning run reads. It is None in pre-training."""
        return self.objective_class.example_format(self.objective)

    @property
    def rankers(self) -> Rankers | None:
        """Who ranks the lists, in a run that makes its examples from plain text."""
        example_format = self.example_format
        return example_format.rankers if example_format else None


DEFAULTS = RunConfig(run_dir="runs/default")


@cache
def run_config_class(objective: type, model: type) -> type[RunConfig]:
    """`RunConfig` with the classes that a particular objective and encoder have for their sections."""
    sections = [
        ("objective", objective, field(default_factory=objective)),
        ("model", model, field(default_factory=model)),
    ]
    return make_dataclass("RunConfig", sections, bases=(RunConfig,), frozen=True)
