import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from jax_mlm.models.config import ModelConfig
from jax_mlm.objectives.base import ObjectiveConfig
from jax_mlm.objectives.pretraining.electra import ElectraConfig
from jax_mlm.objectives.pretraining.masked import MaskedConfig
from jax_mlm.objectives.pretraining.span_corruption import SpanCorruptionConfig
from jax_mlm.objectives.registry import objective_class
from jax_mlm.text.batch import Vocabulary
from jax_mlm.text.new_tokenizer import Piece, train_tokenizer
from jax_mlm.utils import Hosts, Silent

ROOT = Path(__file__).parent.parent
PAD, CLS, SEP, MASK = range(4)
SENTINELS = (20, 21, 22, 23)
VOCABULARY = Vocabulary(24, PAD, MASK, SEP, (PAD, CLS, SEP, MASK, *SENTINELS), SENTINELS, (CLS,), (SEP,))

MODERN = ModelConfig(vocab_size=24, layers=2, width=16, heads=2, mlp_width=24, window=4)
BERT = replace(
    MODERN,
    gated_mlp=False,
    bias=True,
    norm_placement="post",
    positions="learned",
    window=None,
    token_types=2,
    max_positions=256,
)
ROBERTA = replace(BERT, position_offset=2, token_types=1)
T5 = replace(
    MODERN,
    decoder_layers=1,
    window=None,
    norm="rms",
    embedding_norm=False,
    positions="relative",
    scale_attention=False,
    activation="gelu_tanh",
)
OBJECTIVES = {
    "masked": (MaskedConfig(0.3), MODERN),
    "electra": (ElectraConfig(0.3, generator_width=8, generator_layers=1), MODERN),
    "span_corruption": (SpanCorruptionConfig(rate=0.3), T5),
    "next_token": (ObjectiveConfig(), replace(MODERN, causal=True)),
}


def make_objective(config, model, vocabulary, length):
    """The pre-training objective that a config belongs to."""
    kind = config.kind or next(kind for kind, (own, _) in OBJECTIVES.items() if type(own) is type(config))
    return objective_class(kind)(config, model, vocabulary, length)


def format_of(kind, **changes):
    cls = objective_class(kind)
    return replace(cls.example_format(cls.Config()), **changes)


def objective_of(kind, length=16, **model_changes):
    config, model = OBJECTIVES[kind]
    return make_objective(config, replace(model, **model_changes), VOCABULARY, length)


def random_params(model_def, seed=0):
    """Every parameter away from its initial value, so that a misplaced bias or scale shows."""
    rng = np.random.default_rng(seed)
    return {
        name: (rng.normal(size=s.shape) * 0.2 + name.endswith("scale")).astype(np.float32)
        for name, s in model_def.shapes.items()
    }


def rows_of(lengths, length, seed=0, first=0):
    """A `[rows, ...]` batch with one text of each length, frames included; 0 is a row of padding."""
    tokens = np.random.default_rng(seed).integers(4, 20, (len(lengths), length), np.int32)
    real = np.arange(length) < np.array(lengths)[:, None]
    tokens[:, 0], tokens[np.arange(len(lengths)), np.array(lengths) - 1] = CLS, SEP
    index = np.stack([np.zeros(len(lengths)), first + np.arange(len(lengths))], -1).astype(np.uint32)
    return {"tokens": tokens * real, "segments": real.astype(np.int32), "word_starts": real, "index": index}


def split(batch, microbatches):
    return {name: x.reshape(microbatches, -1, *x.shape[1:]) for name, x in batch.items()}


def assert_close(found, expected, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance, rtol=tolerance), found, expected)


def sentences(count, seed=0):
    """Made-up text in which each animal has its own sound, so context predicts words."""
    rng = random.Random(seed)
    sounds = {"cat": "purrs", "dog": "barks", "cow": "moos", "owl": "hoots", "bee": "hums", "frog": "croaks"}
    places = ["garden", "barn", "forest", "field", "kitchen", "river"]
    return [
        " ".join(
            f"The {a} {sounds[a]} in the {rng.choice(places)}." for a in rng.choices(list(sounds), k=rng.randint(2, 3))
        )
        for _ in range(count)
    ]


def pieces(texts):
    """A sample to learn tokens from, in which each text is a document."""
    return [Piece(text, number) for number, text in enumerate(texts)]


def tokenizer_of(texts, size):
    return train_tokenizer(pieces(texts), size)


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(own if isinstance(own, dict) else {"text": own}) + "\n" for own in records))
    return str(path)


