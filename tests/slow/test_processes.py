"""Real processes: a fresh interpreter after a stop, and two hosts on the loopback address."""

import signal
import socket
import time

import numpy as np

from helpers import assert_close, assert_same_weights, logged, output_of, settings, start_training, weights
from jax_mlm import train


def test_4_steps_then_6_in_a_new_process_equal_10(finished, corpus, tmp_path):
    overrides = settings(corpus, tmp_path / "run")

    def crash(line):
        if line["step"] == 6:
            raise MemoryError

    with np.testing.assert_raises(MemoryError):
        train(None, overrides, on_metrics=crash)
    output = output_of(start_training(overrides))
    passes = float(output.partition(" passes")[0].rpartition(" ")[2])
    assert "checkpoint of step 4" in output and 0.6 * passes > 1  # The six steps cross an epoch's end.
    assert "guesses:" in output
    assert_same_weights(tmp_path / "run", finished)
    assert logged(tmp_path / "run") == logged(finished)


def test_a_staged_run_that_is_killed_inside_and_between_stages_ends_with_the_same_weights(corpus, tmp_path):
    stages = [{"share": 0.5, "objective.kind": "next_token", "model.causal": True}, {"share": 0.5}]
    changes = {"stages": stages, "train__steps": 200, "checkpoint__every": 10, "evaluation__every": 100}
    calm, killed = (settings(corpus, tmp_path / name, **changes) for name in ("calm", "killed"))
    for moment in ("stage1/checkpoints/20", "metrics.jsonl", "stage2/checkpoints/20"):
        process = start_training(killed, devices=1)
        while not (tmp_path / "killed" / moment).exists() and process.poll() is None:
            time.sleep(0.002)
        process.kill()
        output_of(process, -signal.SIGKILL)
        assert not (tmp_path / "killed/stage2/checkpoints/100").exists()
    for overrides in (killed, calm):
        output_of(start_training(overrides, devices=1))
    assert_same_weights(tmp_path / "killed/stage2", tmp_path / "calm/stage2")
    assert logged(tmp_path / "killed") == logged(tmp_path / "calm")


def test_two_hosts_agree_with_one_stop_together_and_resume_on_one(corpus, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    changes = {"train__steps": 80, "train__batch_size": 8, "checkpoint__every": None, "evaluation__every": 80}
    shared = settings(corpus, tmp_path / "two", **changes)
    cluster = shared | {"mesh.fsdp": 4, "distributed.coordinator": address, "distributed.processes": 2}
    hosts = [start_training(cluster | {"distributed.process": i}, devices=2) for i in range(2)]
    log, deadline = tmp_path / "two" / "metrics.jsonl", time.monotonic() + 200
    while not (log.exists() and log.read_text().count("\n") > 10):
        if time.monotonic() > deadline or any(host.poll() is not None for host in hosts):
            break
        time.sleep(0.01)
    hosts[1].send_signal(signal.SIGTERM)
    try:
        leader = output_of(hosts[0], 143)
        assert "Saved and stopped" in leader and "Model:" not in output_of(hosts[1], 143)
    finally:
        hosts[1].kill()
    output_of(start_training(shared | {"data.cache_dir": str(tmp_path / "jax_mlm_cache")}, devices=1))
    eight = train(None, settings(corpus, tmp_path / "eight", **changes))
    assert logged(tmp_path / "two", name="tokens") == logged(eight, name="tokens")
    assert_close(logged(tmp_path / "two"), logged(eight), 2e-5)
    assert_close(weights(tmp_path / "two"), weights(eight), 1e-3)
