import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from helpers import sentences, tokenizer_of
from jax_mlm import InputError
from jax_mlm.cluster import Workers
from jax_mlm.data.cache import tokenizing
from jax_mlm.data.cache.builder import CacheBuilder
from jax_mlm.data.cache.sampling import sample_text
from jax_mlm.data.config import DataConfig, Source
from jax_mlm.data.corpus import Corpus
from jax_mlm.data.sources import base as sources
from jax_mlm.data.sources.base import open_source
from jax_mlm.data.sources.builtin import python_documents
from jax_mlm.utils.hosts import Hosts
from jax_mlm.utils.progress import Silent
from jax_mlm.utils.storage import Path

TEXTS = [f"{i} {text}" for i, text in enumerate(sentences(200))] + ["مرحبا بالعالم", "สวัสดีชาวโลก", "你好，世界"]


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizer_of(TEXTS, 420)


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr("jax_mlm.data.held_out.SHARD_CHARACTERS", 1500)


def written(path, texts=TEXTS):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def cached(path, root, tokenizer, holdout=0.0, hosts=None):
    builder = CacheBuilder(Path(root), Workers(hosts or Hosts(), Silent()))
    return builder.cache(open_source(Source(str(path)), Silent()), tokenizer, holdout)


def documents(cache, held_out=False):
    blocks = [cache.read(block) for block in cache.blocks if block.held_out == held_out]
    return [ids.tolist() for block in blocks for ids in block.documents()]


def encoded(tokenizer, texts=TEXTS):
    return [tokenizer.backend.encode(text, add_special_tokens=False).ids for text in texts]


class ThreadHost(Hosts):
    """A host that is a thread. The hosts of one job share `meeting` and `values`."""

    def __init__(self, index, meeting, values):
        self.index = index
        self.count = meeting.parties
        self.meeting = meeting
        self.values = values

    def barrier(self, name, value=""):
        self.values[name, self.index] = value
        self.meeting.wait()
        return [self.values[name, index] for index in range(self.count)]


def record_calls(monkeypatch, method):
    """A list that gets the thread and the arguments of each call of a `TokenizeJob` method."""
    calls = []
    original = getattr(tokenizing.TokenizeJob, method)

    def recording(job, *arguments):
        calls.append((threading.get_ident(), arguments))
        return original(job, *arguments)

    monkeypatch.setattr(tokenizing.TokenizeJob, method, recording)
    return calls


@pytest.mark.parametrize(("count", "files"), [(1, 1), (3, 1), (2, 3), (4, 3)])
def test_the_cache_holds_the_tokenizers_output_however_many_hosts_share_the_work(
    count, files, tokenizer, tmp_path, monkeypatch
):
    monkeypatch.setattr(sources, "PART_BYTES", 100)
    for n, chunk in enumerate(np.array_split(np.array(TEXTS, object), files)):
        written(tmp_path / f"{n}.jsonl", chunk)
    written_shards = record_calls(monkeypatch, "_write_shard")
    tasks = record_calls(monkeypatch, "_tokenize")
    meeting = threading.Barrier(count, timeout=60)
    values = {}

    def prepare_on(index):
        return cached(tmp_path / "*.jsonl", tmp_path / "cache", tokenizer, hosts=ThreadHost(index, meeting, values))

    with ThreadPoolExecutor(count) as pool:
        caches = list(pool.map(prepare_on, range(count)))
    assert all(documents(cache) == encoded(tokenizer) for cache in caches)
    assert len(written_shards) == len(caches[0].blocks)
    assert len({thread for thread, _ in tasks}) == count


def test_an_interrupted_cache_is_finished_and_never_used_half(tokenizer, tmp_path, monkeypatch):
    path = written(tmp_path / "a.jsonl")
    write_shard = tokenizing.TokenizeJob._write_shard

    def failing(job, part, shard, texts):
        if shard >= 4:
            raise KeyboardInterrupt
        return write_shard(job, part, shard, texts)

    with monkeypatch.context() as patch:
        patch.setattr(tokenizing.TokenizeJob, "_write_shard", failing)
        with pytest.raises(KeyboardInterrupt):
            cached(path, tmp_path, tokenizer)

    calls = record_calls(monkeypatch, "_write_shard")
    cache = cached(path, tmp_path, tokenizer)
    assert documents(cache) == encoded(tokenizer)
    assert sorted(shard for _, (_, shard, _) in calls) == list(range(4, len(cache.blocks)))
    assert cached(path, tmp_path, tokenizer) == cache
    assert len(calls) == len(cache.blocks) - 4


