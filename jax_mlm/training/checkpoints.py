"""Orbax checkpoints: flat dictionaries under our own names, with checksums, restorable on any mesh."""

import re
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from jax_mlm.errors import InputError, TrainingError, require, require_at_least
from jax_mlm.models.params import Params
from jax_mlm.monitor import Hosts
from jax_mlm.storage import Path, read_json
from jax_mlm.training.step import TrainState

# Orbax shares out the writing of a replicated array, and compiles a program for each shape on each device to do so.
SMALLEST_SLICE = 8 << 20
_PASSING_FAULT = re.compile(
    r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED|ABORTED"
    r"|(\w*Connect\w*|Timeout|Permission|Memory|Http)Error)\b"
)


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
    """Where a run stands. `rows` is the data cursor; `skipped` counts non-finite steps.

    In fine-tuning, `best_step` has the highest `best_score` so far: the validation metric, then minus the loss.
    """

    step: int = 0
    rows: int = 0
    tokens: int = 0
    flops: float = 0.0
    seconds: float = 0.0
    skipped: int = 0
    best_step: int | None = None
    best_score: list[float] | None = None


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


def _restore(path: Path, targets: dict[str, Params | None]) -> tuple[dict[str, Params], dict[str, Any]]:
    """Items in their targets' shardings, or as NumPy arrays where the target is None. It runs no collective."""
    record, items = read_json(path / "progress" / "metadata"), {}
    for item, target in targets.items():
        how = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in record["checksums"][item]}
        how = how if target is None else ocp.checkpoint_utils.construct_restore_args(target)
        args = ocp.args.PyTreeRestore(target, restore_args=how)
        items[item] = ocp.PyTreeCheckpointHandler().restore(path / item, args=args)
    return items, record


def _read(
    folder: Path, only: int | None, targets: dict[str, Params | None], hosts: Hosts, note: Callable[[str], None]
) -> tuple[dict[str, Params], Progress]:
    """The newest whole checkpoint. Each host reads its own shards, so they fall back together."""
    steps = saved_steps(folder)
    require(steps, f"{folder} holds no checkpoint yet")
    require(only is None or only in steps, f"{folder} has no step {only}; it keeps {sorted(steps)}")
    for step in steps if only is None else [only]:
        try:
            (items, record), fault = _restore(folder / str(step), targets), ""
        except Exception as error:  # Orbax and TensorStore raise many kinds for a damaged file.
            chain = "".join(traceback.format_exception(error))
            if _PASSING_FAULT.search(chain):  # No proof of damage, so nothing may be given up.
                raise TrainingError(f"Step {step} of {folder} could not be read; try again.\n{chain[-400:]}") from error
            fault = f"{type(error).__name__} on reading it"
        if not (fault := max(hosts.barrier("restore", fault))):
            on_host = None in targets.values()
            sums = jax.device_get(jax.tree.map(_checksum, items) if on_host else _inspect(items)[0])
            if all(sums[item] == record["checksums"][item] for item in items):
                return items, Progress(**record["progress"])
        note(f"The checkpoint of step {step} is damaged ({fault or 'its checksums do not match'}).")
    raise InputError(f"{folder} has no whole checkpoint; to start again, use another run_dir")


def read_params(folder: Path, step: int | None, note: Callable[[str], None]) -> Params:
    """NumPy parameters of `step`. By default, of the best step if the run keeps one, or else of the newest."""
    items, progress = _read(folder, step, {"params": None}, Hosts(), note)
    if step is None and progress.best_step not in (None, progress.step):
        try:
            return read_params(folder, progress.best_step, note)
        except InputError:
            note(f"The best step, {progress.best_step}, cannot be read, so step {progress.step} is used.")
    return items["params"]


def read_state(
    folder: Path, step: int | None, like: TrainState, hosts: Hosts, note: Callable[[str], None]
) -> tuple[TrainState, Progress]:
    """The state in the shapes and shardings of `like`."""
    optimizer = _named(like.optimizer)
    targets: dict[str, Params | None] = {"params": like.params, "optimizer": optimizer}
    items, progress = _read(folder, step, targets, hosts, note)
    leaves = [items["optimizer"][name] for name in optimizer]
    return TrainState(items["params"], jax.tree.unflatten(jax.tree.structure(like.optimizer), leaves)), progress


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
    """Saves in the background. Steps after `resumed` were found damaged, and make way."""

    def __init__(self, folder: Path, config: CheckpointConfig, resumed: int) -> None:
        self.folder, self._retention = folder, _Retention(config)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._retention, cleanup_tmp_directories=True, lightweight_initialize=True
        )
        arrays = ocp.type_handlers.ArrayHandler(min_slice_bytes_for_replica_parallel=SMALLEST_SLICE)
        types = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
        handlers = {item: ocp.PyTreeCheckpointHandler(type_handler_registry=types) for item in TrainState._fields}
        registry = ocp.handlers.create_default_handler_registry(**handlers, progress=ocp.JsonCheckpointHandler())
        self._manager = ocp.CheckpointManager(folder, options=options, handler_registry=registry)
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
            raise TrainingError(
                f"A checkpoint could not be written to {self.folder} ({str(error).strip()[:300]}). Earlier ones "
                "are whole: free some space or lower checkpoint.keep, and run the same command again"
            ) from error
