"""Orbax checkpoints. They are flat dictionaries under our own names, with checksums, and they fit any mesh."""

import json
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint import checkpoint_managers as policies

from jax_mlm.config.schema import CheckpointConfig
from jax_mlm.models import Params
from jax_mlm.optim.optimizers import TrainState
from jax_mlm.runs.orbax_s3 import is_on_s3, teach_orbax_s3
from jax_mlm.utils import Hosts, InputError, TrainingError, one_line, require
from jax_mlm.utils.storage import Path, is_remote, read_json, walk

COMMIT_FILE = "commit_success.txt"  # A bucket has no renames, so Orbax writes this last.
# How TensorStore's messages begin when a file holds the wrong bytes.
_BAD_BYTES = re.compile(r"DATA_LOSS:|OUT_OF_RANGE:|FAILED_PRECONDITION:.*(Truncated Zstd|ZSTD_decompress)")
# Orbax writes a replicated array in slices, which compiles for each shape and device. Small arrays are not sliced.
SMALLEST_SLICE = 8 << 20


@dataclass
class Progress:
    """Where a run stands. `rows` counts the rows that were trained on, and `skipped` the steps that were not finite.

    In fine-tuning, `best_score` is `[metric, -loss]` of the validation at `best_step`. Scores are compared as lists,
    so the loss breaks ties. If the metric is the loss itself, the first entry is 0.
    """

    step: int = 0
    rows: int = 0
    tokens: int = 0
    flops: float = 0.0
    seconds: float = 0.0
    skipped: int = 0
    best_step: int | None = None
    best_score: list[float] | None = None

    @property
    def loaded_step(self) -> int:
        """The step that `load` gives: the best, or else the newest."""
        return self.step if self.best_step is None else self.best_step


class OtherParametersError(InputError):
    """The checkpoint is intact, but it does not hold the arrays that this run needs."""


def named_state(optimizer: Any) -> Params:
    """Optax's state as "mu.embeddings.tokens" and so on, without the positions in its chain."""
    named = {}
    for path, leaf in jax.tree.flatten_with_path(optimizer)[0]:
        keys = [key for key in path if not isinstance(key, jax.tree_util.SequenceKey)]
        named[jax.tree_util.keystr(tuple(keys), simple=True, separator=".")] = leaf
    return named


def _checksum(x: Any) -> Any:
    """The sum of an array's 32-bit words, which no sharding changes."""
    return x.view(np.uint32).sum(dtype=np.uint32)


@jax.jit
def inspect_arrays(items: dict[str, Params]) -> tuple[Any, jax.Array]:
    """Each array's checksum, and whether all are finite."""
    return jax.tree.map(_checksum, items), jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(items)]).all()


def step_folders(folder: Path) -> dict[str, bool]:
    """The name of each step's folder, and whether its writing was finished.

    Orbax's own listing leaves out a folder that it fails to read. This function raises the error instead.
    """
    if is_remote(folder):
        files = {path.relative_to(folder).parts for path in walk(folder)}
        names = [parts[0] for parts in files]
        return {name: (name, COMMIT_FILE) in files for name in names if name.isdecimal()}
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return {}
    # On a disk, Orbax writes into a folder with this ending, and renames it at the end.
    return {name: name.isdecimal() for name in names if name.partition(".orbax-checkpoint-tmp")[0].isdecimal()}


def saved_steps(folder: Path) -> list[int]:
    """Steps whose writing was finished, newest first."""
    return sorted((int(name) for name, finished in step_folders(folder).items() if finished), reverse=True)


def _restore(path: Path, targets: dict[str, Params | None]) -> tuple[dict[str, Params], dict[str, Any]]:
    """Reads each item in its target's shardings, or as NumPy arrays if the target is None. It runs no collective."""
    if is_on_s3(path):
        teach_orbax_s3()
    record = read_json(path / "progress" / "metadata")
    items = {}
    for item, target in targets.items():
        stored_names = record["checksums"][item].keys()
        if target is None:
            restore_args = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in stored_names}
        elif target.keys() == stored_names:
            restore_args = ocp.checkpoint_utils.construct_restore_args(target)
        else:
            odd = min(target.keys() ^ stored_names)
            raise OtherParametersError(f"{path} does not fit this run: only one of them has {odd} in its {item}")
        args = ocp.args.PyTreeRestore(target, restore_args=restore_args)
        items[item] = ocp.PyTreeCheckpointHandler().restore(path / item, args=args)
    return items, record


