"""Writing checkpoints, and the only two ways in which they are deleted: retention, and proof of damage."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import jax
import orbax.checkpoint as ocp

from jax_mlm.errors import TrainingError
from jax_mlm.storage import Path, is_remote
from jax_mlm.training.checkpoints import (
    CheckpointConfig,
    Progress,
    inspect_arrays,
    named_state,
    proven_damage,
    step_folders,
)
from jax_mlm.training.step import TrainState

# Orbax shares out the writing of a replicated array, and compiles a program for each shape on each device to do so.
SMALLEST_SLICE = 8 << 20


def clear_the_way(folder: Path, resumed: int) -> None:
    """Removes unfinished saves, and the damaged steps after the step `resumed`, which will be saved again."""
    for name, finished in step_folders(folder).items():
        if finished and int(name) <= resumed:
            continue
        if finished and not proven_damage(folder / name):
            raise TrainingError(f"{folder} has a whole checkpoint of the later step {name}; run the same command again")
        (folder / name).rmtree()


@dataclass
class _Retention:
    """Orbax's preservation policy: the newest steps, the multiples of `keep_every`, and the best."""

    config: CheckpointConfig
    best: int | None = None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps, every = [checkpoint.step for checkpoint in checkpoints], self.config.keep_every
        kept = {*sorted(steps)[-self.config.keep :], self.best}
        return [step in kept or bool(every and step % every == 0) for step in steps]


class CheckpointWriter:
    """Saves in the background."""

    def __init__(self, folder: Path, config: CheckpointConfig) -> None:
        self.folder, self._retention = folder, _Retention(config)
        # Orbax's own clean-up stays off: a fault in its listing makes a whole step look unfinished.
        options = ocp.CheckpointManagerOptions(preservation_policy=self._retention, lightweight_initialize=True)
        arrays = ocp.type_handlers.ArrayHandler(min_slice_bytes_for_replica_parallel=SMALLEST_SLICE)
        types = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
        handlers = {item: ocp.PyTreeCheckpointHandler(type_handler_registry=types) for item in TrainState._fields}
        registry = ocp.handlers.create_default_handler_registry(**handlers, progress=ocp.JsonCheckpointHandler())
        self._manager = ocp.CheckpointManager(folder, options=options, handler_registry=registry)

    def save(self, state: TrainState, progress: Progress) -> None:
        items = {"params": state.params, "optimizer": named_state(state.optimizer)}
        checksums, finite = jax.device_get(inspect_arrays(items))
        if not finite:
            raise TrainingError(
                f"The state at step {progress.step} is not finite and was not saved: lower optimizer.learning_rate"
            )
        self._retention.best = progress.best_step
        record = {"progress": asdict(progress), "checksums": jax.tree.map(int, checksums)}
        args = {item: ocp.args.PyTreeSave(arrays) for item, arrays in items.items()}
        self._guarded(
            lambda: self._manager.save(
                progress.step, args=ocp.args.Composite(progress=ocp.args.JsonSave(record), **args), force=True
            )
        )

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
