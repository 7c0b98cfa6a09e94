"""An index against a plain search of the same passages, and what survives changes and interruptions."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import filelock
import huggingface_hub
import numpy as np
import pytest

from helpers import sentences, write_beir, write_records
from jax_mlm import InputError, build_index, load, open_index
from jax_mlm.cli.main import main
from jax_mlm.inference.export import export
from jax_mlm.models import Pooling
from jax_mlm.reports.samples import _best_document
from jax_mlm.search import codes, indexing, part_writer
from jax_mlm.search.retrieval import keyword_search
from jax_mlm.search.scores import fused
from jax_mlm.utils import Silent

QUERY = "Which owl hoots in the barn?"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Documents that make several small parts."""
    monkeypatch.setattr(part_writer, "PART_PASSAGES", dict.fromkeys(part_writer.PART_PASSAGES, 8))
    monkeypatch.setattr(part_writer, "SAVE_EVERY", 3)
    (tmp_path / "docs/sub").mkdir(parents=True)
    for number in range(6):
        (tmp_path / f"docs/{number}.txt").write_text("\n\n" + "\n\n".join(sentences(8, number)))
    (tmp_path / "docs/sub/README.md").write_bytes("# Zoë’s 🦉\r\n\r\nA *zebra* grazes.\r\n".encode("utf-8-sig"))
    return tmp_path / "docs"


def everything(index, mode="dense"):
    return index.search(QUERY, len(index), mode=mode)


def places(hits):
    return sorted((hit.source, hit.start, hit.end, hit.text) for hit in hits)


def test_passages_fit_the_model_and_cover_their_files(finished, folder, tmp_path):
    index = build_index(finished, folder, tmp_path / "index")
    model = load(finished)
    hits = everything(index)
    assert len(hits) == len(index) > 20
    assert max(len(model.tokenizer.encode(hit.text)) for hit in hits) <= model.max_length
    for path in (path for path in folder.rglob("*") if path.is_file()):
        text = path.read_text("utf-8-sig")
        passages = sorted((hit for hit in hits if hit.source == str(path)), key=lambda hit: hit.start)
        assert all(text[hit.start : hit.end] == hit.text for hit in passages)
        covered = "".join(hit.text for hit in passages)
        assert "".join(covered.split()) == "".join(text.split())


def plainly_rescored(model, texts, scores):
    """The manual's two steps, for fewer than 50 passages."""

    def states(text):
        ids = model.tokenizer.encode(text).ids
        return np.array(ids), np.asarray(model.module(np.array([ids]))[0])

    def scaled(values):
        return (np.array(values) - min(values)) / (max(values) - min(values))

    passages = [states(texts[key]) for key in scores]
    matches = np.zeros(len(passages))
    for token, state in zip(*states(QUERY), strict=True):
        holders = sum(token in ids for ids, _ in passages)
        weight = np.log(1 + (len(passages) - holders + 0.5) / (holders + 0.5)) / np.linalg.norm(state)
        matches += [weight * max(np.sign(own[ids == n].mean(0)) @ state for n in ids) for ids, own in passages]
    old = list(scores.values())
    new = 0.3 * scaled(old) + 0.7 * scaled(matches)
    vectors = [own.mean(0) / np.linalg.norm(own.mean(0)) for _, own in passages]
    new += scaled([sum(np.exp(10 * score) * a @ b for score, b in zip(new, vectors, strict=True)) for a in vectors])
    return dict(zip(scores, min(old) + (max(old) - min(old)) * scaled(new), strict=True))


def test_each_mode_gives_the_scores_of_a_plain_search(finished, folder, tmp_path):
    index = build_index(finished, folder, tmp_path / "index")
    model = load(finished)
    texts = {(hit.source, hit.start): hit.text for hit in everything(index)}
    vectors = model.embed([QUERY, *texts.values()])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    dense = dict(zip(texts, vectors[1:] @ vectors[0], strict=True))
    keywords = keyword_search({"q": QUERY}, texts.items(), 999, Silent())["q"]
    for mode, expected in (
        ("dense", dense),
        ("bm25", keywords),
        (None, plainly_rescored(model, texts, fused(dense, keywords))),
    ):
        hits = everything(index, mode)
        assert {(hit.source, hit.start): hit.score for hit in hits} == pytest.approx(expected, abs=1e-4)
        assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)
        assert index.search(QUERY, 3, mode=mode) == hits[:3]