def proven_damage(path: Path) -> str | None:
    """What is wrong with the checkpoint at `path`, or None if it is intact.

    An error from reading it in place proves nothing, since the network or the device may be at fault. So all of its
    files are copied to a temporary folder first, and only damage in that copy counts.
    """
    try:
        with tempfile.TemporaryDirectory() as scratch:
            for file in walk(path):
                copy = Path(scratch) / file.relative_to(path)
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(file.read_bytes())
            return _damage_of_copy(Path(scratch))
    except Exception as error:
        raise TrainingError(
            f"{path} could not be read ({one_line(error)}). Nothing was deleted; try again with the same command. "
            "If it keeps failing, move that folder away, and the step before it is used"
        ) from error


def _damage_of_copy(path: Path) -> str | None:
    """Only known signs of damage count. Any other error, such as a lack of memory or threads, is raised."""
    try:
        items, record = _restore(path, dict.fromkeys(TrainState._fields))
        return None if jax.tree.map(_checksum, items) == record["checksums"] else "its checksums do not match"
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, FileNotFoundError) or str(cause).startswith("NOT_FOUND:"):
                return "a file is missing"
            if isinstance(cause, json.JSONDecodeError | UnicodeDecodeError) or _BAD_BYTES.match(str(cause)):
                return "a file is cut short or malformed"
            cause = cause.__cause__
        raise


def _read(
    folder: Path, only: int | None, targets: dict[str, Params | None], hosts: Hosts, note: Callable[[str], None]
) -> tuple[dict[str, Params], Progress]:
    """The newest intact checkpoint. If one host finds its shards damaged, all hosts go back to an earlier step."""
    check_name(folder)
    steps = saved_steps(folder)
    require(steps, f"{folder} holds no checkpoint yet")
    require(only is None or only in steps, f"{folder} has no step {only}; it keeps {sorted(steps)}")
    for step in steps if only is None else [only]:
        fault = ""
        try:
            items, record = _restore(folder / str(step), targets)
        except OtherParametersError:
            raise
        except Exception as error:  # `proven_damage` decides below whether the checkpoint is at fault.
            fault = one_line(error)
        fault = _of_any_host(hosts, "restore", fault)
        if not fault:
            is_numpy = None in targets.values()
            checksums = jax.tree.map(_checksum, items) if is_numpy else jax.device_get(inspect_arrays(items)[0])
            if all(checksums[item] == record["checksums"][item] for item in items):
                return items, Progress(**record["progress"])
        # Reading raised a `fault`, or gave the wrong checksums. Only `damage` to the stored files rules the step out.
        damage = proven_damage(folder / str(step)) if hosts.is_main else None
        damage = _of_any_host(hosts, "damage", damage or "")
        if not damage:
            raise TrainingError(
                f"The checkpoint of step {step} in {folder} is whole, but reading it failed "
                f"({fault or 'the data read was corrupted'}). Nothing was deleted; try again with the same command"
            )
        note(f"The checkpoint of step {step} is damaged: {damage}.")
    raise InputError(f"{folder} has no intact checkpoint; to start again, use another run_dir")


def _of_any_host(hosts: Hosts, name: str, message: str) -> str:
    """The same message on all hosts. It is empty only if each host's own is."""
    return max(hosts.barrier(name, message))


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
    optimizer = named_state(like.optimizer)
    targets: dict[str, Params | None] = {"params": like.params, "optimizer": optimizer}
    items, progress = _read(folder, step, targets, hosts, note)
    leaves = [items["optimizer"][name] for name in optimizer]
    return TrainState(items["params"], jax.tree.unflatten(jax.tree.structure(like.optimizer), leaves)), progress


def read_progress(folder: Path) -> Progress | None:
    """Where the newest checkpoint with a readable record stands. Its arrays are not checked."""
    for step in saved_steps(folder):
        with suppress(InputError, FileNotFoundError):
            return Progress(**read_json(folder / str(step) / "progress" / "metadata")["progress"])
    return None


def remove_unusable_steps(folder: Path, resumed: int | None) -> None:
    """Removes unfinished saves, and the damaged steps after the step `resumed`, which will be saved again.

    Finished steps up to `resumed` stay. An intact step after it is an error, and is not removed.
    A run that starts anew has no `resumed` step. It removes step 0, the starting weights that an earlier try has saved.
    """
    for name, finished in step_folders(folder).items():
        is_earlier_start = resumed is None and name == "0"
        if not finished or is_earlier_start:
            (folder / name).rmtree()
        elif resumed is not None and int(name) <= resumed:
            continue
        elif proven_damage(folder / name):
            (folder / name).rmtree()
        else:
            raise TrainingError(f"{folder} has a whole checkpoint of the later step {name}; run the same command again")


