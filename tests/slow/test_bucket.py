import json
import os
import subprocess
import sys
import time

from helpers import ROOT, arguments, assert_same_weights, logged, output_of, settings, start_training
from jax_mlm import train
from slow.bucket import serve


def test_prepare_train_kill_and_resume_on_a_host_with_an_empty_disk(corpus, tmp_path):
    changes = {"train__steps": 60, "checkpoint__every": 12, "evaluation__every": 30}
    with serve() as (bucket, variables):

        def new_host(name):
            (tmp_path / name).mkdir()
            return variables | dict.fromkeys(["HOME", "XDG_CACHE_HOME", "TMPDIR"], str(tmp_path / name))

        bucket.objects["text/corpus.txt"] = corpus.read_bytes(), 1
        bucket.objects |= dict.fromkeys(["text/", "runs/one/"], (b"", 1))  # As "Create folder" leaves them.
        overrides = settings("gs://bucket/text", "gs://bucket/runs/one", **changes)
        command = [sys.executable, "-m", "jax_mlm", "prepare", "--json", *arguments(overrides)]
        assert json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | new_host("a")))["documents"] > 100
        cache = {name: entry for name, entry in bucket.objects.items() if "jax_mlm_cache" in name}

        first, deadline = start_training(overrides, env=new_host("b")), time.monotonic() + 200
        while not any("checkpoints/24/" in name for name in list(bucket.objects)):
            assert first.poll() is None and time.monotonic() < deadline, output_of(first)
            time.sleep(0.005)
        first.kill()
        output_of(first, -9)
        del bucket.objects["text/corpus.txt"]
        output = output_of(start_training(overrides, env=new_host("c")))
        assert "Waiting up to" in output and "Resuming from the checkpoint" in output and "cached tokens" in output
        assert cache.items() <= bucket.objects.items() and not bucket.refused

    for name, (data, _) in bucket.objects.items():
        if not name.endswith("/"):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(data)
    run, undisturbed = tmp_path / "runs/one", train(None, settings(corpus, tmp_path / "local", **changes))
    assert sorted(os.listdir(run / "checkpoints")) == ["36", "48", "60"] and list(run.glob("tensorboard/events*"))
    assert_same_weights(run, undisturbed)
    assert logged(run) == logged(undisturbed)


def test_no_fault_in_a_resume_costs_a_checkpoint():
    """Every 29th call, each kind of fault from another start. Without `--every`, the program tries them all."""
    command = [sys.executable, "-m", "slow.resume_faults", "--every", "29"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    done = subprocess.run(command, cwd=ROOT / "tests", env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("faults were survived") == 4, done.stderr[-3000:]