@pytest.mark.long
def test_sparse_and_late_interaction_models_learn_index_and_export(
    retriever, finished, beir, folder, tmp_path, run_json
):
    where = f"data.validation={beir}"
    assert run_json("evaluate", retriever, where)["ndcg@10"] > 0.9
    assert run_json("evaluate", finished.folder, where)["ndcg@10"] < 0.9
    load(retriever).export(tmp_path / "export")
    model = load(tmp_path / "export")
    hits = everything(build_index(retriever, folder, tmp_path / "index"))
    query = model.embed([QUERY], role="query")
    documents = model.embed([hit.text for hit in hits], role="document")
    [printed] = run_json("embed", retriever, QUERY, "--role=query")
    if model.form == "sparse":
        expected = documents.toarray() @ query.toarray()[0]
        assert printed == pytest.approx({model.tokenizer.id_to_token(n): query[0, n] for n in query.indices}, abs=1e-5)
    else:
        expected = [(query[0] @ tokens.T).max(1).sum() for tokens in documents]
        assert np.shape(printed) == (32, 128)
    assert len(hits) > 10
    assert [hit.score for hit in hits] == pytest.approx(expected, rel=1e-4)
    assert run_json("index", tmp_path / "export", folder, "--output", tmp_path / "index")["embedded"] == 0
    assert main(["embed", retriever, QUERY, "--output", str(tmp_path / "a.npy")]) == 2
    assert _best_document(model, "The cat.", ["It barks.", "It purrs."]) == "It purrs."  # A report shows this.


def test_only_new_text_is_embedded_and_the_result_is_a_fresh_index(finished, folder, tmp_path, run_json):
    def update(source=folder):
        return run_json("index", finished.folder, source, "--output", folder / "index")

    first = update()
    assert first["files"] == 7
    assert first["embedded"] > 20
    assert update() == first | {"embedded": 0}
    before = set(os.listdir(folder / "index/parts"))
    (folder / "0.txt").unlink()
    (folder / "1.txt").rename(folder / "1 moved.txt")
    (folder / "2.txt").write_text("A new heron wades.")
    assert update()["embedded"] == 1
    assert before & set(os.listdir(folder / "index/parts"))
    updated = everything(open_index(folder / "index"))
    fresh = everything(build_index(finished, folder, tmp_path / "new"))
    assert places(updated) == places(fresh)
    assert [hit.score for hit in updated] == pytest.approx([hit.score for hit in fresh], abs=1e-5)
    assert len(os.listdir(folder / "index/parts")) == len(os.listdir(tmp_path / "new/parts"))


def test_an_interrupted_index_keeps_its_vectors_and_its_last_finished_state(finished, folder, tmp_path, monkeypatch):
    embedded = []
    real = part_writer.passage_vectors

    def every_third_fails(model, texts, with_tokens):
        embedded.append(texts if len(embedded) % 3 < 2 else None)
        if embedded[-1] is None:
            raise KeyboardInterrupt
        return real(model, texts, with_tokens)

    def attempt():
        return main(["index", finished.folder, str(folder), "--output", str(tmp_path / "index")])

    monkeypatch.setattr(part_writer, "passage_vectors", every_third_fails)
    while attempt():
        with pytest.raises(InputError, match="is not finished"):
            open_index(tmp_path / "index")
    hits = everything(open_index(tmp_path / "index"))
    texts = [text for chunk in embedded for text in chunk or ()]
    assert embedded.count(None) > 2
    assert sorted(texts) == sorted({hit.text for hit in hits})
    (folder / "more.txt").write_text("\n\n".join(sentences(40, 99)))
    assert attempt() == 130
    assert everything(open_index(tmp_path / "index")) == hits


def test_a_damaged_part_is_named_and_indexing_again_repairs_it(finished, folder, tmp_path):
    expected = places(everything(build_index(finished, folder, tmp_path / "index")))
    part = next((tmp_path / "index/parts").iterdir())
    part.write_bytes(part.read_bytes()[:100])
    with pytest.raises(InputError, match=f"{part.name} is missing or damaged"):
        open_index(tmp_path / "index")
    assert places(everything(build_index(finished, folder, tmp_path / "index"))) == expected


def test_an_index_knows_its_model_wherever_that_is(finished, folder, tmp_path, run_json):
    load(finished).export(tmp_path / "model")
    build_index(tmp_path / "model", folder, tmp_path / "index")
    with pytest.raises(InputError, match="gives other vectors"):
        build_index(finished, folder, tmp_path / "index", step=4)
    (tmp_path / "model").rename(tmp_path / "moved")
    with pytest.raises(InputError, match="If it has moved"):
        open_index(tmp_path / "index").search(QUERY)
    assert run_json("index", tmp_path / "moved", folder, "--output", tmp_path / "index")["embedded"] == 0
    shutil.rmtree(tmp_path / "moved")
    load(finished, step=4).export(tmp_path / "moved")
    with pytest.raises(InputError, match="which has changed"):
        open_index(tmp_path / "index").search(QUERY)


