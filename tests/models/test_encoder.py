from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import BERT, MODERN, ROBERTA, VOCABULARY, assert_close, objective_of, random_params
from jax_mlm import InputError, masked_cross_entropy
from jax_mlm.models import projection
from jax_mlm.models.attention import dense_attention
from jax_mlm.models.config import Execution
from jax_mlm.models.encoder import Heads
from jax_mlm.models.layers import _standardised
from jax_mlm.models.model_def import ModelDef
from jax_mlm.models.pretrained import model_def_of
from jax_mlm.text.batch import segment_positions

TOKENS = np.random.default_rng(0).integers(4, 20, (1, 600), np.int32)
FAMILIES = pytest.mark.parametrize("config", [MODERN, BERT, ROBERTA], ids=["modern", "bert", "roberta"])


def built(config, **execution):
    model_def = model_def_of(config, Heads(tokens=True), Execution(**execution))
    return model_def, jax.tree.map(jnp.asarray, random_params(model_def))


def forward(config):
    model_def, params = built(config)
    return jax.jit(lambda *args, **options: model_def.bind(params)(*args, **options))


@FAMILIES
def test_packed_equals_separate_and_neighbours_do_not_matter(config):
    model = forward(config)
    tokens = TOKENS[:, :16]
    segments = np.array([[1] * 7 + [2] * 7 + [0] * 2])
    packed = model(tokens, segments)
    assert_close(packed[:, :14], np.concatenate([model(tokens[:, :7]), model(tokens[:, 7:14])], 1))
    np.testing.assert_array_equal(model(np.where(segments == 2, tokens, 5), segments)[:, 7:14], packed[:, 7:14])


def test_robertas_positions_restart_after_the_padding_id():
    segments = jnp.array([[1, 1, 1, 2, 2]])
    assert (segment_positions(segments) + ROBERTA.position_offset).tolist() == [[2, 3, 4, 2, 3]]
    model_def, params = built(ROBERTA)
    gradient = jax.jit(jax.grad(lambda p: jnp.sin(model_def.bind(p)(TOKENS[:, :5], segments)).sum()))(params)
    assert np.flatnonzero(gradient["embeddings.positions"].any(-1)).tolist() == [2, 3, 4]


def test_lengths_and_ids_past_the_tables_are_errors():
    model_def, params = built(ROBERTA)
    with pytest.raises(InputError, match="past the model's 256 positions"):
        model_def.bind(params)(TOKENS[:, :257])
    with pytest.raises(InputError, match="outside the vocabulary of 24"):
        model_def.bind(params)(np.array([[5, 24]]))
    assert np.isnan(forward(ROBERTA)(np.array([[5, 24]]))).all()  # Under jit, where nothing can be raised.


@pytest.mark.parametrize(
    ("config", "length"), [(MODERN, 16), (BERT, 16), (MODERN, 600), (replace(MODERN, window=None), 600)]
)
def test_the_last_layers_shortcut_is_exact(config, length):
    model = forward(config)
    keep = np.array([[1, 7, 15]])
    assert_close(model(TOKENS[:, :length], keep=keep), model(TOKENS[:, :length])[:, keep[0]])


def test_a_later_token_never_changes_an_earlier_causal_output():
    model = forward(replace(MODERN, causal=True))
    tokens = TOKENS[:, :96]
    for place in (1, 40, 95):
        changed = (model(tokens) != model(np.where(np.arange(96) == place, 3, tokens))).any((0, 2))
        assert changed[place] and not changed[:place].any()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_padding_under_a_window_stays_finite(dtype):
    model_def, params = built(replace(MODERN, window=128), dtype=dtype)
    segments = np.zeros((2, 256), np.int32)
    segments[0, :3] = 1

    def loss(params):
        model = model_def.bind(params)
        hidden = model(TOKENS[:, :256] * segments, segments)
        return model.projection().score(model.token_head(hidden), jnp.where(segments > 0, 5, -100)).total, hidden

    result = jax.jit(jax.value_and_grad(loss, has_aux=True))(params)
    assert all(x.dtype == jnp.float32 and np.isfinite(x).all() for x in jax.tree.leaves(result))


@pytest.mark.parametrize(
    "config",
    [replace(MODERN, layers=5, global_every=2), replace(BERT, layers=3, dropout=0.2, attention_dropout=0.2)],
    ids=["modern", "bert"],
)
@pytest.mark.long
def test_scan_and_remat_change_neither_names_nor_gradients(config):
    def gradient(**execution):
        model_def, params = built(config, **execution)
        options = {"keys": jax.random.split(jax.random.key(0), 1), "keep": np.array([[2, 5]])}
        traced = jax.jit(jax.grad(lambda p: jnp.sin(model_def.bind(p)(TOKENS[:, :8], **options)).sum())).trace(params)
        assert (" scan[" in str(traced.jaxpr)) == bool(execution)
        return traced.lower().compile()(params)

    assert_close(gradient(scan=True, remat=True), gradient(), 1e-4)


