"""Exports in ONNX Runtime, at other batch sizes and lengths than the export itself checks."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

from helpers import BERT, MODERN, ROBERTA, T5, random_params, sentences, tokenizer_of
from jax_mlm import InputError, load
from jax_mlm.hub.families.base import FAMILIES
from jax_mlm.inference.export import export
from jax_mlm.models import Heads, Pooling, Pretrained, model_def_of

TOKENIZER = tokenizer_of(sentences(20), 384)
DEBERTA = replace(
    BERT, positions="disentangled", token_types=0, relative_buckets=8, relative_max_distance=12, convolution=3
)
ESM = replace(BERT, **FAMILIES["esm"].fixed, dropped_token=TOKENIZER.vocabulary.mask, rotary_float16=True)
CASES = {
    "bert": (replace(BERT, activation="gelu_tanh"), "first"),
    "roberta": (replace(ROBERTA, position_offset=1), None),
    "distilbert": (replace(BERT, token_types=0, norm_eps=1e-12), "normed_mean"),
    "electra": (replace(BERT, embedding_width=8, activation="silu"), "first"),
    "modernbert": (replace(MODERN, rotary_base=500.0), "mean"),
    "deberta-v2": (DEBERTA, None),
    "esm": (ESM, None),
}


def pretrained(family, config, heads, **extras):
    config = replace(config, vocab_size=384)
    return Pretrained(
        "model", config, heads, random_params(model_def_of(config, heads)), TOKENIZER, 200, family=family, **extras
    )


def run_onnx(folder, encodings):
    session = onnxruntime.InferenceSession(folder / "onnx/model.onnx")
    length = max(map(len, encodings))
    columns = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {}
    for name in (node.name for node in session.get_inputs()):
        rows = [getattr(encoding, columns[name]) for encoding in encodings]
        inputs[name] = np.array([row + [0] * (length - len(row)) for row in rows])
    return session.run(None, inputs)[0], inputs


@pytest.mark.parametrize("family", CASES)
def test_a_head_gives_the_models_logits(family, tmp_path):
    config, pooling = CASES[family]
    model = pretrained(family, config, Heads(classifier=FAMILIES[family].classifier(config, ("a", "b", "c"), pooling)))
    assert export(model, str(tmp_path), onnx=True).onnx_difference < 1e-4
    onnx.checker.check_model(tmp_path / "onnx/model.onnx", full_check=True)
    ours = load(tmp_path)
    mask = TOKENIZER.backend.id_to_token(TOKENIZER.vocabulary.mask)
    pairs = [(" ".join(sentences(n)), f"The {mask} cat") for n in (4, 1, 0, 2, 3)]
    logits, inputs = run_onnx(tmp_path, ours.tokenizer.encode_batch(pairs))
    if pooling:
        expected = np.log([list(found.probabilities.values()) for found in ours.predict(pairs)])
        np.testing.assert_allclose(logits - logits[:, :1], expected - expected[:, :1], atol=1e-4)
    else:
        expected = ours.module.classifier(ours.module(inputs["input_ids"], inputs["attention_mask"]))
        real = inputs["attention_mask"] > 0
        np.testing.assert_allclose(logits[real], np.asarray(expected)[real], atol=1e-4)


def test_a_head_that_answers_gives_start_and_end_logits(tmp_path):
    head = replace(FAMILIES["bert"].classifier(BERT, ("start", "end"), None), longest_answer=200)
    export(pretrained("bert", BERT, Heads(classifier=head)), str(tmp_path), onnx=True)
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    assert [output.name for output in session.get_outputs()] == ["start_logits", "end_logits"]
    ours = load(tmp_path)
    question, context = "Where?", "The cat purrs in the barn."
    encoding = ours.tokenizer.encode(question, context)
    [starts], [ends] = session.run(None, run_onnx(tmp_path, [encoding])[1])
    inside = [place for place, text in enumerate(encoding.sequence_ids) if text == 1]
    _, first, last = max((starts[a] + ends[b], a, b) for a in inside for b in inside if a <= b)
    expected = context[encoding.offsets[first][0] : encoding.offsets[last][1]]
    assert ours.answer(question, context).text == expected.strip()


def test_an_embedding_model_in_float32_and_in_int8(tmp_path, run_json):
    model = pretrained("bert", replace(BERT, width=64, mlp_width=64), Heads(), pooling=Pooling())
    export(model, str(tmp_path / "model"))
    ours = load(tmp_path / "model")
    text = sentences(1)[0]
    for name, flags, tolerance in (("float", [], 1e-4), ("int8", ["--int8"], 0.3)):
        exported = run_json("export", tmp_path / "model", tmp_path / name, "--onnx", *flags)
        assert 0 < exported["onnx_difference"] < 5 * tolerance
        states, _ = run_onnx(tmp_path / name, [ours.tokenizer.encode(text)])
        np.testing.assert_allclose(states[0].mean(0), ours.embed(text), atol=tolerance)
    sizes = [(tmp_path / name / "onnx/model.onnx").stat().st_size for name in ("float", "int8")]
    assert sizes[1] < 0.4 * sizes[0]
    assert "int8" in (tmp_path / "int8/README.md").read_text()


def test_what_has_no_onnx_form_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(InputError, match="has a decoder"):
        export(pretrained("t5", T5, Heads()), str(tmp_path), onnx=True)
    assert not list(tmp_path.iterdir())
