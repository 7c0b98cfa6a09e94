"""Runs the manual's examples at a small size, each page in a folder of its own, with no network.

Every line of an `sh` block is run in order, unless `CANNOT_RUN_HERE` matches it or its block needs Google Cloud or
Slurm. The folder has small files under the names that the manual uses. A model's name on the Hub is a small local
folder of that name, and publishing goes to a stand-in for the Hub.
"""

import random
import re
import shlex
import shutil
import sys
from pydoc_data.topics import topics

import pytest

import hub_stand_in
import jax_mlm
from helpers import ROOT, arguments, sentences, write_beir, write_records
from jax_mlm.cli.main import main
from jax_mlm.objectives.registry import OBJECTIVES
from proteins import mutated, random_sequence, write_fasta

NEEDS_A_CLUSTER = re.compile(r"gcloud|#SBATCH")
CANNOT_RUN_HERE = re.compile(
    r"pip install"  # `.ci/run` runs the README's install.
    r"|gs://|s3://"  # test_bucket.py and test_s3.py have the servers.
    r"|^jax-mlm check$"  # It has no small size. test_check.py runs it.
)
SMALL_RUN = {
    "data.length": 32,
    "train.steps": 2,
    "train.batch_size": 8,
    "evaluation.every": 2,
    "optimizer.kind": "adamw",  # It compiles faster than Muon.
}
SMALL_MODEL = {"model.vocab_size": 420, "model.layers": 1, "model.width": 16, "model.heads": 2, "model.mlp_width": 16}


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands_of(page):
    """The arguments of each `jax-mlm` command. A line that is neither one nor skipped is an error."""
    commands = []
    for block in blocks(page, "sh"):
        if NEEDS_A_CLUSTER.search(block):
            continue
        for line in block.replace("\\\n", "").splitlines():
            if CANNOT_RUN_HERE.search(line):
                continue
            program, *words = shlex.split(line.replace(".venv/bin/python train.py", "jax-mlm train"), comments=True)
            assert program == "jax-mlm", f"{page.name} has a line that this test cannot run: {line}"
            commands.append(words)
    return commands


def made_small(overrides):
    """An example's overrides, for a run of a few seconds."""
    lengths = ("train.epochs", "train.minutes")
    small = {key: value for key, value in overrides.items() if key not in lengths} | SMALL_RUN
    if "init_from" in overrides or "objective.teacher" in overrides:
        return small
    return small | SMALL_MODEL


def write_data(folder):
    (folder / "my_corpus").mkdir()
    for topic, text in topics.items():
        (folder / f"my_corpus/{topic}.txt").write_text(text[:600], encoding="utf-8")
    (folder / "held_out.txt").write_text("\n".join(sentences(20, seed=100)))
    (folder / "more_texts.txt").write_text("\n".join(sentences(20, seed=101)))
    for name in ("train", "dev", "test"):
        rows = []
        for number, text in enumerate(sentences(60)):
            label = "cats" if "cat" in text else "others"
            rows.append(f"Number {number} of {name}: {text},{label}\n")
        (folder / f"{name}.csv").write_text("text,label\n" + "".join(rows))

    questions = [{"question": "Who?", "context": text, "answer": text.split()[1]} for text in sentences(24)]
    write_records(folder / "questions.json", questions)

    documents = {f"d{number}": text for number, text in enumerate(sentences(24))}
    queries = {f"q{number}": f"Question {number}: {text[:13]}?" for number, text in enumerate(documents.values())}
    write_beir(folder / "judged", queries, documents, {f"q{number}": [f"d{number}"] for number in range(24)})


def write_family(folder):
    rng = random.Random(0)
    wild_type = "MKV" + random_sequence(rng, 27)
    write_fasta(folder / "wild_type.fasta", [wild_type])
    write_fasta(folder / "homologs.a2m", [wild_type, *(mutated(rng, wild_type, 0.5) for _ in range(100))])
    (folder / "mutations.csv").write_text("mutant,fitness\nM1A,0.1\nK2R,0.9\nV3I,0.8\nV3P,0.2\n")


@pytest.fixture(scope="module")
def supplies(tmp_path_factory):
    """A folder with all the data and models that the manual names."""
    folder = tmp_path_factory.mktemp("supplies")
    runs = tmp_path_factory.mktemp("runs")
    write_data(folder)
    write_family(folder)
    settings = SMALL_RUN | {"data.train": folder / "my_corpus"}
    masked = jax_mlm.train("modern_tiny", settings | SMALL_MODEL | {"run_dir": runs / "masked"})
    embedder = jax_mlm.train("embed", settings | {"init_from": masked, "run_dir": runs / "embed"})
    jax_mlm.load(masked).export(folder / "MODEL")
    shutil.copytree(folder / "MODEL", folder / "answerdotai/ModernBERT-base")
    jax_mlm.load(embedder).export(folder / "sentence-transformers/all-MiniLM-L6-v2")
    return folder


@pytest.fixture
def in_a_new_folder(supplies, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(supplies, tmp_path / "work"))
    objectives = dict(OBJECTIVES)
    yield
    # The page on extending registers an objective, which other tests must not find.
    OBJECTIVES.clear()
    OBJECTIVES.update(objectives)
    sys.modules.pop("examples.objective", None)


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)], ids=lambda page: page.name)
def test_the_shell_examples_run(page, in_a_new_folder, monkeypatch):
    for words in commands_of(page):
        if words[0] == "train":
            overrides = dict(word.split("=", 1) for word in words if "=" in word)
            words = [word for word in words if "=" not in word] + arguments(made_small(overrides))
        if any(word.startswith("hf://") for word in words):
            with hub_stand_in.serve(monkeypatch) as hub:
                hub.token = "a-token-for-tests"
                hub.fault = lambda method, path, attempt: None
                assert main(words) == 0, words
        else:
            assert main(words) == 0, words


def test_the_first_steps_run_from_python(in_a_new_folder, monkeypatch):
    train = jax_mlm.train

    def train_small(config, overrides):
        return train(config, made_small(overrides))

    monkeypatch.setattr(jax_mlm, "train", train_small)
    [code] = blocks(ROOT / "docs/first-steps.md", "python")
    exec(code, {})
    assert set(jax_mlm.load("classifier").labels) == {"cats", "others"}


def test_the_configs_in_the_manual_can_be_prepared(in_a_new_folder, tmp_path):
    configs = [text for page in PAGES for text in blocks(page, "yaml")]
    assert configs
    write_records(tmp_path / "work/web/0.jsonl", sentences(50))
    (tmp_path / "work/tickets.csv").write_text("description\n" + "\n".join(sentences(50, seed=1)))
    for text in configs:
        (tmp_path / "config.yaml").write_text(text)
        assert main(["prepare", str(tmp_path / "config.yaml"), "model.vocab_size=420"]) == 0, text