@FAMILIES
@pytest.mark.parametrize(("stream", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.05)])
@pytest.mark.long
def test_joined_products_and_a_narrow_stream_give_the_plain_gradient(config, stream, tolerance):
    def gradient(**execution):
        model_def, params = built(config, **execution)
        found = jax.jit(jax.grad(lambda p: jnp.sin(model_def.bind(p)(TOKENS[:, :32])).sum()))(params)
        return np.concatenate([x.ravel() for x in found.values()])

    plain = gradient()
    assert np.linalg.norm(gradient(join_products=True, stream=stream) - plain) < tolerance * np.linalg.norm(plain)


def test_a_confident_models_gradient_keeps_its_digits_in_bfloat16():
    rng = np.random.default_rng(0)
    table = jnp.asarray(rng.normal(size=(128, 64)), jnp.bfloat16).astype("f")
    labels = rng.integers(0, 128, 256)
    features = (0.2 * table[labels]).astype(jnp.bfloat16).astype("f")

    def gradients(dtype):
        def loss(table, bias):
            return projection.Projection(table, bias, 128, dtype).score(features, labels).total

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(table, jnp.zeros(128))

    (total, exact) = gradients(jnp.float32)
    (_, narrow) = gradients(jnp.bfloat16)
    assert total / 256 < 0.05
    assert all(np.linalg.norm(a - b) < 0.005 * np.linalg.norm(b) for a, b in zip(narrow, exact, strict=True))


@pytest.mark.parametrize("chunk", [16, 2048])
def test_the_chunked_loss_is_the_plain_one(chunk, monkeypatch):
    monkeypatch.setattr(projection, "CHUNK", chunk)
    rng = np.random.default_rng(0)
    arrays = [jnp.asarray(rng.normal(size=shape), "f") for shape in ((3, 15, 8), (128, 8), (128,))]
    labels = np.where(rng.random((3, 15)) < 0.7, rng.integers(0, 100, (3, 15)), -100)

    def plain(x, table, bias):
        logits = (x @ table.T + bias)[..., :100]
        losses = masked_cross_entropy(logits, labels, reduction="none")
        return 3 * losses.sum(), (losses, logits.argmax(-1) == labels)

    def chunked(x, table, bias):
        total, *each = projection.Projection(table, bias, 100, jnp.float32).score(x, labels)
        return 3 * total, tuple(each)

    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1, 2), has_aux=True))(*arrays) for f in (chunked, plain))
    assert_close(found, expected, 2e-5)
    assert_close(jax.jit(chunked)(*arrays), expected[0])


@pytest.mark.parametrize("centre", [True, False])
def test_the_norms_own_derivatives_are_the_plain_ones(centre):
    def plain(x):
        x -= centre * x.mean(-1, keepdims=True)
        return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 0.1)

    def derivatives(norm):
        first = jax.grad(lambda x: jnp.sin(norm(x)).sum())
        return jax.jit(lambda x: (first(x), jax.jacrev(first)(x)))(np.random.default_rng(0).normal(1, size=(2, 5)))

    assert_close(derivatives(lambda x: _standardised(x, centre, 0.1)[0]), derivatives(plain))


@pytest.mark.parametrize(("kind", "offsets"), [("masked", [-1, 1]), ("next_token", [-1, -1]), ("electra", [-1, 1, -1])])
def test_a_local_start_aims_each_head_at_a_neighbour_and_spares_given_weights(kind, offsets):
    objective = objective_of(kind, init="local", width=64, layers=1)
    if kind == "electra":  # Its generator, with one head, reads the embeddings through a projection.
        objective = type(objective)(replace(objective.config, generator_width=32), objective.model, VOCABULARY, 16)
    seen = []
    given = {"encoder.layers.0.attention.query.kernel": jnp.ones((64, 64))}

    def spy(q, k, v, mask):
        places = jnp.broadcast_to(jnp.eye(32)[None, :, None], v.shape)
        seen.append(dense_attention(q, k, places, mask)[0, 8:24].argmax(-1) - jnp.arange(8, 24)[:, None])
        return v

    model_def = ModelDef(objective.build, objective.model, Execution(attention=spy))

    @jax.jit
    def run(key, tokens, segments):
        model = model_def.bind(model_def.init(key))
        for stack in [model.encoder, *([model.generator] if kind == "electra" else [])]:
            stack(model.embeddings(tokens, segments), segments)
        return jnp.concatenate(seen, 1), {name: model_def.init(key, given)[name] for name in given}

    found, kept = run(jax.random.key(0), TOKENS[:, :32], np.ones((1, 32), np.int32))
    assert np.median(found, 0).tolist() == offsets
    assert_close(kept, given, 0)
