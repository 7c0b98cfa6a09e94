import gzip
import json
import shutil
import tempfile
import threading
import time

import pytest

from helpers import arguments, assert_same_weights, format_of, sentences, settings
from hub_stand_in import parquet, serve
from jax_mlm import InputError, TrainingError, prepare, train
from jax_mlm.cli.main import main
from jax_mlm.data.config import Source
from jax_mlm.data.readers.streams import ReadStats
from jax_mlm.data.sources.base import open_source
from jax_mlm.data.sources.examples import open_examples
from jax_mlm.utils.progress import Silent

FIRST = "a" * 40
SECOND = "b" * 40
TEXTS = sentences(150)
NAME = "hf://datasets/farm/animals"
FILES = {f"en/train-{n}.parquet": parquet(text=TEXTS[30 * n : 30 * n + 30]) for n in range(5)} | {
    "README.md": b"About it.",
    "de/deep/größe 1.jsonl.gz": gzip.compress(b'{"text": "Die Katze"}\n'),
    "labelled/train.parquet": parquet(sentence=["It purrs", "It barks"], label=["cat", "dog"]),
    "labelled/test.parquet": parquet(sentence=["It moos"], label=["cow"]),
}


@pytest.fixture
def hub(monkeypatch):
    with serve(monkeypatch) as hub:
        hub.commits["farm/animals"] = {FIRST: FILES}
        yield hub


def texts(address):
    return [text for part in open_source(Source(address), Silent()).parts for text in part.read(ReadStats())]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/en/*.parquet", TEXTS),
        (f"@{FIRST}/en/", TEXTS),
        ("/en/train-[01].parquet", TEXTS[:60]),
        ("/en/train-4.parquet", TEXTS[120:]),
        ("/**/*.gz", ["Die Katze"]),
        ("/*/*/*", ["Die Katze"]),
        ("/de", ["Die Katze"]),
        ("", ["Die Katze", *TEXTS, "It moos", "It purrs", "It barks"]),
    ],
)
def test_a_file_folder_or_glob_is_read_whole_through_pages_and_faults(path, expected, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert texts(NAME + path) == expected
    assert not list(tmp_path.iterdir())


def test_a_commit_in_mid_reading_changes_nothing_and_a_new_readme_keeps_the_cache(hub):
    opened = open_source(Source(f"{NAME}/en"), Silent())
    hub.commits["farm/animals"][SECOND] = FILES | {"README.md": b"More about it."}
    assert open_source(Source(f"{NAME}/en"), Silent()).fingerprint == opened.fingerprint
    hub.commits["farm/animals"][SECOND] = FILES | {"en/train-0.parquet": parquet(text=["New"])}
    assert open_source(Source(f"{NAME}/en"), Silent()).fingerprint != opened.fingerprint
    assert list(opened.parts[0].read(ReadStats())) == texts(opened.pinned) == TEXTS


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://farm/animals", "is named hf://datasets/OWNER/NAME"),
        ("hf://datasets/farm/plants", "does not exist, or it is private or gated.*HF_TOKEN"),
        (f"{NAME}@v2/en", "no such revision"),
        (f"{NAME}/fr/*.parquet", "no such file or folder"),
        (f"{NAME}/en/*.csv", "no such file"),
        (f"{NAME}/english", "no such file"),
        ("https://huggingface.co/datasets/farm/animals", "is named hf://datasets/OWNER/NAME"),
    ],
)
def test_a_wrong_address_is_explained_at_once(address, message, hub):
    with pytest.raises(InputError, match=message):
        texts(address)
    assert max(hub.requests.values(), default=0) <= 4


def test_the_users_token_is_sent(hub, monkeypatch):
    hub.token = "the-right-one"
    with pytest.raises(InputError, match="HF_TOKEN"):
        texts(f"{NAME}/de")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert texts(f"{NAME}/de") == ["Die Katze"]


def test_a_hub_that_stays_down_is_not_taken_for_a_broken_file(hub):
    hub.fault = lambda method, path, attempt: 503 if "/resolve/" in path else None
    with pytest.raises(TrainingError, match="the Hub failed 7 times"):
        list(open_source(Source(f"{NAME}/en", skip_broken=True), Silent()).parts[0].read(ReadStats()))