def test_a_changed_file_or_tokenizer_gets_a_new_cache(tokenizer, tmp_path):
    path = written(tmp_path / "a.jsonl")
    assert documents(cached(path, tmp_path, tokenizer)) == encoded(tokenizer)
    written(path, TEXTS[::-1])
    assert documents(cached(path, tmp_path, tokenizer)) == encoded(tokenizer, TEXTS[::-1])
    other = tokenizer_of(TEXTS, 400)
    assert documents(cached(path, tmp_path, other)) == encoded(other, TEXTS[::-1])


def test_a_damaged_block_is_noticed(tokenizer, tmp_path):
    cache = cached(written(tmp_path / "a.jsonl"), tmp_path, tokenizer)
    path = cache.folder / cache.blocks[0].file
    path.write_bytes(path.read_bytes()[:-30] + bytes(30))
    with pytest.raises(InputError, match="damaged"):
        documents(cache)


def test_whole_documents_are_held_out_with_their_copies(tokenizer, tmp_path):
    cache = cached(written(tmp_path / "a.jsonl", TEXTS * 2), tmp_path, tokenizer, 0.2)
    train = documents(cache)
    held = documents(cache, True)
    assert sorted(train + held) == sorted(encoded(tokenizer) * 2)
    assert 0.1 < len(held) / 406 < 0.3
    assert not any(ids in train for ids in held)


@pytest.mark.parametrize(("count", "holdout", "held"), [(1, 0.99, 0), (2, 0.001, 1), (3, 0.99, 2)])
def test_a_tiny_corpus_keeps_something_on_each_side_if_it_can(count, holdout, held, tokenizer, tmp_path):
    cache = cached(written(tmp_path / "a.jsonl", TEXTS[:count]), tmp_path, tokenizer, holdout)
    assert (len(documents(cache)), len(documents(cache, True))) == (count - held, held)


def test_the_sample_is_bounded_and_from_the_whole_corpus(tmp_path):
    source = open_source(Source(str(written(tmp_path / "a.jsonl", [f"{i:05d}" for i in range(20_000)]))), Silent())
    numbers = np.array([piece.text for piece in sample_text([source], 5000, 0.0, Silent())], int)
    assert len(numbers) == 1000
    assert np.bincount(numbers // 5000).min() > 200


def test_the_unigram_loss_and_the_warnings(tokenizer, tmp_path):
    def corpus(texts):
        path = written(tmp_path / "a.jsonl", texts)
        return Corpus(DataConfig(train=(Source(str(path)),)), [cached(path, tmp_path, tokenizer)])

    counts = 1 + np.bincount(np.concatenate(encoded(tokenizer)), minlength=500)
    np.testing.assert_allclose(corpus(TEXTS).unigram_losses(500), -np.log(counts / counts.sum()), rtol=1e-6)
    assert not any("Warning" in note for note in corpus(TEXTS).notes(character_level=False))
    assert "fits this text badly" in corpus(["Совсем другой язык"]).notes(character_level=False)[-1]
    with pytest.raises(InputError, match=r"has no text \(.*2 empty"):
        corpus(["", None])


@pytest.mark.parametrize("file_format", ["array_record", "parquet"])
def test_tfds_by_folder_name_and_slice(file_format, tokenizer, tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)

    class Animals(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")
        BUILDER_CONFIGS = (tfds.core.BuilderConfig(name="farm"),)

        def _info(self):
            features = tfds.features.FeaturesDict({"title": tfds.features.Text(), "text": tfds.features.Text()})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return ((i, {"title": "A title", "text": text}) for i, text in enumerate(TEXTS))

    builder = Animals(data_dir=tmp_path / "tfds", file_format=file_format)
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3))
    assert documents(cached(builder.data_dir, tmp_path, tokenizer)) == encoded(tokenizer)
    sliced = cached(f"tfds:{builder.data_dir}@train[10:110]", tmp_path, tokenizer)
    assert documents(sliced) == encoded(tokenizer, TEXTS[10:110])
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    assert documents(cached("tfds:animals/farm@train[:5]", tmp_path, tokenizer)) == encoded(tokenizer, TEXTS[:5])
    with pytest.raises(InputError, match="test"):
        cached(f"tfds:{builder.data_dir}@test", tmp_path, tokenizer)
    info = Path(builder.data_dir) / "dataset_info.json"
    info.write_text(info.read_text().replace(f'"{file_format}"', '"tfrecord"'))
    monkeypatch.setattr("jax_mlm.data.sources.tfds.has_tensorflow", lambda: False)
    with pytest.raises(InputError, match="`tfrecord` extra"):
        cached(builder.data_dir, tmp_path, tokenizer)


def test_the_builtin_text_is_real_and_distinct():
    texts = list(python_documents())
    assert sum(map(len, texts)) > 1_200_000
    assert len(set(texts)) == len(texts)
    assert any(text.startswith("JSON (JavaScript Object Notation)") for text in texts)
