"""Released weights on real sentences, in float32. `-s` prints the largest differences."""

import copy

import jax
import numpy as np
import pytest
import sentence_transformers as st
import torch
import transformers as hf

from jax_mlm import load
from jax_mlm.cli.main import main
from jax_mlm.config.request import read_request
from jax_mlm.data.pipeline.rows import assemble
from jax_mlm.data.sources.builtin import python_documents
from jax_mlm.text.batch import fold, row_keys
from jax_mlm.training.step import EVALUATION_SEED
from jax_mlm.training.train import train_request
from jax_mlm.utils.progress import Silent

TINY = "google/bert_uncased_L-2_H-128_A-2"
SENTENCES = [
    "The capital of France is Paris.",
    "Zoë's café opened in 1998, and it hasn't closed since!",
    "  Water boils at a lower temperature on a mountain than it does beside the sea. ",
    "你好",
]
base = pytest.mark.base


@pytest.fixture(scope="module")
def long_text():
    return max(python_documents(), key=len)


def assert_near(name, found, expected):
    difference = np.abs(np.asarray(found) - np.asarray(expected)).max()
    print(f"\n{name}: {difference:.1e}")
    assert difference < 1e-3


def assert_near_or_as_exact(name, found, theirs, compute):
    """Within 1e-3 at each position, bar a few at which float32 itself cannot do that.

    ModernBERT-base has such positions: there, transformers in float32 is as far from itself in float64.
    """
    expected = compute(theirs).numpy()
    differences = np.abs(np.asarray(found) - expected).max(-1).ravel()
    print(
        f"\n{name}: {differences.max():.1e} (median {np.median(differences):.1e}, {(differences >= 1e-3).sum()} over)"
    )
    if differences.max() >= 1e-3:
        exact = compute(copy.deepcopy(theirs).double()).numpy()
        ours = np.abs(np.asarray(found) - exact).max()
        own = np.abs(expected - exact).max()
        print(f"{name}, from float64: {ours:.1e} here, {own:.1e} there")
        assert (differences >= 1e-3).sum() <= 3 and ours < max(1e-3, 3 * own)


@pytest.mark.parametrize(
    "name",
    [
        TINY,
        *(
            pytest.param(n, marks=base)
            for n in (
                "google-bert/bert-base-uncased",
                "FacebookAI/roberta-base",
                "answerdotai/ModernBERT-base",
                "distilbert/distilbert-base-uncased",
            )
        ),
    ],
)
@torch.no_grad()
def test_masked_models(name, long_text):
    ours = load(name)
    theirs = hf.AutoModelForMaskedLM.from_pretrained(name)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    texts = [tokenizer(text).input_ids for text in SENTENCES]
    assert texts == [ours.tokenizer.encode(text).ids for text in SENTENCES]
    logits = jax.jit(lambda module, *inputs: module.logits(module(*inputs))[0])
    packed = logits(ours.module, np.concatenate(texts)[None], np.repeat(1 + np.arange(4), list(map(len, texts)))[None])
    assert_near_or_as_exact(
        f"{name}, packed against separate",
        packed,
        theirs,
        lambda model: torch.cat([model(torch.tensor([ids])).logits[0] for ids in texts]),
    )

    ids = tokenizer(long_text, truncation=True, max_length=min(1024, ours.max_length), return_tensors="pt").input_ids
    assert ids.shape[1] in (512, 1024)
    hidden = jax.jit(lambda module, ids: module(ids))(ours.module, ids.numpy())
    assert_near_or_as_exact(
        f"{name}, hidden states at {ids.shape[1]}", hidden, theirs, lambda model: model.base_model(ids)[0]
    )

    expected = hf.pipeline("fill-mask", theirs, tokenizer=tokenizer)(
        f"The capital of France is {tokenizer.mask_token}."
    )
    [found] = ours.fill("The capital of France is [MASK].")
    assert [(c.token_id, c.token) for c in found] == [(c["token"], c["token_str"].strip()) for c in expected]
    assert_near(f"{name}, probabilities", [c.score for c in found], [c["score"] for c in expected])


@base
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
@torch.no_grad()
def test_t5(name, long_text):
    ours = load(name)
    theirs = hf.T5ForConditionalGeneration.from_pretrained(name)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    prompts = [
        *(f"translate English to German: {text.strip()}" for text in SENTENCES[:3]),
        f"summarize: {long_text[:900].strip()}",
    ]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    generated = theirs.generate(**inputs, max_new_tokens=40, do_sample=False, num_beams=1)
    written = [[token for token in row if token not in (0, 1)] for row in generated.tolist()]  # "<unk>" stays.
    assert ours.generate(prompts, 40) == [text.strip() for text in tokenizer.batch_decode(written)]
    logits = jax.jit(lambda model, ids, real, previous: model.logits(model.decode(model(ids, real), real, previous)))
    found = logits(ours.module, inputs.input_ids.numpy(), inputs.attention_mask.numpy(), generated.numpy())
    assert_near(f"{name}, logits", found, theirs(**inputs, decoder_input_ids=generated).logits)

    gapped = tokenizer("The <extra_id_0> walks in the park.", return_tensors="pt")
    first = theirs(**gapped, decoder_input_ids=torch.tensor([[0, gapped.input_ids[0, 1]]])).logits[0, 1].topk(3).indices
    assert [c.token_id for c in ours.fill("The <extra_id_0> walks in the park.", 3)[0]] == first.tolist()


