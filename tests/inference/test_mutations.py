import csv
import random
import shutil

import jax
import numpy as np
import pytest
from scipy.stats import spearmanr

from helpers import assert_same_weights
from jax_mlm import InputError, evaluate, load, train
from jax_mlm.cli.main import main
from jax_mlm.inference.mutations import single_substitutions
from jax_mlm.inference.runner import InferenceRunner
from jax_mlm.text.new_tokenizer import Piece, character_tokenizer
from proteins import random_sequence, write_fasta

WILD_TYPE = "MAWCHDEKLFGIPQRS"


def overrides(folder, run):
    sizes = {"layers": 1, "width": 16, "heads": 2, "mlp_width": 16}
    settings = {"run_dir": folder / run, "data.train": folder / "family.a2m", "model": sizes, "train.steps": 60}
    return settings | {"optimizer.kind": "adamw", "optimizer.learning_rate": 0.03, "compute.dtype": "float32"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run on a family in which W and C always follow the first two residues, and the rest is free."""
    folder = tmp_path_factory.mktemp("protein")
    rng = random.Random(0)
    write_fasta(folder / "family.a2m", ["MAWC" + random_sequence(rng, 12) for _ in range(400)])
    train("protein", overrides(folder, "run") | {"checkpoint.every": 40})
    return folder


def test_scores_are_masked_marginals_from_one_pass_a_site(folder, monkeypatch):
    model = load(folder / "run")
    ids = np.array(model.tokenizer.encode(WILD_TYPE).ids)
    id_of = model.tokenizer.token_to_id

    def marginal(place, mutant):
        masked = np.where(np.arange(len(ids)) == place, id_of("[MASK]"), ids)
        logits = jax.jit(lambda ids: model.module.logits(model.module(ids)))(masked[None])[0, place]
        return float(logits[id_of(mutant)] - logits[ids[place]])

    passes = []
    logits_at = InferenceRunner.logits_at
    monkeypatch.setattr(
        InferenceRunner,
        "logits_at",
        lambda self, copies, *rest, **options: passes.extend(copies) or logits_at(self, copies, *rest, **options),
    )
    found = model.score_mutations(WILD_TYPE, ["M24K", "m24l", "K31Y", "M24K:K31Y", "K31K"], first=24)
    first, second, third = marginal(1, "K"), marginal(1, "L"), marginal(8, "Y")
    np.testing.assert_allclose(found, [first, second, third, first + third, 0], atol=1e-4)
    assert len(passes) == 2 and first < third - 1  # The first residue is conserved.
    assert model.score_mutations(f" {WILD_TYPE.lower()}\n", "M1K") == pytest.approx(first, abs=1e-4)
    assert len(model.score_mutations(WILD_TYPE * 5, ["M1K", "S80A"])) == 2  # It is longer than a row.


def test_a_residue_does_not_hide_the_rest_of_its_sequence(folder):
    model = load(folder / "run")
    wild_type, mutant = (model.score(sequence).tokens[2] for sequence in (WILD_TYPE, WILD_TYPE.replace("W", "Y")))
    assert mutant.log_likelihood - wild_type.log_likelihood == pytest.approx(
        model.score_mutations(WILD_TYPE, "W3Y"), abs=1e-4
    )


@pytest.mark.parametrize(
    ("sequence", "mutation", "message"),
    [
        (WILD_TYPE, "M1K:H2C", "M1K:H2C does not match the sequence, which has A at 2"),
        (WILD_TYPE, "M0K", "M0K is outside"),
        (WILD_TYPE, "S17K", "S17K is outside"),
        (WILD_TYPE, "M1*", "'M1\\*' is not a substitution"),
        (WILD_TYPE, "M1U", "M1U has 'U', which the model does not know"),
        (WILD_TYPE, "M1K:M1L", "one site twice"),
        ("MA-W", "M1K", "has gaps"),
        ("MAJ", "M1K", "'J' at 3"),
    ],
)
def test_a_wrong_mutation_is_named(sequence, mutation, message, folder):
    with pytest.raises(InputError, match=message):
        load(folder / "run").score_mutations(sequence, [mutation])


def test_a_model_of_words_is_refused(finished):
    with pytest.raises(InputError, match="one token for each residue"):
        load(finished).score_mutations("MAW", ["M1K"])


def test_the_command_reads_a_scan_and_gives_its_correlation(folder, tmp_path, run_json, capsys):
    (tmp_path / "wild.fasta").write_text(f">name/24-39\n{WILD_TYPE}\n")
    command = ["mutations", str(folder / "run"), str(tmp_path / "wild.fasta")]
    everything = run_json(*command)["mutations"]
    assert len(everything) == 16 * 19 and everything[0]["mutant"] == "M24A"
    rows = everything[::10]
    measured = np.array([row["score"] for row in rows]) + np.random.default_rng(0).normal(size=len(rows))
    lines = [
        f"{row['mutant']},{WILD_TYPE},{value},{int(value > 0)}\n" for row, value in zip(rows, measured, strict=True)
    ]
    (tmp_path / "scan.csv").write_text(
        "mutant,mutated_sequence,DMS_score,DMS_score_bin\n" + "".join(lines) + "M24C,,NA,\n"
    )

    result = run_json(*command, "--input", tmp_path / "scan.csv")
    assert result["spearman"] == pytest.approx(spearmanr([row["score"] for row in rows], measured)[0], abs=1e-3)
    assert result["spearman_low"] < result["spearman"] < result["spearman_high"] and result["examples"] == len(rows)
    saving = [*command, "--input", str(tmp_path / "scan.csv"), "--output", str(tmp_path / "out.csv")]
    assert main(saving) == 0 and f"Spearman {result['spearman']:.4f} (" in capsys.readouterr().out
    with open(tmp_path / "out.csv") as file:
        assert [row["mutant"] for row in csv.DictReader(file)] == [*(row["mutant"] for row in rows), "M24C"]
    assert main(saving) == 2 and "exists already" in capsys.readouterr().err

    (tmp_path / "list.txt").write_text("M1A\nM1A:A2C\n")
    listed = run_json("mutations", folder / "run", WILD_TYPE, "--input", tmp_path / "list.txt")
    assert listed == run_json("mutations", folder / "run", WILD_TYPE, "M1A", "M1A:A2C") and "spearman" not in listed
    (tmp_path / "german.csv").write_text("mutant;fitness\nM24A;−0,25\n", encoding="utf-8")
    assert run_json(*command, "--input", tmp_path / "german.csv")["mutations"][0]["measured"] == -0.25
    (tmp_path / "total.csv").write_text("mutant,fitness\nM24A,0.5\nTotal,0.5\n")
    assert (
        main([*command, "--input", str(tmp_path / "total.csv")]) == 2 and "line 3: 'Total'" in capsys.readouterr().err
    )
    (tmp_path / "two.csv").write_text("mutant,day_1,day_2\nM24A,0.1,0.2\n")
    assert main([*command, "--input", str(tmp_path / "two.csv")]) == 2 and "--label" in capsys.readouterr().err


@pytest.mark.long
def test_a_protein_run_resumes_evaluates_exports_and_is_continued(folder, tmp_path):
    shutil.copytree(folder / "run", folder / "stopped")
    shutil.rmtree(folder / "stopped/checkpoints/60")
    resumed = train("protein", overrides(folder, "stopped"))
    assert_same_weights(resumed, folder / "run")
    assert evaluate(resumed)["loss"] == pytest.approx(resumed.metrics["loss"], abs=1e-4)
    load(resumed).export(tmp_path / "out")
    assert load(tmp_path / "out").score(WILD_TYPE).log_likelihood == pytest.approx(
        load(resumed).score(WILD_TYPE).log_likelihood
    )
    again = {"init_from": tmp_path / "out", "run_dir": tmp_path / "again", "data.train": folder / "family.a2m"}
    assert train("protein", again | {"train.steps": 2}).metrics["loss"] == pytest.approx(
        resumed.metrics["loss"], abs=0.2
    )


def test_the_command_says_what_it_cannot_score(folder, tmp_path, run_json, capsys):
    def message(*words, status=2):
        assert main(["mutations", str(folder / "run"), *map(str, words)]) == status
        return capsys.readouterr().err

    (tmp_path / "lines.txt").write_text(f"{WILD_TYPE}\n{WILD_TYPE}\n")
    assert "several lines" in message(tmp_path / "lines.txt")
    assert "no such file" in message("wildtype")
    assert "has gaps" in message("MA-W")
    (tmp_path / "raw.csv").write_text("mutant,fitness\nWT,1\nM1*,0\nM1A,0.5\nA2=,1\nA2C,0.5\nA2D,0.5\n")
    notes = message(WILD_TYPE + "*", "--input", tmp_path / "raw.csv", "--output", tmp_path / "out.tsv", status=0)
    assert "3 variant(s) left out" in notes and "not all equal" in notes
    rows = (tmp_path / "out.tsv").read_text().splitlines()
    assert [row.split("\t")[0] for row in rows] == ["mutant", "M1A", "A2C", "A2D"]


def test_a_sequence_in_small_letters_gets_no_score(folder):
    with pytest.raises(InputError, match="does not know the symbols 'amw'"):
        load(folder / "run").score("maw")


def test_a_scan_of_rna_has_every_base_and_no_code_for_an_unknown_one():
    tokenizer = character_tokenizer([Piece("ACGUN", 0)])
    assert single_substitutions(tokenizer, "G", 1) == ["G1A", "G1C", "G1U"]
