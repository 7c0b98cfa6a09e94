"""Resumes a run in the stand-in bucket again and again, with a fault at each storage call in turn.

    python -m slow.resume_faults [--every N]

It is a program of its own because the storage clients read the bucket's address once, when they are imported.
"""

import argparse
import itertools
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import fsspec

from helpers import assert_same_weights, logged, sentences, settings
from slow.bucket import serve

RUN = "gs://bucket/runs/one"


def gcsfs_faults():
    """What gcsfs raises once its own retries are spent. "403" comes from the server, so TensorStore meets it too."""
    import aiohttp
    import google.auth.exceptions
    import requests

    return {
        "502": requests.exceptions.ProxyError(),
        "refresh": google.auth.exceptions.RefreshError("the token could not be refreshed"),
        "dropped": aiohttp.ClientOSError(104, "Connection reset by peer"),
    }


def make_attempts_quick():
    """One compiled step serves every attempt, and nobody waits for a heartbeat."""
    from jax_mlm.runs import lock
    from jax_mlm.training.setup import devices

    made, train_step = {}, devices.TrainStep
    devices.TrainStep = lambda *args: made.get("step") or made.setdefault("step", train_step(*args))
    lock.time, lock.BEAT_SECONDS = SimpleNamespace(sleep=lambda seconds: None, time=lambda: 0), 3600


def downloaded(objects, folder):
    folder = Path(tempfile.mkdtemp(dir=folder))
    for name, (data, _) in objects.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder / "runs/one"


def sweep(bucket, scratch, every):
    from jax_mlm import InputError, TrainingError, train

    make_attempts_quick()
    bucket.objects["corpus.txt"] = "\n".join(sentences(150)).encode(), 1
    overrides = settings("gs://bucket/corpus.txt", RUN, train__steps=6, checkpoint__every=2, evaluation__every=6)
    train(None, overrides)
    undisturbed = downloaded(bucket.objects, scratch)
    # The run was killed while it saved step 6.
    del bucket.objects["runs/one/checkpoints/6/commit_success.txt"]
    start = dict(bucket.objects)
    whole = {name: entry for name, entry in start.items() if "/checkpoints/2/" in name or "/checkpoints/4/" in name}

    client = type(fsspec.filesystem("gcs"))
    assert client.__module__ == "gcsfs.core"
    fault, raised, real_call = SimpleNamespace(), gcsfs_faults(), client._call

    def strikes(by_server):
        due = (fault.kind == "403") == by_server and next(fault.calls) == fault.at
        fault.struck |= due
        return due

    async def call(*args, **kwargs):
        if strikes(by_server=False):
            raise raised[fault.kind]
        return await real_call(*args, **kwargs)

    def attempt(kind=None, at=None):
        vars(fault).update(kind=kind, at=at, calls=itertools.count(), struck=False)
        train(None, overrides)

    client._call, bucket.forbids = call, lambda: strikes(by_server=True)
    for number, kind in enumerate(["403", *raised]):
        recovered = []
        for survived, at in enumerate(itertools.count(7 * number % every, every)):
            bucket.objects = dict(start)
            try:
                attempt(kind, at)
            except (TrainingError, InputError, OSError) as error:  # The command line shows these without a traceback.
                assert fault.struck, error
            if not fault.struck:
                print(f"{kind}: {survived} faults were survived", flush=True)
                break
            assert whole.items() <= bucket.objects.items(), f"{kind} at call {at} cost a checkpoint"
            # Most faults leave the bucket as an earlier one did, and the next attempt would only repeat itself.
            state = {name: data for name, (data, _) in bucket.objects.items() if "heartbeat" not in name}
            if state not in recovered:
                recovered.append(state)
                attempt()
                run = downloaded(bucket.objects, scratch)
                assert whole.items() <= bucket.objects.items() and logged(run) == logged(undisturbed), (kind, at)
                assert_same_weights(run, undisturbed)
                assert sorted(os.listdir(run / "checkpoints")) == ["2", "4", "6"], (kind, at)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, help="try only every Nth call")
    every = parser.parse_args().every
    with serve() as (bucket, variables), tempfile.TemporaryDirectory() as scratch:
        os.environ.update(variables)
        sweep(bucket, scratch, every)
