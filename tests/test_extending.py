"""The programs in examples/, and the public interface that they use."""

import os
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml
from flax import nnx

import jax_mlm
from helpers import (
    MODERN,
    ROOT,
    VOCABULARY,
    arguments,
    assert_close,
    assert_same_weights,
    logged,
    rows_of,
    settings,
    split,
    weights,
)
from jax_mlm import InputError, build_encoder, load, train
from jax_mlm.cli.main import main
from jax_mlm.config.checking import validate
from jax_mlm.config.request import read_request
from jax_mlm.models import ENCODERS, Execution, Heads
from jax_mlm.models.encoder import Encoder
from jax_mlm.models.layers import Builder
from jax_mlm.objectives import OBJECTIVES
from jax_mlm.optim.optimizers import OptimizerConfig, Scheduled
from jax_mlm.parallel.sharding import MeshConfig, make_mesh
from jax_mlm.training.step import TrainStep

BOTH = {"plugins": ["examples.objective", "examples.model"], "objective.kind": "shuffled", "objective.rate": 0.3}
BOTH |= {"model.encoder": "convolution", "model.radius": 1, "mesh.fsdp": 2, "evaluation.every": 10}


@pytest.fixture(autouse=True)
def only_the_built_in_ones_stay_registered():
    built_in = dict(OBJECTIVES)
    yield
    OBJECTIVES.clear(), OBJECTIVES.update(built_in), ENCODERS.clear()
    for name in BOTH["plugins"]:
        sys.modules.pop(name, None)


def run_example(name, words, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *words])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_each_example_is_short_and_uses_only_public_names():
    paths = sorted((ROOT / "examples").glob("*.py"))
    assert [path.stem for path in paths] == ["diffusion", "loop", "model", "objective"]
    for path in paths:
        assert len(path.read_text().splitlines()) < 80 and "\nfrom jax_mlm." not in path.read_text()


@pytest.mark.parametrize(("name", "output"), [("objective.py", "shape (16,)"), ("model.py", "Guesses: [")])
@pytest.mark.long
def test_the_examples_that_use_the_trainer_learn(name, output, corpus, tmp_path, monkeypatch, capsys):
    run_example(name, arguments(settings(corpus, tmp_path / "run", checkpoint__every=None)), monkeypatch)
    losses = logged(tmp_path / "run", "validation")
    assert losses[-1] < losses[0] - 0.03 and output in capsys.readouterr().out


@pytest.mark.long
def test_the_hand_written_loop_learns(monkeypatch, capsys):
    run_example("loop.py", ["12"], monkeypatch)
    first, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first - 1


@pytest.mark.several_devices
def test_plugins_are_sharded_resumed_evaluated_and_loaded_in_a_new_process(corpus, tmp_path, capsys):
    overrides = settings(corpus, tmp_path / "run") | BOTH
    assert main(["train", *arguments(overrides)]) == 0
    again = shutil.copytree(tmp_path / "run", tmp_path / "again")
    shutil.rmtree(again / "checkpoints/10")
    run = train(None, overrides | {"run_dir": again})
    assert_same_weights(run, tmp_path / "run")
    assert 0.5 < run.metrics["accuracy"] <= 1 and "unigram_loss" not in run.metrics

    model = load(run)
    assert_close(model.module.head.kernel[...], weights(run)["head.kernel"], 0)
    texts = ["The cat purrs.", "The dog barks in the barn."]
    assert_close(model.embed(texts)[0], model.module(np.array([model.tokenizer.encode(texts[0]).ids]))[0].mean(0))
    with pytest.raises(InputError, match="custom encoder 'convolution' has no Hugging Face equivalent"):
        model.export(tmp_path / "exported")
    with pytest.raises(InputError, match="radius is 1 there, not 2"):
        train(None, overrides | {"model.radius": 2})
    assert main(["report", run.folder, "--output", str(tmp_path / "report.html")]) == 0

    command = [sys.executable, "-m", "jax_mlm", "evaluate", run.folder, "--json"]
    command += [f"--plugin={name}" for name in BOTH["plugins"]]
    found = subprocess.run(command, cwd=ROOT, env=os.environ, capture_output=True, text=True)
    assert yaml.safe_load(found.stdout)["loss"] == pytest.approx(run.metrics["loss"], abs=1e-5), found.stderr


@pytest.mark.parametrize(
    ("file", "module"), [("run/mine.py", "run.mine"), ("mine.py", "mine"), ("run/__init__.py", "run.x")]
)
def test_opening_a_run_imports_only_what_the_caller_names(file, module, finished, tmp_path, monkeypatch, capsys):
    run = shutil.copytree(finished, tmp_path / "run")
    (tmp_path / file).write_text("raise SystemError")
    stored = yaml.safe_load((run / "config.yaml").read_text())
    (run / "config.yaml").write_text(yaml.safe_dump(stored | {"plugins": [module], "objective": {"kind": "mine"}}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for words in (["embed", "run", "A text"], ["evaluate", "run"], ["report", "run"], ["train", "init_from=run"]):
        assert main(words) == 2 and "--plugin MODULE" in capsys.readouterr().err
    with pytest.raises(SystemError):
        load("run", plugins=[module])
    with pytest.raises(SystemError):
        main(["embed", "run", "A text", "--plugin", module])
    sys.modules.pop("run", None)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("plugins=[absent]", "absent cannot be imported"),
        ("plugins=[examples/model.py]", "is not a module name"),
        ("objective.kind=shuffled", "name its module under plugins"),
        ("model.encoder=convolution", "nothing is registered as 'convolution'"),
        ("model.radius=3", "unknown key model.radius"),
    ],
)
def test_what_is_not_registered_is_named(override, message):
    with pytest.raises(InputError, match=message):
        validate(read_request(None, [override]).settings)