@base
def test_a_released_classifier():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    expected = [
        {x["label"]: x["score"] for x in own}
        for own in hf.pipeline(model=name, task="text-classification", top_k=None)(SENTENCES)
    ]
    found = [prediction.probabilities for prediction in load(name).predict(SENTENCES)]
    assert_near(name, *([own["POSITIVE"] for own in side] for side in (found, expected)))


@base
def test_a_released_tagger_gives_the_pipelines_entities():
    name = "dslim/bert-base-NER"
    texts = [*SENTENCES, "Dr. Wolfgang O'Neill («Siemens») flew to New York, then to São Paulo."]
    expected = hf.pipeline("ner", name, aggregation_strategy="first")(texts)
    found = [[(x.start, x.end, x.label) for x in own] for own in load(name).entities(texts)]
    assert found == [[(x["start"], x["end"], x["entity_group"]) for x in own] for own in expected]


@pytest.mark.parametrize("model", ["all-MiniLM-L6-v2", pytest.param("all-mpnet-base-v2", marks=base)])
def test_embeddings_and_their_export(model, long_text, tmp_path):
    name = f"sentence-transformers/{model}"
    texts = [*SENTENCES, "", long_text]
    with pytest.warns(UserWarning, match="cut off at"):
        found = load(name).embed(texts)
    assert_near(name, found, st.SentenceTransformer(name).encode(texts))
    assert main(["export", name, str(tmp_path)]) == 0
    assert_near(f"{name}, exported", found, st.SentenceTransformer(str(tmp_path)).encode(texts))


def test_reranking(long_text, capsys):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    query = "why does water boil sooner up high"
    texts = [*SENTENCES, long_text]
    expected = st.CrossEncoder(name).predict([(query, text) for text in texts], activation_fn=torch.nn.Identity())
    with pytest.warns(UserWarning, match="cut off at 512"):
        ranked = load(name).rerank(query, texts)
    assert ranked[0].index == 2
    assert main(["rerank", name, query, *SENTENCES, "--top-k", "1"]) == 0 and "Water boils" in capsys.readouterr().out
    assert_near(name, [item.score for item in ranked], expected[[item.index for item in ranked]])


@torch.no_grad()
def test_continuing_starts_from_transformers_loss_and_lowers_it(tmp_path, request):
    overrides = {"init_from": TINY, "run_dir": tmp_path, "data.length": 128, "train.steps": 40, "evaluation.rows": 64}
    overrides |= {"train.batch_size": 8, "evaluation.every": 40, "compute.dtype": "float32"}
    overrides |= {"data.train": request.config.getoption("--corpus") or "builtin:python-docs"}
    lines = []
    run, job = train_request(read_request(None, overrides), Silent(), lines.append)
    rows = job.corpus.validation_rows(job.objective.layout)
    batch = assemble(rows, np.arange(min(64, rows.per_epoch)))
    keys = fold(row_keys(jax.random.key(EVALUATION_SEED), batch["index"]), 0)
    inputs = jax.device_get(job.objective.prepare(keys, batch, None)[0])
    labels = np.full((len(keys), 129), -100)
    np.put_along_axis(labels, inputs["keep"], inputs["text_labels"], 1)  # Unused slots land in the spare column.
    theirs = hf.AutoModelForMaskedLM.from_pretrained(TINY)
    total = 0.0
    for tokens, segments, wanted in zip(inputs["tokens"], inputs["segments"], labels[:, :128], strict=True):
        for piece in (segments == n for n in set(segments) - {0}):
            logits = theirs(torch.tensor(tokens[piece]).long()[None]).logits[0]
            total += torch.nn.functional.cross_entropy(logits, torch.tensor(wanted[piece]), reduction="sum").item()
    print(
        f"\nheld-out loss: {lines[0]['loss']:.5f} here, {total / (labels >= 0).sum():.5f} there, "
        f"then {run.metrics['loss']:.5f}"
    )
    assert lines[0]["loss"] == pytest.approx(total / (labels >= 0).sum(), abs=1e-4)
    assert run.metrics["loss"] < lines[0]["loss"]
