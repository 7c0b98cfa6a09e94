"""A run's whole config. Each section's class lives beside the code that it configures."""

from dataclasses import dataclass, field, make_dataclass
from functools import cache

from jax_mlm.data.config import DataConfig
from jax_mlm.models.config import ModelConfig
from jax_mlm.objectives.base import Objective, ObjectiveConfig
from jax_mlm.objectives.registry import objective_class
from jax_mlm.optim.optimizers import OptimizerConfig
from jax_mlm.parallel.devices import ComputeConfig
from jax_mlm.parallel.distributed import DistributedConfig
from jax_mlm.parallel.sharding import MeshConfig
from jax_mlm.runs.checkpoints import CheckpointConfig
from jax_mlm.runs.train_config import TrainConfig
from jax_mlm.text.examples import ExampleFormat
from jax_mlm.utils.errors import require, require_at_least


@dataclass(frozen=True)
class EvaluationConfig:
    every: int | None = None
    rows: int = 1024
    metric: str | None = None

    def __post_init__(self) -> None:
        require_at_least(self, 1, "every", "rows")


@dataclass(frozen=True)
class RunConfig:
    run_dir: str
    seed: int = 0
    plugins: tuple[str, ...] = ()
    init_from: str | None = None
    init_generator: str | None = None
    init_step: int | None = None
    init_optimizer: bool = False
    model: ModelConfig = ModelConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    data: DataConfig = DataConfig()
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
        require(
            self.init_from or not (self.init_generator or self.init_step is not None or self.init_optimizer),
            "init_generator, init_step and init_optimizer need init_from",
        )
        require(
            not (self.init_from and self.data.tokenizer), "init_from has its own tokenizer, so leave out data.tokenizer"
        )
        require(
            self.model.positions != "learned" or self.data.length <= self.model.max_positions,
            f"data.length={self.data.length} is past the model's {self.model.max_positions} learned positions "
            "(model.max_positions)",
        )
        require(self.init_from or not self.train.lora_rank, "train.lora_rank adapts a trained model, so set init_from")

    @property
    def objective_class(self) -> type[Objective]:
        return objective_class(self.objective.kind)

    @property
    def example_format(self) -> ExampleFormat | None:
        """The examples that a fine-tuning run reads. It is None in pre-training."""
        return self.objective_class.example_format(self.objective)


@cache
def run_config_class(objective: type, model: type) -> type[RunConfig]:
    """`RunConfig` with the classes that a particular objective and encoder have for their sections."""
    sections = [(name, cls, field(default_factory=cls)) for name, cls in (("objective", objective), ("model", model))]
    return make_dataclass("RunConfig", sections, bases=(RunConfig,), frozen=True)