def test_a_built_in_objective_cannot_be_replaced():
    with pytest.raises(InputError, match="built-in"):
        jax_mlm.register_objective("masked")(type("Mine", (jax_mlm.Objective,), {}))


def traced_step(cls, model=MODERN):
    mesh = make_mesh(MeshConfig(), jax.devices()[:1])
    step = TrainStep(cls(cls.Config(), model, VOCABULARY, 16), Execution(), OptimizerConfig(), mesh)
    step.train.trace(step.abstract_state, split(rows_of([16, 9], 16), 1), 0, Scheduled(1e-3, 0.0), 1)


@pytest.mark.parametrize("state", [lambda rngs: nnx.BatchNorm(16, rngs=rngs), lambda rngs: jnp.arange(16) * 1.0])
def test_state_that_is_not_a_parameter_is_refused(state):
    @jax_mlm.register_encoder("stateful")
    class Stateful(nnx.Module):
        def __init__(self, config, rngs):
            self.state = state(rngs)

    with pytest.raises(InputError, match=r"\.state(\.mean)? is not a float32 nnx\.Param"):
        traced_step(OBJECTIVES["masked"], replace(MODERN, encoder="stateful"))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"coefficients": {"typo": 2.0}}, "coefficients may name only"),
        ({"prepare": lambda _, keys, batch, progress: (batch, dict.fromkeys("ab", batch["tokens"]))}, "scored_term"),
        ({"prepare": lambda _, keys, batch, progress: ({"rate": 0.1}, {"a": batch["tokens"]})}, r"\[rows, \.\.\.\]"),
        ({"losses": lambda *_: {"a": 1.0}}, "two dicts"),
        ({"losses": lambda *_: ({"b": 1.0}, {})}, r"for each of \['a'\]"),
        ({"losses": lambda *_: ({"a": jnp.ones(2)}, {})}, "a summed loss"),
        ({"token_head": False, "losses": lambda _, model, *rest: model.logits(jnp.ones(16))}, "no token head"),
        ({"Config": type("Config", (jax_mlm.ObjectiveConfig,), {"rate": 0.1})}, "@dataclass"),
    ],
)
def test_mistakes_in_an_objective_are_explained(mistake, message):
    methods = {"prepare": lambda _, keys, batch, progress: (batch, {"a": batch["tokens"]}), "losses": None}
    with pytest.raises(InputError, match=message):
        traced_step(jax_mlm.register_objective("mine")(type("Mine", (jax_mlm.Objective,), methods | mistake)))


def test_a_built_encoder_has_random_weights_that_its_key_decides():
    first, same, other = (build_encoder(MODERN, jax.random.key(seed)) for seed in (0, 0, 1))
    direct = Encoder(Builder(replace(MODERN, layers=1), Execution(), nnx.Rngs(0)), Heads())
    kernels = [model.encoder.layers[0].mlp.up.kernel[...] for model in (first, same, other, direct)]
    assert (kernels[0] == kernels[1]).all() and (kernels[0] != kernels[2]).all()
    assert [float(kernel.std()) for kernel in kernels] == pytest.approx([MODERN.width**-0.5] * 4, rel=0.15)
    with pytest.raises(InputError, match="need a key"):
        build_encoder(MODERN)
    with pytest.raises(InputError, match="attention=cudnn cannot run here"):
        build_encoder(MODERN, jax.random.key(0), attention="cudnn")


def test_an_encoder_from_a_loaded_model_is_a_copy_that_uses_the_chosen_kernel(finished, monkeypatch):
    from jax_mlm.kernels import choice as kernels

    model, tokens, calls = load(finished), np.array([[1, 200, 300, 2]]), []
    expected = jax.jit(lambda: model.module(tokens))()  # The first use of `module` may be inside `jit`.

    def counted(q, k, v, mask):
        calls.append(q.shape)
        return kernels.xla_attention(q, k, v, mask)

    monkeypatch.setitem(kernels.KERNELS, "cpu", [kernels.Kernel("Pallas", counted)])
    monkeypatch.setattr(kernels, "kernel_seconds", lambda *args, **kwargs: 1.0)
    encoder = build_encoder(model, length=16)
    assert_close(nnx.jit(lambda encoder: encoder(tokens))(encoder), expected)
    assert calls[-1] == (1, 4, 2, 8)
    encoder.embeddings.tokens[...] = jnp.zeros_like(encoder.embeddings.tokens[...])
    assert model.module.embeddings.tokens[...].any()