def settings(corpus, run_dir, **changes):
    """Overrides for a run of a few seconds. In `changes`, two underscores stand for a dot."""
    model = {"vocab_size": 420, "layers": 1, "width": 16, "heads": 2, "mlp_width": 16, "dropout": 0.1}
    return {
        "run_dir": str(run_dir),
        **{f"model.{key}": value for key, value in model.items()},
        "data.train": str(corpus),
        "data.length": 64,
        "data.holdout": 0.15,
        "train.steps": 10,
        "train.batch_size": 16,
        "train.log_every": 1,
        "optimizer.kind": "adamw",  # It compiles faster than Muon.
        "checkpoint.every": 4,
        "compute.dtype": "float32",  # The same on every CPU.
        **{key.replace("__", "."): value for key, value in changes.items()},
    }


def start_of(config, overrides):
    """What `train` would resolve, for a new run or for the one in `run_dir`."""
    from jax_mlm.config.request import read_request
    from jax_mlm.runs.run_dir import RunDir
    from jax_mlm.runs.stages import find_run
    from jax_mlm.training.setup.start import resolve_run

    request = read_request(config, overrides, find_run)
    run = RunDir(request.draft.run_dir)
    return resolve_run(request, run if run.started else None, Silent())


def config_of(config, overrides):
    return start_of(config, overrides).config


def job_of(config, overrides):
    from jax_mlm.training.features import data_hooks
    from jax_mlm.training.setup.job import build_job

    start = start_of(config, overrides)
    return build_job(start, data_hooks(start.config, Silent()), Hosts(), Silent())


def arguments(overrides):
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in overrides.items()]


def start_training(overrides, config="modern_tiny", devices=8, **options):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | options.pop("env", {})
    command = [sys.executable, str(ROOT / "train.py"), config, *arguments(overrides)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def output_of(process, status=0):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def logged(run, split="train", name="loss"):
    lines = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [line[name] for line in lines if line["split"] == split]


def weights(run, step=None):
    from jax_mlm.runs.checkpoints import read_params
    from jax_mlm.runs.run_dir import RunDir

    return read_params(RunDir(run).checkpoints, step, print)


def assert_same_weights(run, other):
    jax.tree.map(np.testing.assert_array_equal, weights(run), weights(other))


def write_beir(folder, queries, documents, relevant):
    """A BEIR folder whose train and test splits are the same."""
    (folder / "qrels").mkdir(parents=True)
    for name, texts in (("queries", queries), ("corpus", documents)):
        lines = (json.dumps({"_id": key, "title": "", "text": text}) for key, text in texts.items())
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    judged = "".join(f"{query}\t{key}\t1\r\n" for query, keys in relevant.items() for key in keys)
    for split in ("train", "test"):
        (folder / f"qrels/{split}.tsv").write_text("query-id\tcorpus-id\tscore\r\n" + judged)
    return folder


def write_tasks(folder):
    """Easy data for each task, by its config's name."""
    folder.mkdir(exist_ok=True)
    words = [sentence.split(".")[0].split() for sentence in sentences(64)]
    rows = "".join(f"{' '.join(w)},{'pet' if w[1] in ('cat', 'dog') else 'wild <b>'}\n" for w in words)
    (folder / "classify.csv").write_text("text,label\n" + rows)
    tags = ["O", "B-animal", "O", "O", "O", "B-place"]
    (folder / "tag.conll").write_text(
        "\n".join("".join(f"{a} {b}\n" for a, b in zip(w, tags, strict=True)) for w in words)
    )
    (folder / "seq2seq.tsv").write_text("source\ttarget\n" + "".join(f"{' '.join(w)}\t{w[1]}\n" for w in words))
    sounds = {w[1]: w[2] for w in words}
    beir = write_beir(
        folder / "beir",
        {a: f"The {a}" for a in sounds} | {f"{a}.": f"The {a}." for a in sounds},
        {s: f"It {s}." for s in sounds.values()},
        {a: [s] for a, s in sounds.items()},
    )
    (beir / "qrels/train.tsv").write_text("".join(f"{a}.\t{s}\t1\n" for a, s in sounds.items()))
    return {
        "classify": folder / "classify.csv",
        "tag": folder / "tag.conll",
        "seq2seq": folder / "seq2seq.tsv",
        "embed": beir,
        "rerank": beir,
        "splade": beir,
        "colbert": beir,
    }


def reworded(data):
    """A file of the same examples in other words. A BEIR folder has a test split for that."""
    if (data := Path(data)).is_dir():
        return str(data)
    twin = data.with_name(f"reworded_{data.name}")
    twin.write_text(data.read_text().replace("The ", "This "))
    return str(twin)


def tuning(origin, data, run_dir, **changes):
    """Overrides that fine-tune `origin` in a few seconds, validating on examples like those that it learns."""
    return {
        "run_dir": str(run_dir),
        "init_from": os.fspath(origin),
        "data.train": str(data),
        "data.validation": changes.pop("data__validation") if "data__validation" in changes else reworded(data),
        "data.length": 32,
        "train.steps": 40,
        "train.batch_size": 12,
        "optimizer.learning_rate": 0.02,
        "evaluation.every": 20,
        "compute.dtype": "float32",
        **{key.replace("__", "."): value for key, value in changes.items()},
    }
