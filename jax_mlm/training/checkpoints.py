"""Orbax checkpoints: flat dictionaries under our own names, with checksums, restorable on any mesh."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from jax_mlm.errors import InputError, TrainingError, require, require_at_least
from jax_mlm.models.params import Params
from jax_mlm.storage import Path
from jax_mlm.training.step import TrainState

T = TypeVar("T")


@dataclass(frozen=True)
class CheckpointConfig:
    every: int | None = None
    minutes: float | None = 15.0
    keep: int = 3
    keep_every: int | None = None

    def __post_init__(self) -> None:
        require_at_least(self, 1, "every", "keep", "keep_every")
        require_at_least(self, 0, "minutes")

    def due(self, step: int) -> bool:
        return any(period and step % period == 0 for period in (self.every, self.keep_every))


@dataclass
class Progress:
    """Where a run stands. `rows` is the data cursor; `skipped` counts non-finite steps."""

    step: int = 0
    rows: int = 0
    tokens: int = 0
    flops: float = 0.0
    seconds: float = 0.0
    skipped: int = 0


def _named(optimizer: Any) -> Params:
    """Optax's state as "mu.embeddings.tokens" and so on, without the positions in its chain."""
    return {
        ".".join(
            str(getattr(key, "name", None) or key.key) for key in path if not isinstance(key, jax.tree_util.SequenceKey)
        ): leaf
        for path, leaf in jax.tree.flatten_with_path(optimizer)[0]
    }


def _checksum(x: Any) -> Any:
    """The sum of an array's 32-bit words, which no sharding changes."""
    return x.view(np.uint32).sum(dtype=np.uint32)


@jax.jit
def _inspect(items: dict[str, Params]) -> tuple[Any, jax.Array]:
    return jax.tree.map(_checksum, items), jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(items)]).all()


def saved_steps(folder: Path) -> list[int]:
    """Steps whose writing was finished, newest first."""
    return sorted(ocp.utils.checkpoint_steps(folder), reverse=True) if folder.exists() else []


def _read(folder: Path, step: int, targets: dict[str, Params | None]) -> tuple[dict[str, Params], Progress]:
    """Items into their targets' shardings, or as NumPy arrays where the target is None."""
    path, items = folder / str(step), {}
    with ocp.Checkpointer(ocp.JsonCheckpointHandler()) as reader:
        record = reader.restore(path / "progress")
    for item, target in targets.items():
        sums = record["checksums"][item]
        how = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in sums}
        how = how if target is None else ocp.checkpoint_utils.construct_restore_args(target)
        items[item] = ocp.PyTreeCheckpointHandler().restore(
            path / item, args=ocp.args.PyTreeRestore(target, restore_args=how)
        )
    on_host = None in targets.values()
    for item, sums in jax.device_get(jax.tree.map(_checksum, items) if on_host else _inspect(items)[0]).items():
        if sums != record["checksums"][item]:
            raise ValueError(f"the checksums of its {item} do not match")
    return items, Progress(**record["progress"])


def _newest_whole(folder: Path, only: int | None, read: Callable[[int], T], note: Callable[[str], None]) -> T:
    steps = saved_steps(folder)
    require(steps, f"{folder} holds no checkpoint yet")
    require(only is None or only in steps, f"{folder} has no step {only}; it keeps {sorted(steps)}")
    for step in steps if only is None else [only]:
        try:
            return read(step)
        except jax.errors.JaxRuntimeError:  # The device's fault, such as its memory, not the files'.
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds for a damaged file.
            note(f"The checkpoint of step {step} is damaged ({str(error).strip()[:160]}).")
    raise InputError(f"{folder} has no whole checkpoint; to start again, use another run_dir")


def read_params(folder: Path, step: int | None, note: Callable[[str], None]) -> Params:
    """NumPy parameters of `step`, or of the newest whole checkpoint."""
    return _newest_whole(folder, step, lambda step: _read(folder, step, {"params": None})[0]["params"], note)


def read_state(
    folder: Path, step: int | None, like: TrainState, note: Callable[[str], None]
) -> tuple[TrainState, Progress]:
    """The state in the shapes and shardings of `like`."""
    optimizer = _named(like.optimizer)
    targets: dict[str, Params | None] = {"params": like.params, "optimizer": optimizer}
    items, progress = _newest_whole(folder, step, lambda step: _read(folder, step, targets), note)
    if jax.process_count() > 1:
        multihost_utils.assert_equal(np.int32(progress.step), "Hosts found different whole checkpoints.")
    leaves = [items["optimizer"][name] for name in optimizer]
    return TrainState(items["params"], jax.tree.unflatten(jax.tree.structure(like.optimizer), leaves)), progress


class CheckpointWriter:
    """Saves in the background. Steps after `resumed` were found damaged, and make way."""

    def __init__(self, folder: Path, config: CheckpointConfig, resumed: int) -> None:
        self.folder = folder
        options = ocp.CheckpointManagerOptions(
            max_to_keep=config.keep,
            keep_period=config.keep_every,
            cleanup_tmp_directories=True,
            lightweight_initialize=True,
        )
        self._manager = ocp.CheckpointManager(folder, options=options)
        for step in self._manager.all_steps():
            if step > resumed:
                self._manager.delete(step)

    def save(self, state: TrainState, progress: Progress) -> None:
        items = {"params": state.params, "optimizer": _named(state.optimizer)}
        checksums, finite = jax.device_get(_inspect(items))
        if not finite:
            raise TrainingError(
                f"The state at step {progress.step} is not finite and was not saved: lower optimizer.learning_rate"
            )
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
            raise TrainingError(
                f"A checkpoint could not be written to {self.folder} ({str(error).strip()[:300]}). Earlier ones "
                "are whole: free some space or lower checkpoint.keep, and run the same command again"
            ) from error
