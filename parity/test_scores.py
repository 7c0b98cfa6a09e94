"""Pseudo-log-likelihoods, and the released ESM-2, beside transformers. `-s` prints the largest differences."""

import jax
import numpy as np
import pytest
import torch
import transformers as hf

from helpers import ROOT
from jax_mlm import load, masked_cross_entropy
from jax_mlm.hub.families.base import FAMILIES
from jax_mlm.hub.weights import export_weights
from jax_mlm.models import Execution

ESM = "facebook/esm2_t6_8M_UR50D"
TEXTS = ["The souvenirs haven't embarrassed Zoë.", "Who should Derek hug after photosynthesising?"]
SEQUENCES = ["HPETLVKVKDAEDQLGARVGYIELDLNSGKILESFRPEERFPMMSTFKVLLCGAVLSRVDAGQEQLGRRIHYSQNDLVEY" * 3, "MKTAYIAKQRX"]


def assert_near(name, found, expected, tolerance=1e-4):
    difference = np.abs(np.asarray(found) - np.asarray(expected)).max()
    print(f"\n{name}: {difference:.1e}")
    assert difference < tolerance


@pytest.mark.parametrize(
    "name",
    [
        "google/bert_uncased_L-2_H-128_A-2",
        pytest.param("FacebookAI/roberta-base", marks=pytest.mark.base),
        pytest.param("answerdotai/ModernBERT-base", marks=pytest.mark.base),
    ],
)
def test_scores_and_targets_match_plain_transformers(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from score import plain_loop

    ours = load(name)
    theirs = hf.AutoModelForMaskedLM.from_pretrained(name)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    expected = [plain_loop(theirs, tokenizer, text) for text in TEXTS]
    assert_near(name, [scored.log_likelihood for scored in ours.score(TEXTS)], expected, 1e-3)

    text = f"The keys to the cabinet {tokenizer.mask_token} here."
    expected = hf.pipeline("fill-mask", theirs, tokenizer=tokenizer)(text, targets=[" is", " are"])
    [found] = ours.fill(text, targets=["is", "are"])
    assert [one.token_id for one in found] == [one["token"] for one in expected]
    assert_near(f"{name}, targets", [one.score for one in found], [one["score"] for one in expected])


@pytest.fixture(scope="module")
def esm():
    return load(ESM), hf.AutoModelForMaskedLM.from_pretrained(ESM), hf.AutoTokenizer.from_pretrained(ESM)


def test_esms_tokenizer_matches(esm):
    ours, _, tokenizer = esm
    for text in [*SEQUENCES, "M K <mask>T\nA", "MKjjT*J A-.", ""]:
        assert ours.tokenizer.encode(text).ids == tokenizer(text).input_ids
    assert ours.tokenizer.encode("MK", "T").ids == tokenizer("MK", "T").input_ids


def test_esms_packed_logits_and_gradients_match_separate_ones(esm):
    """The two sequences have different shares of masks, which token dropout must count for each."""
    ours, theirs, tokenizer = esm
    originals = [np.array(tokenizer(sequence).input_ids) for sequence in SEQUENCES]
    hidden = [np.arange(len(ids)) % every == 1 for ids, every in zip(originals, (7, 3), strict=True)]
    inputs = [np.where(own, tokenizer.mask_token_id, ids) for own, ids in zip(hidden, originals, strict=True)]
    labels = np.where(np.concatenate(hidden), np.concatenate(originals), -100)
    expected = torch.cat([theirs(torch.tensor(ids[None])).logits[0] for ids in inputs])
    torch.nn.functional.cross_entropy(expected, torch.tensor(labels)).backward()

    tokens = np.concatenate([*inputs, [tokenizer.pad_token_id] * 5])[None]
    segments = np.repeat([1, 2, 0], [*map(len, inputs), 5])[None]
    model = ours.pretrained

    def loss(params):
        module = model.model_def(Execution()).bind(params)
        logits = module.logits(module(tokens, segments))[0, :-5]
        return masked_cross_entropy(logits, labels), logits

    gradients, logits = jax.jit(jax.grad(loss, has_aux=True))(model.params)
    assert_near("ESM-2, logits", logits, expected.detach())
    found = export_weights(FAMILIES[model.family], model.config, model.heads, gradients)
    parameters = dict(theirs.named_parameters())
    expected_gradients = np.concatenate([parameters[name].grad.ravel() for name in found])
    assert_near("ESM-2, gradients", np.concatenate([own.ravel() for own in found.values()]), expected_gradients)


@torch.no_grad()
def test_esms_export_gives_the_same_logits_there_and_here(esm, tmp_path):
    ours, theirs, tokenizer = esm
    ours.export(tmp_path)
    exported, report = hf.AutoModelForMaskedLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()), report
    texts = [sequence.replace("K", "<mask>", 1) for sequence in SEQUENCES]
    expected = theirs(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    for cls in (hf.AutoTokenizer, hf.EsmTokenizer):
        inputs = cls.from_pretrained(tmp_path)(texts, padding=True, return_tensors="pt")
        assert_near("ESM-2, exported", exported(**inputs).logits, expected)
    again = load(tmp_path).pretrained
    assert again.config == ours.pretrained.config and again.tokenizer.vocabulary == ours.pretrained.tokenizer.vocabulary
    # Masking the second residue of the second sequence is the pass for its mutations.
    by_id = expected[1, 2].numpy()
    assert ours.score_mutations(SEQUENCES[1], "K2R") == pytest.approx(
        by_id[tokenizer.token_to_id("R")] - by_id[tokenizer.token_to_id("K")], abs=1e-4
    )
