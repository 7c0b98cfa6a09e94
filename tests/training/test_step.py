from dataclasses import replace

import chex
import jax
import numpy as np
import optax
import pytest

from helpers import MODERN, OBJECTIVES, VOCABULARY, assert_close, objective_of, random_params, rows_of, split
from jax_mlm import masked_cross_entropy
from jax_mlm.config.checking import validate
from jax_mlm.config.request import read_request
from jax_mlm.models.config import Execution
from jax_mlm.objectives.base import terms_of
from jax_mlm.objectives.pretraining.masked import MaskedConfig, MaskedObjective
from jax_mlm.optim.muon import orthogonalised
from jax_mlm.optim.optimizers import OptimizerConfig, Scheduled, TrainState, learning_rate, make_optimizer, scheduled
from jax_mlm.parallel.sharding import BatchPlacement, MeshConfig, make_mesh
from jax_mlm.text.batch import fold, row_keys
from jax_mlm.training.step import ROW_STREAM, TrainStep
from jax_mlm.training.validation import summarise


def train_step_of(objective, devices=1, fsdp=1, **optimizer):
    mesh = make_mesh(MeshConfig(fsdp), jax.devices()[:devices])
    return TrainStep(objective, Execution(), OptimizerConfig(**optimizer), mesh)


def at(step):
    return scheduled(OptimizerConfig(), step, 10)


def state_of(train_step):
    params = random_params(train_step.model_def)
    moments = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), train_step.abstract_state.optimizer)
    return jax.device_put(TrainState(params, moments), train_step.shardings)


def test_microbatches_with_1_9_and_0_targets_give_the_plain_gradient_and_update():
    objective = MaskedObjective(MaskedConfig(0.3), MODERN, VOCABULARY, 32)
    train_step, batch = (train_step_of(objective, eps=1e-3), rows_of([5, 32, 0], 32))
    keys = fold(row_keys(jax.random.fold_in(jax.random.key(7), ROW_STREAM), batch["index"]), 0)
    inputs, weights = objective.prepare(keys, batch, 0.0)
    assert weights["tokens"].sum(-1).tolist() == [1, 9, 0]
    labels = np.where((inputs["keep"][:, None, :] == np.arange(32)[:, None]).any(-1), batch["tokens"], -100)

    @jax.jit
    def plain(params):
        def loss(params):
            model = train_step.model_def.bind(params)
            return masked_cross_entropy(model.logits(model(inputs["tokens"], batch["segments"])), labels)

        decayed = {name: value.ndim > 1 for name, value in params.items()}
        adamw = optax.chain(
            optax.clip_by_global_norm(1), optax.adamw(0.01, 0.9, 0.98, 1e-3, weight_decay=0.01, mask=decayed)
        )
        value, grads = jax.value_and_grad(loss)(params)
        return value, grads, optax.apply_updates(params, adamw.update(grads, adamw.init(params), params)[0])

    state = state_of(train_step)
    loss, grads, updated = jax.device_get(plain(state.params))
    assert_close(jax.jit(train_step.gradients)(state.params, split(batch, 3), 7, 0.0, 3)[0], grads)
    after, totals = train_step.train(state, split(batch, 3), 7, Scheduled(0.01, 0.0), 3)
    assert_close((summarise(objective, totals)["loss"], after.params), (loss, updated))
    assert state.params["embeddings.tokens"].is_deleted()  # Donated.


@pytest.mark.parametrize("kind", OBJECTIVES)
@pytest.mark.several_devices
def test_one_device_agrees_with_microbatches_on_a_two_axis_mesh(kind):
    objective = objective_of(kind, dropout=0.1, attention_dropout=0.1)
    length, results = objective.layout.length, []
    for devices, fsdp, microbatches in ((1, 1, 1), (8, 4, 2)):
        # With no clipping, Adam's first moment after a step is the gradient itself, scaled.
        train_step = train_step_of(objective, devices, fsdp, clip_norm=None, kind="adamw")
        state, placement, losses = state_of(train_step), BatchPlacement(train_step.mesh, 16, microbatches), []
        for step in range(10):
            batch = rows_of([length, 3, 0, 9] * 2 + [length, 0] * 4, length, seed=step, first=16 * step)
            state, totals = train_step.train(
                state, placement.place(split(batch, microbatches)), 0, at(step), microbatches
            )
            totals = jax.device_get(totals)
            losses.append([totals[f"loss/{term}"] / totals[f"weight/{term}"] for term in terms_of(totals)])
            if step == 0:
                gradient = jax.tree.map(np.array, state.optimizer[0].mu)
        results.append((np.array(losses), gradient))
    assert_close(results[1][0], results[0][0], 2e-5)
    assert_close(results[1][1], results[0][1], 3e-6)


@pytest.mark.long
def test_lengths_rates_and_a_ramp_compile_once_and_a_bad_step_changes_nothing():
    objective = MaskedObjective(MaskedConfig(0.5, 0.1), replace(MODERN, layers=1), VOCABULARY, 16)
    objective.prepare = chex.assert_max_traces(objective.prepare, n=1)
    train_step = train_step_of(objective)
    state, placement = state_of(train_step), BatchPlacement(train_step.mesh, 2, 2)
    for step, (lengths, active, targets) in enumerate([([16, 0], 1, 7), ([9, 16], 2, 9), ([2, 2], 2, 0)]):
        state, totals = train_step.train(state, placement.place(split(rows_of(lengths, 16), 2)), 0, at(step), active)
        assert totals["finite"] and totals["weight/tokens"] == targets
    assert totals["grad_norm"] == totals["loss/tokens"] == 0
    before, batch = jax.tree.map(np.array, state), rows_of([16, 16], 16)
    batch["tokens"][:, 3:9] = 5000
    state, totals = train_step.train(state, placement.place(split(batch, 2)), 0, at(3), 2)
    assert not totals["finite"] and train_step.train._cache_size() == 1
    chex.assert_trees_all_equal(jax.device_get(state), before)


