"""Small random models of each family: losses and gradients, and the way back out."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers as hf

from helpers import sentences, settings
from jax_mlm import load, replaced_token_loss, train
from jax_mlm.cli.main import main
from jax_mlm.hub.exporting import export_model
from jax_mlm.hub.families.base import FAMILIES
from jax_mlm.hub.importing import import_model
from jax_mlm.hub.weights import export_weights
from jax_mlm.inference.load import read_model
from jax_mlm.inference.model import Model
from jax_mlm.masking.gather import gather_labels
from jax_mlm.models import NORMED_MEAN, Heads
from jax_mlm.models.pretrained import model_def_of
from jax_mlm.utils.progress import Silent
from jax_mlm.utils.storage import as_path
from random_models import CASES, DEBERTA, DISTIL, ESM, MODERN, SIZES, reloaded, saved

RNG = np.random.default_rng(0)
REAL = np.arange(100) < np.array([[100], [37]])
TOKENS = RNG.integers(104, 400, (2, 100)) * REAL
LABELS = np.where(REAL & (RNG.random((2, 100)) < 0.2), RNG.integers(104, 400, (2, 100)), -100)
TARGETS = np.where(np.arange(50) < np.array([[20], [50]]), TOKENS[:1, :50], -100)


def their_outputs(model):
    labels = (
        TARGETS if model.config.is_encoder_decoder else LABELS >= 0 if "PreTraining" in type(model).__name__ else LABELS
    )
    return model(torch.tensor(TOKENS), attention_mask=torch.tensor(REAL).long(), labels=torch.tensor(labels).long())


def our_loss(pretrained, params):
    """As training computes it: the gathered last layer and the chunked projection."""
    model = model_def_of(pretrained.config, pretrained.heads).bind(params)
    if pretrained.config.decoder_layers:
        previous = np.pad(np.maximum(TARGETS, 0)[:, :-1], ((0, 0), (1, 0)))
        hidden = model.decode(model(TOKENS, REAL), REAL.astype(int), previous)
        return model.projection().score(hidden, TARGETS).total / (TARGETS >= 0).sum()
    if pretrained.heads.detector:
        return replaced_token_loss(model.detector(model(TOKENS, REAL)), LABELS >= 0, REAL)
    labels, keep = gather_labels(jnp.asarray(LABELS), 40)
    return (
        model.projection().score(model.token_head(model(TOKENS, REAL, keep=keep)), labels).total / (LABELS >= 0).sum()
    )


@pytest.mark.parametrize("case", CASES)
def test_the_loss_and_every_gradient_match(case, tmp_path):
    theirs = saved(*CASES[case], tmp_path / "theirs")
    ours = import_model(str(tmp_path / "theirs"))
    expected = their_outputs(theirs).loss
    expected.backward()
    loss, grads = jax.jit(jax.value_and_grad(lambda params: our_loss(ours, params)))(ours.params)
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    found = export_weights(FAMILIES[ours.family], ours.config, ours.heads, grads)
    parameters = dict(theirs.named_parameters(remove_duplicate=False))
    for name, parameter in list(parameters.items()):  # DeBERTa's newer head has other names for the same weights.
        older = "cls.predictions" if "head.bias" in name else "cls.predictions.transform"
        parameters[name.replace("lm_predictions.lm_head", older)] = parameter
    used = [parameter for name, parameter in theirs.named_parameters() if "contact_head" not in name]
    assert {id(parameters[name]) for name in found} == set(map(id, used))
    for name, gradient in found.items():
        np.testing.assert_allclose(gradient, parameters[name].grad.numpy(), atol=1e-5, rtol=1e-4, err_msg=name)
    export_model(ours, as_path(tmp_path / "back"))
    assert their_outputs(reloaded(type(theirs), tmp_path / "back")).loss.item() == pytest.approx(
        expected.item(), abs=1e-6
    )


@pytest.mark.parametrize("case", ["bert", "modernbert", "t5 1.0"])
def test_every_layers_states_match(case, tmp_path):
    theirs = saved(*CASES[case], tmp_path)
    encoder = theirs.encoder if theirs.config.is_encoder_decoder else theirs
    expected = torch.stack(encoder(torch.tensor(TOKENS[:1]), output_hidden_states=True).hidden_states)
    module = load(tmp_path).module
    found = jax.jit(lambda ids: module(ids, all_layers=True))(TOKENS[:1])
    np.testing.assert_allclose(found, expected.detach().numpy(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", ["camembert", "mpnet", "deberta v3", "deberta v2"])
def test_packed_texts_match_separate_ones(case, tmp_path):
    theirs = saved(*CASES[case], tmp_path)
    segments = np.repeat([[1, 2, 3, 0]], [70, 1, 20, 9], 1)
    module = load(tmp_path).module
    found = np.asarray(module.logits(module(TOKENS[:1], segments)))
    for own in (segments == number for number in (1, 2, 3)):
        expected = theirs(torch.tensor(TOKENS[:1][own][None])).logits[0].detach().numpy()
        np.testing.assert_allclose(found[own], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (hf.DistilBertForSequenceClassification, DISTIL),
        (hf.MPNetForSequenceClassification, SIZES),
        (hf.DebertaV2ForSequenceClassification, DEBERTA),
        (hf.BertForSequenceClassification, SIZES),
        (hf.RobertaForSequenceClassification, SIZES | {"pad_token_id": 0, "type_vocab_size": 1}),
        (hf.ElectraForSequenceClassification, SIZES),
        (hf.ModernBertForSequenceClassification, MODERN | {"classifier_pooling": "mean"}),
        (hf.EsmForSequenceClassification, ESM),
    ],
)
def test_each_familys_reranker_matches_and_exports(cls, options, tmp_path):
    saved(cls, options | {"num_labels": 1}, tmp_path / "theirs")
    assert main(["export", str(tmp_path / "theirs"), str(tmp_path / "back")]) == 0
    documents = sentences(5)
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "back")
    inputs = tokenizer(["The cat"] * 5, documents, padding=True, return_tensors="pt")
    expected = reloaded(cls, tmp_path / "back")(**inputs).logits[:, 0].detach().numpy()
    ranked = load(tmp_path / "theirs").rerank("The cat", documents)
    assert [item.index for item in ranked] == np.argsort(-expected).tolist()
    np.testing.assert_allclose([item.score for item in ranked], np.sort(expected)[::-1], atol=1e-4)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (hf.DistilBertForSequenceClassification, DISTIL),
        (hf.DebertaV2ForSequenceClassification, DEBERTA),
        (hf.BertForSequenceClassification, SIZES),
        (hf.RobertaForSequenceClassification, SIZES | {"pad_token_id": 0, "type_vocab_size": 1}),
        (hf.ElectraForSequenceClassification, SIZES),
    ],
)
def test_a_classifier_that_reads_the_mean_gives_the_same_probabilities_there(cls, options, tmp_path):
    saved(cls, options | {"num_labels": 3}, tmp_path / "first")
    first = import_model(str(tmp_path / "first"))
    head = dataclasses.replace(first.heads.classifier, pooling=NORMED_MEAN)
    ours = Model(dataclasses.replace(first, heads=Heads(classifier=head)), "float32")
    ours.export(tmp_path / "mean")
    texts = [*sentences(4), "Cat"]
    inputs = hf.AutoTokenizer.from_pretrained(tmp_path / "mean")(texts, padding=True, return_tensors="pt")
    expected = reloaded(cls, tmp_path / "mean")(**inputs).logits.softmax(-1).detach().numpy()
    np.testing.assert_allclose([list(x.probabilities.values()) for x in ours.predict(texts)], expected, atol=1e-5)
    again = import_model(str(tmp_path / "mean"))
    assert (again.config, again.heads.classifier.pooling) == (first.config, NORMED_MEAN)


SMALL_ELECTRA = {"model__embedding_width": 12, "objective__generator_width": 8, "objective__disentangled": True}
TRAINED = {
    "bert_tiny": ({}, "BertForMaskedLM"),
    "roberta_base": ({"model__position_offset": 2}, "RobertaForMaskedLM"),
    "modern_tiny": ({"model__layers": 2, "model__rotary_base": 500}, "ModernBertForMaskedLM"),
    "electra_small": (SMALL_ELECTRA, "ElectraForPreTraining"),
    "electra_tiny": ({"objective__generator_width": 8}, "ModernBertModel"),
    "deberta_v3_tiny": ({"objective__generator_width": 16}, "DebertaV2Model"),
    "t5_tiny": ({"model__decoder_layers": 1}, "T5ForConditionalGeneration"),
    "t5_base": ({"model__decoder_layers": 1}, "T5ForConditionalGeneration"),
}


def assert_same_outputs(ours, folder):
    theirs = reloaded(getattr(hf, json.loads((folder / "config.json").read_text())["architectures"][0]), folder)
    text = "The [MASK] barks in the garden, and the cat purrs."
    inputs = hf.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    ids = inputs.input_ids.numpy()
    model = model_def_of(ours.config, ours.heads).bind(jax.device_put(ours.params))
    assert ids[0].tolist() == ours.tokenizer.backend.encode(text).ids
    if ours.config.decoder_layers:
        inputs["decoder_input_ids"] = inputs.input_ids
        found = model.logits(model.decode(model(ids), np.ones_like(ids), ids))
    else:
        head = {"MaskedLM": "logits", "Training": "detector"}.get(type(theirs).__name__[-8:])
        found = getattr(model, head)(model(ids)) if head else model(ids)
    np.testing.assert_allclose(found, theirs(**inputs)[0].detach().numpy(), atol=1e-4)


@pytest.mark.parametrize("config", TRAINED)
def test_a_model_trained_here_gives_the_same_outputs_there(config, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(sentences(100)))
    changes, architecture = TRAINED[config]
    spec = {"train__steps": 3, "train__microbatches": 1, "optimizer__learning_rate": 0.02, "data__holdout": 0}
    run = train(config, settings(tmp_path / "text.txt", tmp_path / "run", **spec, **changes))
    assert main(["export", run.folder, str(tmp_path / "out")]) == 0
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == [architecture]
    ours = read_model(run.folder, None, Silent())
    assert_same_outputs(ours, tmp_path / "out")
    if config in ("electra_small", "deberta_v3_tiny"):
        assert_same_outputs(ours.generator, tmp_path / "out/generator")
    again = import_model(str(tmp_path / "out")).params
    assert {name.partition(".")[0] for name in ours.params.keys() - again.keys()} <= {"detector"}
    for name, value in again.items():  # Less the table's padding, and RoBERTa's unused first positions.
        rows = slice(420) if len(value) == 512 and "positions" not in name else slice(-len(value) + 1, None)
        np.testing.assert_array_equal(value[rows], ours.params[name][rows], err_msg=name)


def test_electra_continues_from_two_released_towers(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(sentences(100)))
    saved(hf.ElectraForPreTraining, SIZES | {"embedding_size": 16}, tmp_path / "big")
    saved(hf.ElectraForMaskedLM, SIZES | {"embedding_size": 16, "hidden_size": 8}, tmp_path / "small")
    sources = {"init_from": tmp_path / "big", "init_generator": tmp_path / "small"}
    still = {"data.train": tmp_path / "text.txt", "data.length": 32, "train.steps": 1, "optimizer.learning_rate": 0}
    assert (
        main(["export", train(None, {"run_dir": tmp_path / "run"} | sources | still).folder, str(tmp_path / "out")])
        == 0
    )
    for before, after in (("big", "out"), ("small", "out/generator")):
        before, after = (safetensors.numpy.load_file(tmp_path / name / "model.safetensors") for name in (before, after))
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), before, after)
