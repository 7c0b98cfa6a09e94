from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from helpers import (
    MASK,
    MODERN,
    OBJECTIVES,
    T5,
    VOCABULARY,
    assert_close,
    make_objective,
    objective_of,
    random_params,
    rows_of,
)
from jax_mlm import InputError
from jax_mlm.models import Projection
from jax_mlm.models.config import Execution
from jax_mlm.models.encoder import Heads
from jax_mlm.models.model_def import ModelDef
from jax_mlm.models.pretrained import Pretrained, model_def_of
from jax_mlm.objectives.pretraining.electra import AUC_BINS, ElectraConfig
from jax_mlm.objectives.pretraining.masked import MaskedConfig
from jax_mlm.objectives.pretraining.span_corruption import SpanCorruptionConfig

KEYS = jax.random.split(jax.random.key(0), 64)


def prepared(objective, batch, progress=0.0):
    return jax.device_get(jax.jit(objective.prepare)(KEYS[: len(batch["tokens"])], batch, progress))


@pytest.mark.parametrize(("kind", "count"), [("masked", 76), ("electra", 512), ("next_token", 510)])
def test_scored_positions_at_length_512(kind, count):
    config, model = OBJECTIVES[kind]
    objective = make_objective(type(config)(), model, VOCABULARY, 512)
    assert prepared(objective, rows_of([512], 512))[1][objective.scored_term or "tokens"].sum() == count


def test_the_rate_follows_its_schedule_and_every_corruption_is_scored():
    objective = make_objective(MaskedConfig(0.1, 0.5, mask_prob=1, random_prob=0), MODERN, VOCABULARY, 102)
    for progress, count in ((0.0, 10), (0.5, 30), (1.0, 50)):
        inputs, weights = prepared(objective, rows_of([102] * 4, 102), progress)
        assert weights["tokens"].sum(-1).tolist() == (inputs["tokens"] == MASK).sum(-1).tolist() == [count] * 4
    assert prepared(objective, rows_of([102], 102), None)[1]["tokens"].sum() == 15


@pytest.mark.parametrize(("whole_words", "mean_span", "run"), [(True, 1, 3), (False, 4, 4), (True, 2, 6)])
def test_words_and_spans_are_selected_together(whole_words, mean_span, run):
    config = MaskedConfig(0.1, mask_prob=1, random_prob=0, whole_words=whole_words, mean_span=mean_span)
    batch = rows_of([602] * 64, 602) | {"word_starts": np.tile(np.arange(602) % 3 == 1, (64, 1))}
    selected = prepared(make_objective(config, MODERN, VOCABULARY, 602), batch)[0]["tokens"][:, 1:-1] == MASK
    assert 0.09 < selected.mean() <= 0.1 and (whole_words or (selected.sum(-1) == 60).all())
    assert selected.sum() / (np.diff(selected.astype(int), prepend=0) == 1).sum() == pytest.approx(run / 0.9, rel=0.15)
    assert not whole_words or np.isin(selected.reshape(64, -1, 3).sum(-1), (0, 3)).all()


def test_next_token_targets_stay_inside_a_document():
    batch = {"tokens": np.array([[1, 7, 8, 2, 9, 10, 0, 0]]), "segments": np.array([[1, 1, 1, 1, 2, 2, 0, 0]])}
    assert prepared(objective_of("next_token", 8), batch)[0]["text_labels"].tolist() == [
        [7, 8, -100, -100, 10, -100, -100, -100]
    ]


@pytest.mark.parametrize("disentangled", [False, True])
def test_the_discriminators_loss_does_not_train_the_generator(disentangled):
    objective = make_objective(ElectraConfig(generator_width=8, disentangled=disentangled), MODERN, VOCABULARY, 16)
    model_def = ModelDef(objective.build, MODERN, Execution())
    (inputs, _) = prepared(objective, rows_of([16, 9], 16))
    params = jax.tree.map(jnp.asarray, random_params(model_def))
    gradient = jax.jit(jax.grad(lambda p: objective.losses(model_def.bind(p), inputs, KEYS[:2], True)[0]["replaced"]))
    reached = {name.partition(".")[0] for name, value in jax.device_get(gradient(params)).items() if value.any()}
    assert reached == {"encoder", "detector", "embedding_delta" if disentangled else "embeddings"}

    @jax.jit
    def joined_and_apart(params, tokens, segments, keep):
        pair = model_def.bind(params)
        loaded = objective.to_pretrained(objective.config, Pretrained("", MODERN, Heads(tokens=True), params, None, 16))
        big, small = (model_def_of(part.config, part.heads).bind(part.params) for part in (loaded, loaded.generator))
        proposals = pair.projection().logits(pair.propose(tokens, segments, keep, None))
        joined = pair.detect(tokens, segments, None), proposals
        return joined, (big.detector(big(tokens, segments)), small.logits(small(tokens, segments, keep=keep)))

    assert_close(*joined_and_apart(params, inputs["tokens"], inputs["segments"], inputs["keep"]))


