import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import s3fs

from helpers import ROOT, arguments, assert_same_weights, logged, output_of, sentences, settings, start_training
from jax_mlm import train
from slow.s3_server import Server


@pytest.fixture
def server(tmp_path):
    (server := Server(tmp_path / "minio")).start()
    key, secret = server.variables["AWS_ACCESS_KEY_ID"], server.variables["AWS_SECRET_ACCESS_KEY"]
    where = server.variables["AWS_ENDPOINT_URL"]
    server.files = s3fs.S3FileSystem(key=key, secret=secret, endpoint_url=where, use_listings_cache=False)
    yield server
    server.kill()


def prepared(overrides, variables, status=0):
    command = [sys.executable, "-m", "jax_mlm", "prepare", "--json", *arguments(overrides)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stderr if status else json.loads(done.stdout)


def test_a_run_survives_a_kill_and_a_restart_of_the_server(server, corpus, tmp_path):
    def new_host(name):
        (tmp_path / name).mkdir()
        return server.variables | dict.fromkeys(["HOME", "XDG_CACHE_HOME", "TMPDIR"], str(tmp_path / name))

    def wait_for(path, process):
        deadline = time.monotonic() + 200
        while not (server.folder / "bucket/runs/one" / path).exists():
            assert process.poll() is None and time.monotonic() < deadline, output_of(process)
            time.sleep(0.005)

    changes = {"train__steps": 60, "checkpoint__every": 12, "evaluation__every": 30}
    server.files.pipe("bucket/text/corpus.txt", corpus.read_bytes())
    overrides = settings("s3://bucket/text", "s3://bucket/runs/one", **changes)
    wait_for("checkpoints/24", first := start_training(overrides, env=new_host("a")))
    first.kill()  # Both die in the middle of a save.
    server.kill()
    output_of(first, -9)
    server.start()
    server.files.rm("bucket/runs/one/.heartbeat")  # Or the next start would wait 40 s for it to expire.

    wait_for("checkpoints/48", second := start_training(overrides, env=new_host("b")))
    server.kill()  # This time the trainer goes on.
    server.start()
    assert "Resuming from the checkpoint" in (output := output_of(second)) and ".aws/" not in output

    server.files.get("bucket/runs/one", str(run := tmp_path / "copy"), recursive=True)
    undisturbed = train(None, settings(corpus, tmp_path / "local", **changes))
    assert sorted(os.listdir(run / "checkpoints")) == ["36", "48", "60"] and list(run.glob("tensorboard/events*"))
    assert server.files.glob("bucket/runs/jax_mlm_cache/tokens/*/manifest.json")
    assert_same_weights(run, undisturbed)
    assert logged(run) == logged(undisturbed)


def test_array_record_is_cleaned_and_tokenized_by_an_executor_as_on_a_disk(server, run_json, tmp_path):
    import tensorflow_datasets as tfds

    texts = [f"{number} {text}" for number, text in enumerate(sentences(100))] * 2

    class Animals(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict({"text": tfds.features.Text()})
            )

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return ((number, {"text": text}) for number, text in enumerate(texts))

    with tfds.core.utils.temporary_assignment(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True):
        builder = Animals(data_dir=tmp_path / "tfds", file_format="array_record")
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2))
    server.files.put(str(builder.data_dir), "bucket/animals", recursive=True)
    on_disk = run_json("prepare", *arguments(settings(builder.data_dir, tmp_path / "run", data__dedup="exact")))
    overrides = settings("s3://bucket/animals", "s3://bucket/runs/one", data__dedup="exact", prepare__executor="local")
    found = prepared(overrides, server.variables)
    manifest = json.loads(server.files.cat(f"{found['caches'][0]}/manifest.json"))
    assert manifest["blocks"] == json.loads(Path(on_disk["caches"][0], "manifest.json").read_text())["blocks"]
    assert found["removed"] == {"dedup": 100}


def test_a_wrong_key_or_bucket_or_a_dead_server_is_explained(server, corpus):
    overrides = settings(corpus, "s3://bucket/runs/one")
    assert "AWS credentials" in prepared(overrides, server.variables | {"AWS_SECRET_ACCESS_KEY": "wrong"}, 2)
    assert "bucket does not exist" in prepared(settings(corpus, "s3://other/runs/one"), server.variables, 2)
    server.kill()
    assert "Storage could not be reached" in prepared(overrides, server.variables | {"AWS_MAX_ATTEMPTS": "1"}, 1)
