"""What a run stores: its config, checkpoints and metrics."""

from jax_mlm.runs.checkpoints import (
    CheckpointWriter,
    Progress,
    prove_writable,
    read_progress,
    read_state,
    remove_unusable_steps,
    saved_steps,
)
from jax_mlm.runs.conclusions import (
    CONTINUED,
    CROSS_VALIDATION,
    LOSS_CHANGE,
    comparison,
    conclusion,
    doubt,
    frozen_score,
)
from jax_mlm.runs.diagnostics import BOOKKEEPING, BY_SOURCE, Line, diagnose, never_found, overall
from jax_mlm.runs.lock import exclusive
from jax_mlm.runs.metrics_log import MetricsLog, profiled, read_metrics
from jax_mlm.runs.run_dir import DECISIONS_FILE, Run, RunDir
