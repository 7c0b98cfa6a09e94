"""Lets only one trainer use a run folder at a time. The lock of a trainer that dies is released."""

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import filelock

from jax_mlm.utils import InputError, require
from jax_mlm.utils.storage import Path, is_remote, write_bytes

BEAT_SECONDS = 5.0
EXPIRY_BEATS = 8  # A heartbeat file that stays the same for this many beats belongs to a dead trainer.


def _busy(folder: Path) -> str:
    return f"another trainer is running in {folder}; stop it, or set another run_dir"


@contextmanager
def exclusive(folder: Path, note: Callable[[str], None]) -> Iterator[None]:
    """Takes the system's file lock. A bucket, mounted or not, has no locks, so there it uses `heartbeat`."""
    lock = None if is_remote(folder) else _file_lock(folder)
    if lock is None:
        with heartbeat(folder, note):
            yield
        return
    try:
        yield
    finally:
        lock.release()


def _file_lock(folder: Path) -> filelock.BaseFileLock | None:
    folder.mkdir(parents=True, exist_ok=True)
    # filelock's fallback is off, because its marker file would stay behind when a trainer is killed.
    lock = filelock.FileLock(folder / ".lock", timeout=0, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(_busy(folder)) from None
    except (NotImplementedError, OSError):
        return None
    return lock


@contextmanager
def heartbeat(folder: Path, note: Callable[[str], None]) -> Iterator[None]:
    """Locks with a file that its owner keeps changing. A second trainer watches for changes, and compares no clocks."""
    path = folder / ".heartbeat"
    owner = uuid.uuid4().hex
    done = threading.Event()

    def read() -> bytes:
        try:
            return path.read_bytes()
        except FileNotFoundError:
            return b""

    def beat() -> None:
        while not done.wait(BEAT_SECONDS):
            with suppress(Exception):  # A missed beat is made up for by the next.
                content = read()
                if content and not content.startswith(owner.encode()):
                    note(f"error: this trainer stalled, and {_busy(folder)}")
                    os._exit(1)  # Exit without saving, because the folder now belongs to the other trainer.
                write_bytes(path, f"{owner} {time.time()}".encode())

    if seen := read():
        note(f"Waiting up to {BEAT_SECONDS * EXPIRY_BEATS:.0f} s to see whether the last trainer in {folder} is alive.")
        for _ in range(EXPIRY_BEATS):
            time.sleep(BEAT_SECONDS)
            require(read() in (seen, b""), _busy(folder))
    write_bytes(path, owner.encode())
    time.sleep(BEAT_SECONDS / 2)  # If two trainers start together, the one that writes last gets the lock.
    require(read() == owner.encode(), _busy(folder))
    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with suppress(Exception):  # If the file is left behind, the next start only has to wait.
            path.unlink(missing_ok=True)