def test_masks_differ_between_rows_and_far_into_a_run():
    objective, batch = (objective_of("masked", 64), jax.tree.map(lambda x: np.repeat(x, 4, 0), rows_of([64], 64)))
    index = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], np.uint32)
    kept = objective.prepare(row_keys(jax.random.key(0), index), batch, 0.0)[0]["keep"]
    assert len(np.unique(kept, axis=0)) == 4


@pytest.mark.parametrize("name", ["bert_base", "modernbert_base"])
@pytest.mark.several_devices
def test_with_fsdp_over_8_each_device_holds_at_most_15_percent(name):
    model = validate(read_request(name, []).settings).model
    leaves = jax.tree.leaves(
        train_step_of(MaskedObjective(MaskedConfig(), model, VOCABULARY, 512), 8, 8).abstract_state
    )
    assert sum(np.prod(x.sharding.shard_shape(x.shape)) for x in leaves) / sum(x.size for x in leaves) < 0.13


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("linear", [0.1, 1, 1, 0.5, 1 / 90]),
        ("cosine", [0.1, 1, 1, 0.5, np.sin(np.pi / 180) ** 2]),
        ("wsd", [0.1, 1, 1, 1, 1 / 20]),
        ("wsd_sqrt", [0.1, 1, 1, 1, 1 - (19 / 20) ** 0.5]),
        ("rsqrt", [1, 1, (10 / 11) ** 0.5, (10 / 56) ** 0.5, 0.1**0.5]),
    ],
)
def test_schedules(schedule, expected):
    config = OptimizerConfig(learning_rate=1, schedule=schedule, warmup_share=0.1, decay_share=0.2)
    assert_close(learning_rate(config, np.array([0, 9, 10, 55, 99]), 100), np.array(expected))


def test_the_embedding_factor_is_a_learning_rate_for_the_token_table_alone():
    params = dict.fromkeys(["embeddings.tokens", "embeddings.positions"], np.full((2, 2), 3, np.float32))
    optimizers = [make_optimizer(OptimizerConfig(embedding_factor=x), (), "float32") for x in (1, 0.25)]
    plain, scaled = (optimizer.update(params, optimizer.init(params), params)[0] for optimizer in optimizers)
    assert_close(scaled, plain | {"embeddings.tokens": plain["embeddings.tokens"] / 4})


def test_the_query_key_factor_scales_their_steps_and_not_their_weight_decay():
    params = {f"layers.0.attention.{name}.kernel": np.ones((2, 2), np.float32) for name in ("query", "key", "value")}
    optimizer = make_optimizer(OptimizerConfig(query_key_factor=0.25, weight_decay=0.1), (), "float32")
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    assert [updates[name][0, 0] for name in params] == pytest.approx([0.35, 0.35, 1.1], abs=1e-4)


def test_muon_takes_the_hidden_matrices_as_optax_would_and_leaves_the_rest_to_adam():
    shapes = {"a.layers.0.up.kernel": (4, 6), "a.layers.1.up.kernel": (4, 6), "a.layers.0.down.kernel": (6, 4)}
    rng, hidden = np.random.default_rng(0), list(shapes)
    shapes |= {"embeddings.tokens": (8, 4), "a.layers.0.up.bias": (6,)}
    steps = [{name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()} for _ in range(3)]

    def last_update(optimizer, names):
        state = optimizer.init(params := {name: steps[0][name] for name in names})
        for grads in steps:
            update, state = jax.jit(optimizer.update)({name: grads[name] for name in names}, state, params)
        return update

    ours = last_update(
        make_optimizer(OptimizerConfig("muon", weight_decay=0, clip_norm=None), hidden, "float32"), shapes
    )
    # Optax corrects the momentum's bias, which turns the direction a little in the first steps.
    theirs = last_update(optax.contrib.muon(-1.0, consistent_rms=0.4), hidden)
    assert_close({name: ours.pop(name) for name in hidden}, theirs, 0.15)
    assert_close(ours, last_update(optax.scale_by_adam(0.9, 0.98, 1e-6), ours))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_muon_brings_singular_values_near_1(dtype):
    matrices = np.random.default_rng(0).normal(size=(2, 48, 32)).astype(np.float32)
    left, _, right = np.linalg.svd(matrices, full_matrices=False)
    assert_close(left.mT @ orthogonalised(matrices, dtype) @ right.mT, np.stack([np.eye(32)] * 2), 0.35)


def test_tracing_the_step_sets_no_attribute():
    step = TrainStep(objective_of("electra"), Execution(), OptimizerConfig(), make_mesh(MeshConfig()))
    before = [dict(vars(step)), dict(vars(step.objective))]
    batch = split(rows_of([16] * 8, 16), 1)
    step.train.trace(step.abstract_state, batch, 0, at(0), 1)
    step.evaluate.trace(step.abstract_state.params, batch, None)
    for attributes, owner in zip(before, (step, step.objective), strict=True):
        assert vars(owner).keys() == attributes.keys()
        assert all(value is attributes[name] for name, value in vars(owner).items())
