"""A real Ray cluster on this machine, a stand-in for Slurm's programs, and workers that die."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from jax_mlm.data import held_out
from jax_mlm.data.cache import tokenizing

SHARD_CHARACTERS = 1500
SBATCH = """
import os, re, subprocess, sys
script, options = open(sys.argv[-1]).read(), sys.argv[1:-1]
open(os.environ["SLURM_RECORD"], "a").write(script)
settings = dict(re.findall(r"^#SBATCH --([\\w-]+)=?(.*)$", script, re.M))
assert "wait" in settings and options[0].startswith("--export=ALL,")
offset = dict([options[0].removeprefix("--export=ALL,").split("=")])
print("Submitted batch job 7", flush=True)
statuses = []
for task in range(int(re.match(r"0-(\\d+)", settings["array"])[1]) + 1):
    job = {"SLURM_ARRAY_TASK_ID": str(task), "SLURM_JOB_ID": "7", "SLURM_NODELIST": "here", "SLURM_NODEID": "0"}
    with open(settings["output"].strip("'").replace("%A", "7").replace("%a", str(task)), "w") as log:
        statuses.append(subprocess.call(["bash", sys.argv[-1]], env=os.environ | offset | job, stdout=log, stderr=log))
sys.exit(max(statuses))
"""
SLURM = {
    "sbatch": f"#!{sys.executable}{SBATCH}",
    "srun": '#!/bin/bash\n[ "$1 $2 $3" = "-l -n 1" ] && "${@:4}"\n',
    "scontrol": "#!/bin/bash\necho here\n",
    "scancel": '#!/bin/bash\necho "scancel $@" >>"$SLURM_RECORD"\n',
}


def slurm_variables(folder):
    """They lead to programs that run an array's tasks one after another. SLURM_RECORD gets the scripts."""
    folder.mkdir()
    for name, text in SLURM.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_RECORD": str(folder / "record")}


@contextmanager
def ray_cluster():
    """A node with two workers, which listens on the loopback address. It gives the variables that lead to it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # The paths of Ray's sockets must be short.
        # Without this file, Ray asks the clouds' metadata servers where it runs, even if its statistics are off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", f"--port={port}"]
        command += ["--num-cpus=2", f"--memory={5 << 30}", f"--object-store-memory={1 << 27}", f"--temp-dir={home}"]
        command += ["--include-dashboard=false", "--node-ip-address=127.0.0.1"]
        environment = os.environ | variables | {"HOME": home, "PYTHONPATH": str(Path(__file__).parent.parent)}
        log = Path(home, "log")
        with open(log, "w") as output:
            head = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
        try:
            while not Path(home, "ray_current_cluster").exists():
                assert head.poll() is None, log.read_text()
                time.sleep(0.1)
            yield variables | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
        finally:
            with suppress(ProcessLookupError):
                os.killpg(head.pid, signal.SIGKILL)
            head.wait()


def watched(run, folder, fault, report):
    """Runs a task of tokenizing with small shards, and lists each shard that it begins in `folder`/shards.

    At the third shard of the first part, it calls `fault`.
    """
    held_out.SHARD_CHARACTERS = SHARD_CHARACTERS
    write = tokenizing.TokenizeJob._write_shard

    def write_shard(job, part, shard, records):
        with open(folder / "shards", "a") as shards:
            print(part, shard, file=shards)
        if (part, shard) == (0, 2):
            fault(folder)
        return write(job, part, shard, records)

    tokenizing.TokenizeJob._write_shard = write_shard
    try:
        run(report)
    finally:
        tokenizing.TokenizeJob._write_shard = write


def die_once(folder):
    if not (folder / "died").exists():
        (folder / "died").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def fail(folder):
    raise OSError("the disk is on fire")


def hang(folder):
    (folder / "hanging").write_text(str(os.getpid()))
    time.sleep(600)
