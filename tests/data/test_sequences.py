import gzip
import random
from collections import Counter

import numpy as np
import pytest

from helpers import job_of
from jax_mlm import InputError
from jax_mlm.data import ReadStats, Source
from jax_mlm.data.cache import clustered
from jax_mlm.data.neighbours import group_sequences
from jax_mlm.data.sources.base import open_texts_with_ids
from jax_mlm.utils import Silent
from proteins import AMINO_ACIDS, mutated, random_sequence, write_fasta

CLEAN = ">sp|P1|A first\nMKVLAAGIVGLLLAQWERTYIP\nASD\n>b\nMKT\n"
READ = [("MKVLAAGIVGLLLAQWERTYIPASD", "sp|P1|A"), ("MKT", "b")]


def read(path, **options):
    opened = open_texts_with_ids(Source(str(path), **options), Silent(), None, lenient=False)
    return [tuple(record) for part in opened.parts for record in part.read(ReadStats())]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.fasta", CLEAN.encode()),
        ("a.txt", CLEAN.encode()),
        ("a.FA.gz", gzip.compress(CLEAN.encode())),
        ("a.faa", CLEAN.replace("\n", " \r\n\r\n").encode("utf-16")),
        ("a.fas", ("; a comment\n" + CLEAN.replace("ASD", "A SD*").rstrip()).encode("utf-8-sig")),
        ("a.a2m", CLEAN.replace("MKV", "..mk-V").encode()),
        ("a.a3m", ("#25\t1\n>ss_pred\nCCHH\n>ss_conf\n9876\n" + CLEAN.replace("MKT", "--MkT-") + "\0").encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_gives_its_sequences_without_headers_and_gaps(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == read(tmp_path) == READ


def test_what_is_no_sequence_is_named(tmp_path):
    (tmp_path / "a.fa").write_text("MKV\n" + CLEAN)
    with pytest.raises(InputError, match="line 1 is not a header"):
        read(tmp_path / "a.fa")
    (tmp_path / "a.fa").write_text(CLEAN + ">c\n61 MKV\n")
    with pytest.raises(InputError, match="record 3: the sequence c has '6'"):
        read(tmp_path / "a.fa")
    assert read(tmp_path / "a.fa", skip_broken=True) == READ


def test_a_table_of_sequences_is_read_and_another_alignment_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("id,sequence\n" + "".join(f"{name},{sequence}\n" for sequence, name in READ))
    assert read(tmp_path / "a.csv") == READ
    (tmp_path / "a.sto").write_text("# STOCKHOLM 1.0\na MKV\n//\n")
    with pytest.raises(InputError, match="Convert it to FASTA"):
        read(tmp_path / "a.sto")


def pieces_in(job, rows, epoch=0):
    batch = rows.take(epoch * rows.per_epoch + np.arange(rows.per_epoch))
    pieces = []
    for tokens, segments in zip(batch["tokens"], batch["segments"], strict=True):
        pieces += [job.tokenizer.decode(tokens[segments == number][1:-1]) for number in range(1, segments.max() + 1)]
    return pieces


@pytest.mark.parametrize(("name", "tokenizer"), [("a.fasta", "characters"), ("a.txt", "characters"), ("a.fasta", None)])
def test_only_a_sequence_that_is_longer_than_a_row_is_cut(name, tokenizer, tmp_path):
    rng = random.Random(0)
    fitting = [random_sequence(rng, length) for length in range(1, 63)]
    long = random_sequence(rng, 150)
    if name == "a.txt":
        (tmp_path / name).write_text("\n".join([*fitting, long]))
    else:
        write_fasta(tmp_path / name, [*fitting, long])
    data = {"train": tmp_path / name, "tokenizer": tokenizer, "length": 64, "holdout": 0}
    job = job_of("modern_tiny", {"run_dir": tmp_path / "run", "data": data})
    rows = job.corpus.training_rows(job.objective.layout, 0)
    pieces = pieces_in(job, rows)
    assert set(fitting) <= set(pieces) and Counter("".join(pieces)) == Counter("".join([*fitting, long]))
    assert pieces != pieces_in(job, rows, epoch=1)
    filled = (rows.take(np.arange(rows.per_epoch))["segments"] > 0).mean()
    assert job.corpus.statistics(job.objective.layout)["packing_efficiency"] == pytest.approx(filled) and filled > 0.9
    if tokenizer:
        assert job.config.model.vocab_size == 25 and set(pieces) - set(fitting) == {long[:62], long[62:124], long[124:]}


@pytest.mark.parametrize("alphabet", [AMINO_ACIDS, "ACGT"])
def test_near_copies_and_fragments_share_a_cluster_and_distant_relatives_do_not(alphabet):
    rng = random.Random(0)
    first, other = (random_sequence(rng, 400, alphabet) for _ in range(2))
    sequences = [
        first,
        mutated(rng, first, 0.08, alphabet),
        first[100:180],
        mutated(rng, first, 0.4, alphabet),
        other,
        "AC",
    ]
    for numbers in groups_of(sequences):
        assert len(set(numbers[:3])) == 1 and len(set(numbers[2:])) == 4


def groups_of(sequences):
    return group_sequences([np.frombuffer(text.encode(), np.uint8) for text in sequences], 0.8, Silent())


def test_pairs_just_above_the_identity_share_a_component_wherever_they_differ():
    rng = random.Random(0)
    origins = [random_sequence(rng, 100) for _ in range(300)]
    components = groups_of(origins + [mutated(rng, origin, 0.19) for origin in origins]).components
    assert (components[:300] == components[300:]).all() and len(set(components)) == 300


def test_a_tag_that_is_also_a_record_links_nothing():
    rng = random.Random(0)
    sequences = [random_sequence(rng, 100) + "DYKDDDDK" for _ in range(50)]
    assert len(set(groups_of([*sequences, "DYKDDDDK"]).components)) == 50


def family(tmp_path):
    """60 unrelated sequences. The first has 200 near-copies, and each of the others two."""
    rng = random.Random(0)
    origins = [random_sequence(rng, rng.randint(80, 100)) for _ in range(60)]
    counts = [200] + [2] * 59
    origin_of = {
        mutated(rng, origin, 0.03): number for number, origin in enumerate(origins) for _ in range(counts[number])
    }
    return origin_of, {"run_dir": tmp_path / "run", "data.train": write_fasta(tmp_path / "a.fasta", origin_of)}


def test_an_epoch_takes_one_of_each_cluster_and_no_cluster_straddles_the_split(tmp_path):
    origin_of, overrides = family(tmp_path)
    job = job_of("protein", overrides | {"data.holdout": 0.2})
    layout = job.objective.layout
    assert layout.length == 104
    epochs = [pieces_in(job, job.corpus.training_rows(layout, 0), epoch) for epoch in range(2)]
    held_out = [origin_of[piece] for piece in pieces_in(job, job.corpus.validation_rows(layout))]
    assert len(held_out) == 12 and 0 not in held_out and set(epochs[0]) != set(epochs[1])
    for pieces in epochs:
        assert sorted(held_out + [origin_of[piece] for piece in pieces]) == list(range(60))


def test_near_copies_of_the_validation_sequences_are_not_trained_on(tmp_path):
    origin_of, overrides = family(tmp_path)
    validation = write_fasta(tmp_path / "b.fasta", [mutated(random.Random(1), next(iter(origin_of)), 0.05)])
    job = job_of("protein", overrides | {"data.validation": validation})
    trained = pieces_in(job, job.corpus.training_rows(job.objective.layout, 0))
    assert sorted(origin_of[piece] for piece in trained) == list(range(1, 60))
    assert job.corpus.statistics(None)["removed"] == {"held_out": list(origin_of.values()).count(0)}


def test_clustering_refuses_too_many_sequences_and_a_tokenizer_of_words(tmp_path, monkeypatch):
    _, overrides = family(tmp_path)
    with pytest.raises(InputError, match="needs one token a symbol"):
        job_of("protein", overrides | {"data.tokenizer": None})
    monkeypatch.setattr(clustered, "MOST_SEQUENCES", 100)
    with pytest.raises(InputError, match="limit of 100 sequences"):
        job_of("protein", overrides | {"data.holdout": 0.4})