def test_codes_find_what_exact_search_finds(finished, folder, tmp_path, monkeypatch):
    (folder / "many.txt").write_text("\n\n".join(sentences(1500, 7)))
    monkeypatch.setattr(part_writer, "PART_PASSAGES", {"dense": 256})
    monkeypatch.setattr(part_writer, "SAVE_EVERY", 256)
    exact = build_index(finished, folder, tmp_path / "index")
    monkeypatch.setattr(codes, "EXACT_UP_TO", 100)
    compressed = build_index(finished, folder, tmp_path / "index")
    assert len(exact) > 600
    assert len(list((tmp_path / "index/parts").glob("*.faiss"))) == 1
    for query in sentences(5, 8):
        ours, theirs = ([hit.score for hit in index.search(query, mode="dense")] for index in (compressed, exact))
        assert ours == pytest.approx(theirs, abs=1e-5)


def test_records_are_named_and_a_hit_stays_text(beir, tmp_path, run_json, capsys):
    rows = [{"text": "A cow."}, {"text": ""}, {"text": " An \x1b[31mowl."}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run_json("index", "bm25", tmp_path / "a.jsonl", "--output", tmp_path / "rows")
    [hit] = run_json("search", tmp_path / "rows", "31mowl")
    assert (Path(hit["source"]).name, hit["record"], hit["start"], hit["end"]) == ("a.jsonl", "3", 1, 13)
    assert main(["search", str(tmp_path / "rows"), "31mowl"]) == 0
    assert "\x1b" not in capsys.readouterr().out
    assert run_json("search", tmp_path / "rows", "a zebra") == []
    assert [hit.record for hit in build_index("bm25", beir, tmp_path / "beir").search("hooting")] == ["hoots"]


def test_stray_files_are_left_out_and_named(tmp_path, capsys):
    folder = tmp_path / "docs"
    folder.mkdir()
    (folder / "package.json").write_text('{"name": "demo", "version": "1.0.0", "scripts": {"test": "zebra"}}')
    (folder / "token.json").write_text('{"key": "zebra"}')
    (folder / "broken.json").write_text("{ // A comment.\n}")
    (folder / "numbers.csv").write_text("x,y\n1,2\n3,4\n")
    (folder / "program").write_bytes(b"\x7fELF" + bytes(range(256)) * 9)
    (folder / "dangling.txt").symlink_to("gone.txt")
    (folder / "rows.jsonl").write_text('{"text": "An owl."}\n{broken\n{"text": "A zebra."}\n')
    (folder / "other").mkdir()
    (folder / "other/run.json").write_text('{"seed": 1}')
    (folder / "other/config.yaml").write_text("seed: 1")
    (folder / "other/notes.txt").write_text("Zebra notes.")
    hits = build_index("bm25", folder, tmp_path / "index").search("zebra")
    notes = capsys.readouterr().err
    assert sorted(hit.text for hit in hits) == ["A zebra.", "Zebra notes."]
    assert all(
        f"left out {folder / name}" in notes for name in ("package.json", "broken.json", "numbers.csv", "program")
    )
    assert "1 links that lead outside or nowhere" in notes
    assert "1 broken record(s)" in notes


def test_a_title_is_indexed_and_an_index_keeps_its_read_options(tmp_path, run_json):
    folder = tmp_path / "docs"
    folder.mkdir()
    (folder / os.fsdecode(b"caf\xe9.csv")).write_text("title,text,keeper\nZebra care,Feed it hay daily.,Ask for Ada\n")
    (folder / "notes.txt").write_text("Plain text has no fields.")
    [hit] = build_index("bm25", folder, tmp_path / "default").search("zebra")
    assert hit.text == "Zebra care\n\nFeed it hay daily."
    run_json("index", "bm25", folder, "--output", tmp_path / "index", "--field=keeper", "--field=text")
    run_json("index", "bm25", folder, "--output", tmp_path / "index")
    hits = open_index(tmp_path / "index").search("Ada fields")
    assert sorted(hit.text for hit in hits) == ["Ask for Ada\n\nFeed it hay daily.", "Plain text has no fields."]


def test_an_index_keeps_the_prefixes_that_it_was_given(finished, tmp_path, run_json):
    source = write_records(tmp_path / "a.jsonl", ["An owl hoots."])
    output = tmp_path / "index"
    run_json("index", finished.folder, source, "--output", output, "--query-prefix=cat ", "--document-prefix=dog ")
    assert run_json("index", finished.folder, source, "--output", output)["embedded"] == 0
    query, document = load(finished).embed(["cat owl", "dog An owl hoots."])
    cosine = query @ document / np.linalg.norm(query) / np.linalg.norm(document)
    assert open_index(output).search("owl", mode="dense")[0].score == pytest.approx(cosine, abs=1e-5)
    with pytest.raises(InputError, match="other prefixes"):
        build_index(finished, source, output, document_prefix="")


def test_an_index_gives_documents_the_prompt_that_is_named_passage(finished, tmp_path):
    source = write_records(tmp_path / "a.jsonl", ["An owl hoots."])
    model = replace(load(finished).pretrained, pooling=Pooling(other_prompts={"passage": "dog "}))
    export(model, str(tmp_path / "model"))
    [hit] = build_index(tmp_path / "model", source, tmp_path / "index").search("dog An owl hoots.", mode="dense")
    assert hit.score == pytest.approx(1, abs=1e-5)


def test_evaluate_ranks_long_documents_as_their_index_does(finished, tmp_path, run_json):
    documents = {str(number): "\n\n".join(sentences(9, number)) for number in range(8)}
    queries = {f"q{number}": text.split("\n\n")[-1] for number, text in documents.items()}
    judged = write_beir(tmp_path / "set", queries, documents, {f"q{number}": [number] for number in documents})
    index = build_index(finished, judged, tmp_path / "index")

    def ndcg(mode):
        gains = []
        for number, query in enumerate(queries.values()):
            ranking = list(dict.fromkeys(hit.record for hit in index.search(query, 99, mode=mode)))
            gains.append(1 / np.log2(2 + ranking.index(str(number))))
        return np.mean(gains)

    scores = run_json("evaluate", finished.folder, f"data.validation={judged}")
    assert (scores["ndcg@10"], scores["hybrid_ndcg@10"]) == pytest.approx((ndcg("dense"), ndcg(None)))
    cut = run_json("evaluate", finished.folder, f"data.validation={judged}", "max_length=64")
    assert cut["ndcg@10"] < scores["ndcg@10"]


def test_mistakes_are_named_and_nothing_is_lost(folder, tmp_path, capsys):
    index = tmp_path / "index"
    other = tmp_path / "other.txt"
    size = len(build_index("bm25", folder, index))
    other.write_text("An owl.")
    (tmp_path / "blank.txt").write_text(" \n")
    for arguments, message in [
        (("index", "bm25", folder, "--output", folder), "neither empty nor an index"),
        (("index", "bm25", other, "--output", index), "would drop"),
        (("index", "bm25", tmp_path / "blank.txt", "--output", tmp_path / "empty"), "has no text"),
        (("index", "bm25", tmp_path / "typo", "--output", index), "no such file"),
        (("index", "bm25", tmp_path / "typo", "--output", tmp_path / "new"), "no such file"),
        (("index", tmp_path / "typo", folder, "--output", tmp_path / "new"), "no such file"),
        (("index", "bm25", folder, "--output", index, "--language=en-GB"), "language must be one of"),
        (("search", folder, "owl"), "is not an index"),
        (("search", index, " "), "not empty"),
        (("search", index, "owl", "--top-k=0"), "at least 1"),
        (("search", index, "owl", "--mode=dense"), "without a model"),
    ]:
        assert main(list(map(str, arguments))) == 2
        assert message in capsys.readouterr().err
    with filelock.FileLock(index / indexing.LOCK), pytest.raises(InputError, match="another process"):
        build_index("bm25", folder, index)
    assert len(open_index(index)) == size
    assert not (tmp_path / "new").exists()


def test_an_update_keeps_the_options_of_one_that_ended_just_before_it_took_the_lock(tmp_path, monkeypatch):
    source = write_records(tmp_path / "a.jsonl", [{"text": "An owl.", "note": "A zebra."}])
    locked = indexing._locked

    def after_another_update(folder):
        monkeypatch.setattr(indexing, "_locked", locked)
        build_index("bm25", source, folder, field="note")
        return locked(folder)

    monkeypatch.setattr(indexing, "_locked", after_another_update)
    index = build_index("bm25", source, tmp_path / "index")
    assert [hit.text for hit in index.search("owl zebra")] == ["A zebra."]


def test_a_search_takes_its_model_from_the_hubs_cache_without_a_request(finished, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    root = tmp_path / "models--team--model"
    commit = "a" * 40
    load(finished).export(root / "snapshots" / commit)
    (root / "snapshots" / commit / ".gitattributes").touch()  # A download of the whole repository.
    (root / "refs").mkdir()
    (root / "refs/main").write_text(commit)
    expected = build_index("team/model", folder, tmp_path / "index").search(QUERY)
    download = huggingface_hub.hf_hub_download
    revisions = set()

    def recording(*arguments, revision):
        revisions.add(revision)
        return download(*arguments, revision=revision)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", recording)
    assert open_index(tmp_path / "index").search(QUERY) == expected
    assert revisions <= {commit}
