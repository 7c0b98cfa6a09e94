"""The process that runs a datatrove executor, and the one pipeline step that the executor's workers run."""

import os
import shlex
import signal
import subprocess
import sys
import threading
import time
import uuid
from contextlib import suppress
from typing import Any

import datatrove.executor.ray
import dill
from datatrove.executor import LocalPipelineExecutor, RayPipelineExecutor, SlurmPipelineExecutor

from jax_mlm.cluster.executors import BEAT_SECONDS
from jax_mlm.utils import InputError, one_line, require
from jax_mlm.utils.storage import Path, as_path, exists, write_json


class RunTask:
    """A step that runs the task with its rank's number, and keeps writing that task's status."""

    def __init__(self, folder: str, pickled_tasks: bytes) -> None:
        self.folder = folder
        self.pickled_tasks = pickled_tasks

    def __call__(self, documents: None, rank: int, world_size: int) -> None:
        folder = as_path(self.folder) / "status"
        ended = threading.Event()
        require(exists(folder / "launched"), f"this worker does not see {folder}: data.cache_dir must be shared")
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A worker has one core.
        status: dict[str, Any] = {"share": 0.0, "tokens": 0, "error": None, "bad_input": False}

        def write() -> None:
            write_json(folder / f"{rank}.json", status | {"time": time.time(), "ended": ended.is_set()})

        def beat() -> None:
            while not ended.wait(BEAT_SECONDS):
                with suppress(Exception):  # A missed beat is made up for by the next.
                    write()

        def report(share: float, tokens: int) -> None:
            status.update(share=share, tokens=tokens)

        write()
        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            task = dill.loads(self.pickled_tasks)[rank]
            task.run(report)
        except Exception as error:
            bad_input = isinstance(error, InputError)
            status.update(error=str(error) if bad_input else one_line(error), bad_input=bad_input)
            raise
        finally:
            ended.set()
            thread.join()
            write()


class RankWorker(datatrove.executor.ray.RankWorker):
    """It runs its task itself, so Ray sees a death at once, and datatrove hands the task to another worker.

    datatrove's own actor runs the task in a child process, and keeps its core for ever if that child is killed.
    """

    def run_for_rank(self, executor: RayPipelineExecutor, ranks: list[int], *nodes: Any) -> None:
        for rank in ranks:
            executor._run_for_rank(rank)


class WaitingSlurmExecutor(SlurmPipelineExecutor):
    """It returns when its jobs have ended. sbatch's own defaults and variables choose the partition and the time."""

    def get_sbatch_args(self, max_array: int = 1) -> dict[str, Any]:
        defaults = super().get_sbatch_args(max_array)
        arguments = {name: value for name, value in defaults.items() if name not in ("partition", "time")}
        for log in ("output", "error"):
            arguments[log] = shlex.quote(arguments[log])
        arguments["wait"] = ""  # `sbatch --wait` returns only when the job has ended.
        return arguments

    def get_launch_file_contents(self, sbatch_args: dict, run_script: str) -> str:
        path = self.logging_dir.resolve_paths("executor.pik")  # datatrove puts it into the script without quotes.
        return super().get_launch_file_contents(sbatch_args, run_script.replace(path, shlex.quote(path)))

    def launch_merge_stats(self) -> None:
        """Our step keeps no statistics, so no job is needed to merge them."""


def main() -> None:
    kind, workers, folder, tasks, pickled_tasks = dill.loads(Path(sys.argv[1]).read_bytes())
    name = f"jax-mlm-{uuid.uuid4().hex[:8]}"
    slurm_job = name if kind == "slurm" else None
    threading.Thread(target=_stop_with_parent, args=(slurm_job,), daemon=True).start()
    settings = {"pipeline": [RunTask(folder, pickled_tasks)], "tasks": tasks, "logging_dir": str(as_path(folder))}
    settings["workers"] = min(workers, tasks) if workers else -1  # For datatrove, -1 means no limit.
    if kind == "slurm":
        set_path = f"export PATH={shlex.quote(os.path.dirname(sys.executable))}:$PATH"  # It has datatrove's programs.
        executor = WaitingSlurmExecutor(**settings, job_name=name, env_command=set_path, partition="", time="", qos="")
        executor.launch_job()
    elif kind == "ray":
        import ray

        ray.init(os.environ.get("RAY_ADDRESS", "auto"))  # It joins a running cluster, and never starts one.
        datatrove.executor.ray.RankWorker = RankWorker  # The executor has no option for its actor.
        RayPipelineExecutor(**settings).run()
    else:
        LocalPipelineExecutor(**settings).run()


def _stop_with_parent(slurm_job: str | None) -> None:
    """Waits until the standard input closes. It then ends this process and its workers. Ray ends its own."""
    os.read(0, 1)
    if slurm_job:
        with suppress(OSError):
            subprocess.run(["scancel", f"--name={slurm_job}"])
    os.killpg(0, signal.SIGKILL)  # 0 is this process's group, which is its own and does not include the parent.
