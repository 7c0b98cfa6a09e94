"""A run's whole config. Each section's class lives beside the code that it configures."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from jax_mlm.data.config import DataConfig
from jax_mlm.errors import require, require_at_least
from jax_mlm.models.config import ModelConfig
from jax_mlm.objectives.masked import MaskedConfig
from jax_mlm.objectives.registry import TASKS, ObjectiveConfig
from jax_mlm.runs.pace import TrainConfig
from jax_mlm.training.checkpoints import CheckpointConfig
from jax_mlm.training.devices import ComputeConfig
from jax_mlm.training.distributed import DistributedConfig
from jax_mlm.training.optimizers import OptimizerConfig
from jax_mlm.training.sharding import MeshConfig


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
    init_from: str | None = None
    init_generator: str | None = None
    init_step: int | None = None
    init_optimizer: bool = False
    model: ModelConfig = ModelConfig()
    objective: Annotated[ObjectiveConfig, Field(discriminator="kind")] = MaskedConfig()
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
            not (self.init_from and self.data.tokenizer), "init_from brings its tokenizer: leave out data.tokenizer"
        )
        require(
            self.model.positions != "learned" or self.data.length <= self.model.max_positions,
            f"data.length={self.data.length} is past the model's {self.model.max_positions} learned positions "
            "(model.max_positions)",
        )
        require(
            not self.data.negatives_from or self.objective.kind in ("embed", "rerank"),
            "data.negatives_from is for embed and rerank",
        )
        if self.is_task:
            require(
                not self.train.ramp_steps and not self.init_optimizer,
                "train.ramp_steps and init_optimizer are for pre-training",
            )
        else:
            require(self.evaluation.metric is None, "evaluation.metric picks the best checkpoint in fine-tuning only")

    @property
    def is_task(self) -> bool:
        return self.objective.kind in TASKS
