import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy import special

from helpers import assert_close, logged, sentences, settings
from jax_mlm import InputError, load, train
from jax_mlm.cli.main import main
from jax_mlm.hub.exporting import export_model
from jax_mlm.inference.load import read_model
from jax_mlm.inference.runner import InferenceRunner
from jax_mlm.kernels import choice as kernels
from jax_mlm.models.pretrained import Pooling
from jax_mlm.utils.progress import Silent
from jax_mlm.utils.storage import as_path


@pytest.fixture(scope="module")
def model(finished):
    return load(finished)


def alone(model, text):
    """The hidden states of one text, with no packing or padding."""
    return np.asarray(jax.jit(lambda ids: model.module(ids))(np.array([model.tokenizer.encode(text).ids])))[0]


def test_fill_gives_the_modules_probabilities(model):
    text = "The [MASK] purrs in the [MASK]."
    places = np.flatnonzero(np.array(model.tokenizer.encode(text).tokens) == " [MASK]")
    probs = special.softmax(model.module.logits(alone(model, text)[places]), -1)
    probs[:, 4:104] = 0  # Sentinels are never offered.
    for candidates, row in zip(model.fill(text, 3), probs, strict=True):
        assert [c.token_id for c in candidates] == np.argsort(-row)[:3].tolist()
        assert_close([c.score for c in candidates], list(np.sort(row)[::-1][:3]))
    with pytest.raises(InputError, match="nothing to fill"):
        model.fill("No gap.")


def test_fill_takes_a_list_and_names_the_text_at_fault(model, monkeypatch):
    monkeypatch.setattr("jax_mlm.inference.generate.FILL_MASKS", 3)
    texts = ["The [MASK] purrs in the [MASK].", "The dog [MASK].", "[MASK] owl hoots in the barn. The cat purrs."]
    for together, text in zip(model.fill(texts, 3), texts, strict=True):
        for found, alone in zip(together, model.fill(text, 3), strict=True):
            assert [c.token_id for c in found] == [c.token_id for c in alone]
            assert [c.score for c in found] == pytest.approx([c.score for c in alone], abs=1e-5)
    assert model.fill([]) == []
    with pytest.raises(InputError, match="text 1 has nothing to fill"):
        model.fill([texts[0], "No gap."])


def test_packed_embeddings_equal_separate_ones_in_few_compilations(finished):
    model = load(finished)
    texts = ["", "cat", *sentences(400, seed=1)]
    vectors = model.embed(texts)
    assert_close(vectors[[0, 1, 2, 401]], np.stack([alone(model, texts[i]).mean(0) for i in (0, 1, 2, 401)]))
    assert_close(model.embed([*texts[::-3], "cat", texts[-1], "cat"]), vectors[[*range(401, -1, -3), 1, -1, 1]])
    assert model._runner._run._cache_size() <= 2
    assert model.embed([]).shape == (0, 16)


def test_cut_off_texts_are_counted(model):
    before = model.truncated
    with pytest.warns(UserWarning, match="1 of 2 texts were cut off at 64 tokens"):
        model.embed(["short", "very long " * 100])
    assert model.truncated == before + 1


def test_a_model_says_what_it_cannot_do(model):
    for call, message in (
        (lambda: model.rerank("a", ["b"]), "not a reranker"),
        (lambda: model.fill("caf\udce9 [MASK]"), "not valid Unicode"),
        (lambda: model.generate("a"), "no decoder"),
        (lambda: model.embed(["a", None]), "text 1 is NoneType"),
    ):
        with pytest.raises(InputError, match=message):
            call()


def test_continuing_starts_from_the_weights_and_then_needs_no_source(finished, corpus, tmp_path):
    assert main(["export", finished.folder, str(tmp_path / "source")]) == 0
    overrides = {
        key: value for key, value in settings(corpus, tmp_path / "run").items() if not key.startswith("model.")
    }
    overrides |= {
        "init_from": str(tmp_path / "source"),
        "train.microbatches": 1,
        "train.steps": 2,
        "model.max_positions": 99,
    }
    with pytest.raises(InputError, match=r"model\.width=32 does not fit init_from, which has 16"):
        train(None, overrides | {"model.width": 32})
    run = train(None, overrides)
    assert logged(run, "validation")[0] == pytest.approx(finished.metrics["loss"], abs=1e-5)
    shutil.rmtree(tmp_path / "source")
    assert train(None, overrides).step == 2
    assert load(run).embed(["cat"]).shape == (1, 16)


def test_continuing_keeps_the_length_limit_and_the_pooling(finished, corpus, tmp_path):
    source = replace(read_model(finished.folder, None, Silent()), max_length=100, pooling=Pooling("first", True))
    export_model(source, as_path(tmp_path / "source"))
    changes = {"init_from": tmp_path / "source", "optimizer__learning_rate": 0, "train__steps": 1, "data__holdout": 0}
    model = load(train("modern_tiny", settings(corpus, tmp_path / "run", **changes)))
    assert model.max_length == 100
    assert_close(model.embed(["The cat"]), load(tmp_path / "source").embed(["The cat"]))


@pytest.fixture
def batches(monkeypatch):
    """Each inference call's shape of tokens, and the devices that hold its result."""
    seen = []
    run = InferenceRunner.run

    def watched(runner, function, batch, *args, **options):
        result = run(runner, function, batch, *args, **options)
        seen.append((batch["tokens"].shape, len(result) // len(result.addressable_data(0))))
        return result

    monkeypatch.setattr(InferenceRunner, "run", watched)
    return seen


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.03)])
@pytest.mark.several_devices
def test_every_device_takes_a_share_and_the_vectors_are_the_plain_modules(finished, batches, dtype, tolerance):
    texts = sentences(60)
    plain = load(finished)
    vectors = load(finished, dtype=dtype).embed(texts)
    assert {devices for _, devices in batches} == {8}
    ids = np.array(plain.tokenizer.encode(texts[-1]).ids)
    assert_close(vectors[-1], plain.module(ids[None])[0].mean(0), tolerance)


@pytest.mark.several_devices
def test_one_short_query_runs_in_one_short_row_a_device(finished, batches):
    load(finished).embed("The cat purrs.")
    assert batches == [((8, 16), 8)]


def test_inference_uses_a_fused_kernel_that_passes_its_trial(finished, monkeypatch):
    expected = load(finished).embed(sentences(3))
    shapes = []

    def fused(q, k, v, mask):
        shapes.append(q.shape)
        return kernels.pallas_attention(q, k, v, mask, interpret=True)

    monkeypatch.setitem(kernels.KERNELS, "cpu", [kernels.Kernel("Pallas", fused)])
    monkeypatch.setattr(kernels, "kernel_seconds", lambda *args, **kwargs: 1.0)
    model = load(finished)
    assert_close(model.embed(sentences(3)), expected)
    monkeypatch.setattr("jax_mlm.inference.runner.FUSED_FROM_TOKENS", 1)
    with monkeypatch.context() as turned_off:
        turned_off.setenv("JAX_MLM_ATTENTION", "xla")
        load(finished).embed(sentences(3))
    assert not shapes
    assert_close(model.embed(sentences(3)), expected)
    assert shapes[-1] == (1, 64, 2, 8)
