import json
import os
import re
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from helpers import ROOT, arguments, sentences, settings
from jax_mlm.cli.main import main
from jax_mlm.cluster import executors
from jax_mlm.data.cache import tokenizing
from jax_mlm.data.sources import base
from slow import clusters

pytest.importorskip("datatrove")


@pytest.fixture
def command(tmp_path, monkeypatch):
    """It gives the arguments of `prepare` for two files of several shards each."""
    monkeypatch.setattr(base, "PART_BYTES", 100)
    monkeypatch.setattr("jax_mlm.data.held_out.SHARD_CHARACTERS", clusters.SHARD_CHARACTERS)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    text = tmp_path / "text"
    text.mkdir()
    for number in range(2):
        lines = [f"{n} {sentence} [MASK]" for n, sentence in enumerate(sentences(99, number))]
        (text / f"{number}.txt").write_text("\n".join(lines))
    usual = {"data__cache_dir": f"{tmp_path}/a cache", "data__documents": "line"}
    return lambda **changes: ["prepare", *arguments(settings(text, tmp_path / "run", **usual | changes))]


@pytest.fixture
def with_fault(tmp_path, monkeypatch):
    def set_fault(fault):
        def tasks(job, *arguments, original=tokenizing.TokenizeJob.tasks):
            plain_tasks = original(job, *arguments)
            return [replace(task, run=partial(clusters.watched, task.run, tmp_path, fault)) for task in plain_tasks]

        monkeypatch.setattr(tokenizing.TokenizeJob, "tasks", tasks)

    return set_fault


def use(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def files_of(result):
    files = Path(result["caches"][0]).glob("*.*")
    return {path.name: path.read_bytes() for path in files}


@pytest.mark.parametrize("kind", ["local", "ray", "slurm"])
def test_an_executor_gives_the_plain_cache_and_a_lost_worker_costs_one_shard(
    kind, command, with_fault, run_json, tmp_path, monkeypatch
):
    launches = []
    launch = executors.Executor._launch

    def counted_launch(*arguments):
        launches.append(arguments)
        return launch(*arguments)

    monkeypatch.setattr(executors.Executor, "_launch", counted_launch)
    monkeypatch.setattr(executors, "LOST_BEATS", 12 if kind == "ray" else 2)
    plain = run_json(*command(data__cache_dir=f"{tmp_path}/plain"))
    with_fault(clusters.die_once)
    cluster = clusters.ray_cluster() if kind == "ray" else nullcontext(clusters.slurm_variables(tmp_path / "bin"))
    with cluster as variables:
        use(variables, monkeypatch)
        result = run_json(*command(prepare__executor=kind, prepare__workers=1 if kind == "slurm" else 2))
    assert files_of(result) == files_of(plain)
    assert Path(result["caches"][0]).name == Path(plain["caches"][0]).name
    begun = Counter((tmp_path / "shards").read_text().splitlines())
    assert len(begun) >= 8
    assert {shard: count for shard, count in begun.items() if count > 1} == {"0 2": 2}
    assert not list(Path(result["caches"][0]).parent.parent.glob("jobs/*"))
    assert len(launches) == (1 if kind == "ray" else 2)  # Ray replaces a worker while the others go on.
    if kind == "slurm":
        scripts = Path(variables["SLURM_RECORD"]).read_text()
        assert re.findall("--array=(.*)", scripts) == ["0-2%1", "0-0%1"]
        assert "--partition" not in scripts


def test_a_workers_bad_input_reaches_the_user(command, run_json, tmp_path, capsys):
    tokenizer = run_json(*command())["tokenizer"]
    bad = tmp_path / "bad.jsonl"
    bad.write_text(json.dumps({"text": "fine"}) + "\n{broken\n" + json.dumps({"text": "a"}))
    changes = {"data__train": str(bad), "data__documents": None, "data__tokenizer": tokenizer}
    assert main(command(**changes, prepare__executor="local", prepare__workers=1)) == 2
    assert "bad.jsonl, line 2" in capsys.readouterr().err


def test_a_task_that_always_fails_ends_the_job(command, with_fault, capsys):
    with_fault(clusters.fail)
    assert main(command(prepare__executor="local", prepare__workers=1)) == 1
    message = capsys.readouterr().err
    assert "the disk is on fire" in message
    assert "goes on from here" in message


def test_an_interrupt_ends_the_workers(command, with_fault, tmp_path, monkeypatch):
    def update(*arguments):
        if (tmp_path / "hanging").exists():
            raise KeyboardInterrupt

    with_fault(clusters.hang)
    monkeypatch.setattr(executors.Meter, "update", update)
    variables = clusters.slurm_variables(tmp_path / "bin")
    use(variables, monkeypatch)
    assert main(command(prepare__executor="slurm", prepare__workers=1)) == 130
    status = Path(f"/proc/{(tmp_path / 'hanging').read_text()}/stat")
    deadline = time.monotonic() + 10
    while os.path.exists(status) and " Z " not in status.read_text():
        assert time.monotonic() < deadline
    assert "scancel --name=jax-mlm-" in Path(variables["SLURM_RECORD"]).read_text()


def test_a_job_submitted_from_inside_srun_does_not_inherit_that_job(command, tmp_path, monkeypatch, capsys):
    use(clusters.slurm_variables(tmp_path / "bin"), monkeypatch)
    use({"SLURM_JOB_ID": "3", "SLURM_CPU_BIND": "mask_cpu:0xFF", "SLURM_CONF": "/etc/own.conf"}, monkeypatch)
    (tmp_path / "bin/sbatch").write_text('#!/bin/bash\necho "sbatch: error: sees" ${!SLURM_*} >&2; exit 1')
    assert main(command(prepare__executor="slurm")) == 2
    assert "sees SLURM_CONF)" in capsys.readouterr().err


def test_a_refusal_by_slurm_is_passed_on(command, tmp_path, monkeypatch, capsys):
    use(clusters.slurm_variables(tmp_path / "bin"), monkeypatch)
    (tmp_path / "bin/sbatch").write_text("#!/bin/bash\necho 'sbatch: error: invalid partition' >&2; exit 1")
    assert main(command(prepare__executor="slurm")) == 2
    assert "invalid partition" in capsys.readouterr().err
