"""The training objectives. Each is one file that registers itself, and all run on the same step and loop."""

from jax_mlm.objectives.base import Arrays, Objective, ObjectiveConfig, Totals, terms_of
from jax_mlm.objectives.finetuning.classes import as_numbers
from jax_mlm.objectives.finetuning.task import Contrastive, Task, TaskSpec
from jax_mlm.objectives.registry import (
    DEFAULT_KIND,
    OBJECTIVES,
    default_objective,
    objective_class,
    objective_taught_by,
    register_objective,
)
from jax_mlm.utils import import_submodules

import_submodules(__name__)
