"""Writes checkpoints. One is deleted only by the retention policy, or when it is proved to be damaged."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers as policies

from jax_mlm.optim.optimizers import TrainState
from jax_mlm.runs.checkpoints import (
    CheckpointConfig,
    Progress,
    inspect_arrays,
    named_state,
    proven_damage,
    step_folders,
)
from jax_mlm.utils.errors import TrainingError
from jax_mlm.utils.storage import Path, is_remote

# Orbax shares out the writing of a replicated array, and compiles a program for each shape on each device to do so.
SMALLEST_SLICE = 8 << 20


def remove_unusable_steps(folder: Path, resumed: int) -> None:
    """Removes unfinished saves, and the damaged steps after the step `resumed`, which will be saved again."""
    for name, finished in step_folders(folder).items():
        if finished and int(name) <= resumed:
            continue
        if finished and not proven_damage(folder / name):
            raise TrainingError(f"{folder} has a whole checkpoint of the later step {name}; run the same command again")
        (folder / name).rmtree()


class CheckpointWriter:
    """Saves in the background."""

    def __init__(self, folder: Path, config: CheckpointConfig) -> None:
        self.folder = folder
        kept: list[Any] = [policies.CustomSteps([]), policies.LatestN(config.keep)]  # The first holds the best step.
        kept += [policies.EveryNSteps(config.keep_every)] if config.keep_every else []
        self._policies, retention = kept, policies.AnyPreservationPolicy(kept)
        # Orbax's own clean-up stays off: a fault in its listing makes a whole step look unfinished.
        options = ocp.CheckpointManagerOptions(preservation_policy=retention, lightweight_initialize=True)
        arrays = ocp.type_handlers.ArrayHandler(min_slice_bytes_for_replica_parallel=SMALLEST_SLICE)
        types = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
        handlers = {item: ocp.PyTreeCheckpointHandler(type_handler_registry=types) for item in TrainState._fields}
        registry = ocp.handlers.create_default_handler_registry(**handlers, progress=ocp.JsonCheckpointHandler())
        self._manager = ocp.CheckpointManager(folder, options=options, handler_registry=registry)

    def save(self, state: TrainState, progress: Progress) -> None:
        items = {"params": state.params, "optimizer": named_state(state.optimizer)}
        checksums, finite = jax.device_get(inspect_arrays(items))
        if not finite:
            raise TrainingError(f"The state at step {progress.step} is not finite: lower optimizer.learning_rate")
        self._policies[0] = policies.CustomSteps([progress.best_step] if progress.best_step else [])
        record = {"progress": asdict(progress), "checksums": jax.tree.map(int, checksums)}
        args = {item: ocp.args.PyTreeSave(arrays) for item, arrays in items.items()}
        composite = ocp.args.Composite(progress=ocp.args.JsonSave(record), **args)
        self._guarded(lambda: self._manager.save(progress.step, args=composite, force=True))

    def close(self) -> None:
        """Waits for the last save."""
        self._guarded(self._manager.close)

    def _guarded(self, action: Callable[[], Any]) -> None:
        try:
            action()
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            remedy = "" if is_remote(self.folder) else "free some space or lower checkpoint.keep, and "
            raise TrainingError(
                f"A checkpoint could not be written to {self.folder} ({str(error).strip()[:300]}). Earlier ones "
                f"are whole: {remedy}run the same command again"
            ) from error