class Fixed:
    """A generator that always proposes 4, and a discriminator with given logits."""

    def __init__(self, logits):
        self.logits = logits

    def propose(self, tokens, segments, keep, keys):
        return jnp.broadcast_to(100.0 * (jnp.arange(24) == 4), (*keep.shape, 24))

    def projection(self):
        return Projection(jnp.eye(24), None, 24, jnp.float32)

    def detect(self, tokens, segments, keys):
        return self.logits


@pytest.mark.parametrize("informed", [False, True])
def test_electras_metrics_match_their_definitions(informed):
    objective = objective_of("electra", 64)
    batch = rows_of([64, 40] * 16, 64)
    (inputs, weights) = prepared(objective, batch)
    real = batch["segments"] > 0
    replaced = (inputs["keep"][:, None, :] == np.arange(64)[:, None]).any(-1) & (batch["tokens"] != 4)
    logits = (
        np.random.default_rng(0).normal(size=real.shape) + 1.5 * replaced - 1 if informed else np.full(real.shape, -3.0)
    )
    losses, totals = jax.jit(lambda: objective.losses(Fixed(jnp.asarray(logits)), inputs, KEYS[:32], False))()
    totals = {f"sum/{name}": value for name, value in totals.items()}
    totals |= {f"loss/{t}": losses[t] for t in losses} | {f"weight/{t}": weights[t].sum() for t in losses}
    found = objective.metrics(jax.device_get(totals))
    said = (logits > 0) & real
    u = stats.mannwhitneyu(logits[replaced], logits[real & ~replaced]).statistic
    assert totals["sum/histogram"].shape == (2, AUC_BINS)
    assert found["auc"] == pytest.approx(u / replaced.sum() / (real & ~replaced).sum(), abs=1e-3)
    assert found["replaced_share"] == pytest.approx(replaced[real].mean())
    assert found["recall"] == pytest.approx(said[replaced].mean())
    assert found["precision"] == pytest.approx(replaced[said].mean() if informed else 0)


@pytest.mark.parametrize("kind", OBJECTIVES)
def test_counted_flops_are_close_to_the_compilers(kind):
    objective = objective_of(kind, 16, width=256, mlp_width=512, vocab_size=128, window=None)
    model_def = ModelDef(objective.build, objective.model, Execution())
    (inputs, _) = prepared(objective, rows_of([objective.layout.length], objective.layout.length))
    gradient = jax.grad(lambda p: sum(objective.losses(model_def.bind(p), inputs, KEYS[:1], True)[0].values()))
    assert objective.flops_per_row() == pytest.approx(
        jax.jit(gradient).lower(model_def.shapes).cost_analysis()["flops"], rel=0.05
    )


@pytest.mark.parametrize(
    ("config", "model", "changes", "message"),
    [
        (SpanCorruptionConfig(), T5, {}, "7 spans, but the tokenizer has 4 sentinels"),
        (SpanCorruptionConfig(), T5, {"eos": None}, "end-of-sequence"),
        (SpanCorruptionConfig(), MODERN, {}, "decoder_layers"),
        (MaskedConfig(), MODERN, {"mask": None}, r"\[MASK\]"),
        (MaskedConfig(), replace(MODERN, causal=True), {}, "causal=false"),
        (OBJECTIVES["next_token"][0], MODERN, {}, "causal=true"),
    ],
)
def test_what_cannot_work_is_refused_before_step_1(config, model, changes, message):
    with pytest.raises(InputError, match=message):
        make_objective(config, model, replace(VOCABULARY, **changes), 128)