def test_a_stalled_request_is_given_up_and_tried_again(hub, monkeypatch):
    monkeypatch.setattr("jax_mlm.data.sources.hub_datasets.STALL_SECONDS", 0.3)
    hub.fault = lambda method, path, attempt: "stalled" if "/api/" in path and attempt == 1 else None
    start = time.monotonic()
    assert texts(f"{NAME}/de/deep/*") == ["Die Katze"]
    assert time.monotonic() - start < 3.9
    # The abandoned listings go on. Without a server, their retries would close the session that the next test uses.
    for thread in threading.enumerate():
        if thread.name.endswith("(read)"):
            thread.join(30)


def test_what_was_prepared_is_found_with_no_network_and_nothing_else_is(hub, tmp_path, monkeypatch):
    overrides = settings(f"{NAME}@{FIRST}/en", tmp_path / "run", data__cache_dir=str(tmp_path))
    prepared = prepare(None, overrides)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert prepare(None, overrides) == prepared
    for change in ({"data.holdout": 0.5}, {"data.train": f"{NAME}/de"}):
        with pytest.raises(TrainingError, match="HF_HUB_OFFLINE"):
            prepare(None, overrides | change)


def test_a_beir_folder_is_refused_by_name(hub):
    hub.commits["farm/animals"][SECOND] = {"corpus.jsonl": b"{}", "qrels/test.tsv": b""}
    with pytest.raises(InputError, match="BEIR folder"):
        open_examples(Source(NAME), format_of("embed"), ())


def test_a_broken_file_is_named_as_on_the_hub(hub):
    hub.commits["farm/animals"][SECOND] = {"a.jsonl": b'{"text": "One"}\n{"te'}
    with pytest.raises(InputError, match=f"^{NAME}/a.jsonl, line 2"):
        texts(NAME)


def test_fine_tuning_reads_one_split(hub):
    [part] = open_examples(Source(f"{NAME}/labelled/train*"), format_of("classify"), ()).parts
    assert list(part.read(ReadStats())) == [(["It purrs"], ("cat",)), (["It barks"], ("dog",))]
    with pytest.raises(InputError, match="name the files of one split"):
        open_examples(Source(f"{NAME}/labelled"), format_of("classify"), ())


@pytest.mark.long
def test_a_run_resumes_with_no_hub_or_else_from_the_commit_that_it_began_with(hub, tmp_path):
    overrides = settings(f"{NAME}/en", tmp_path / "run", data__cache_dir=str(tmp_path / "cache"))
    whole = shutil.copytree(train(None, overrides), tmp_path / "whole")
    hub.commits["farm/animals"][SECOND] = {"en/other.parquet": parquet(text=TEXTS[::-1])}
    for cached in (True, False):
        hub.requests.clear()
        shutil.rmtree(tmp_path / "run/checkpoints/10")
        assert_same_weights(train(None, overrides), whole)
        assert bool(hub.requests) != cached
        shutil.rmtree(tmp_path / "cache")


def test_plan_says_what_prepare_then_downloads(hub, tmp_path, capsys):
    hub.fault = lambda *request: None
    options = arguments(settings(f"{NAME}/en", tmp_path, data__cache_dir=str(tmp_path)))
    assert main(["plan", "--json", *options, "data.validation=tfds:c4/en"]) == 0
    source, tfds = json.loads(capsys.readouterr().out)["data"]["sources"]
    assert not any("/resolve/" in path for _, path in hub.requests)
    assert not list(tmp_path.iterdir())
    assert (source["files"], source["pinned"]) == (5, f"{NAME}@{FIRST}/en")
    assert "TFDS" in tfds["note"]
    assert main(["plan", *options, "data.validation=hf://datasets/farm/plants"]) == 2
    assert main(["plan", *options]) == 0
    assert f"tokens, in {tmp_path}" in capsys.readouterr().out
    assert main(["prepare", *options]) == 0
    fetched = [(path, count) for (method, path), count in hub.requests.items() if method == "GET" and "resolve" in path]
    sizes = [count * len(FILES[path.partition(f"{FIRST}/")[2]]) for path, count in fetched]
    assert source["download_bytes"] == sum(sizes)