def prove_writable(run: Path, hosts: Hosts) -> None:
    """Saves a tiny checkpoint in the run's folder and reads it back, so that no run trains and then cannot save."""
    folder = run / ".trial"
    values = np.arange(4, dtype=np.float32)
    replicated = NamedSharding(Mesh(np.array(jax.devices()), ("all",)), PartitionSpec())
    arrays = {"trial": jax.make_array_from_callback(values.shape, replicated, lambda _: values)}

    def clear() -> None:
        if hosts.is_main and step_folders(folder):
            folder.rmtree()
        hosts.barrier("trial")

    clear()
    with closing(CheckpointWriter(folder, CheckpointConfig())) as writer:
        writer.save(TrainState(arrays, arrays), Progress())
    try:
        items, _ = _restore(folder / "0", {"params": None})
        fault = "" if np.array_equal(items["params"]["trial"], values) else "its data changed"
    except Exception as error:  # Orbax and the storage clients raise many kinds of error.
        fault = one_line(error)
    fault = _of_any_host(hosts, "trial", fault)
    clear()
    if fault:
        raise TrainingError(f"A trial checkpoint in {run} could not be read back ({fault}). Set another run_dir")


def check_name(folder: Path) -> None:
    if match := re.search(r"[\[*?\\]", str(folder)):
        raise InputError(f"{folder} has {match[0]!r} in its path, which Orbax reads as a pattern. Rename it")


@contextmanager
def _without_orbax_logs() -> Iterator[None]:
    """Orbax logs a traceback for each array that fails, and then raises the error, which we explain once."""
    loggers = [logging.getLogger(name) for name in ("absl", "asyncio", "concurrent.futures")]

    def keep(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    for logger in loggers:
        logger.addFilter(keep)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(keep)


class CheckpointWriter:
    """Saves in the background. A checkpoint is deleted only by the retention policy, or once it is proved damaged."""

    def __init__(self, folder: Path, config: CheckpointConfig) -> None:
        self.folder = folder
        # `save` replaces the first policy by one that keeps the best step. Orbax sees that, as it holds this same list.
        self._policies: list[Any] = [policies.CustomSteps([]), policies.LatestN(config.keep)]
        if config.keep_every:
            self._policies.append(policies.EveryNSteps(config.keep_every))
        retention = policies.AnyPreservationPolicy(self._policies)
        # Orbax's own clean-up stays off: if listing a folder fails, it takes a finished step for an unfinished one.
        options = ocp.CheckpointManagerOptions(preservation_policy=retention, lightweight_initialize=True)
        if is_on_s3(folder):
            teach_orbax_s3()
            options.atomicity_options = ocp.options.AtomicityOptions(ocp.options.AtomicityMode.COMMIT_FILE)
        arrays = ocp.type_handlers.ArrayHandler(min_slice_bytes_for_replica_parallel=SMALLEST_SLICE)
        types = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
        handlers = {item: ocp.PyTreeCheckpointHandler(type_handler_registry=types) for item in TrainState._fields}
        registry = ocp.handlers.create_default_handler_registry(**handlers, progress=ocp.JsonCheckpointHandler())
        self._manager = ocp.CheckpointManager(folder, options=options, handler_registry=registry)
        self._quiet = ExitStack()
        self._quiet.enter_context(_without_orbax_logs())

    def save(self, state: TrainState, progress: Progress) -> None:
        items = {"params": state.params, "optimizer": named_state(state.optimizer)}
        checksums, finite = jax.device_get(inspect_arrays(items))
        if not finite:
            raise TrainingError(f"The state at step {progress.step} is not finite: lower optimizer.learning_rate")
        self._policies[0] = policies.CustomSteps([] if progress.best_step is None else [progress.best_step])
        record = {"progress": asdict(progress), "checksums": jax.tree.map(int, checksums)}
        args = {item: ocp.args.PyTreeSave(arrays) for item, arrays in items.items()}
        composite = ocp.args.Composite(progress=ocp.args.JsonSave(record), **args)
        self._guarded(lambda: self._manager.save(progress.step, args=composite, force=True))

    def close(self) -> None:
        """Waits for the last save, even if it fails: it must not write once another trainer may hold the run."""
        with self._quiet:
            try:
                self._guarded(self._manager.close)
            except Exception:
                # Orbax raises a save's first fault at once. Only a second call waits for the rest of that save.
                with suppress(Exception):
                    self._manager.close()
                raise

    def _guarded(self, action: Callable[[], Any]) -> None:
        try:
            action()
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            code = re.search(r"os_error_code='(\d+)'", str(error))
            cause = os.strerror(int(code[1])) if code else str(error).strip()[:300]
            remedy = "" if is_remote(self.folder) else "free some space or lower checkpoint.keep, and "
            raise TrainingError(
                f"A checkpoint could not be written to {self.folder} ({cause}). Earlier ones "
                f"are intact: {remedy}run the same command again"
            ) from error
