"""Nothing runs that the caller did not name, and nothing that we store or publish gives a user's secrets away."""

import json
import os
import random
import shutil
import stat
import sys
from itertools import combinations
from pathlib import Path

import pytest
import yaml

from helpers import arguments, pieces, sentences, settings, tokenizer_of
from jax_mlm import InputError, build_index, train
from jax_mlm.cli.main import main
from jax_mlm.data import Source, open_source
from jax_mlm.text.new_tokens import with_new_tokens
from jax_mlm.text.tokenizer import read_tokenizer
from jax_mlm.utils import Silent

PASSWORD = "Xylqzvjpfgh"
KEY = "AIzaSyDqjxkvBwZpfGhUcRtnLemYoiQsXdaWbKJ"


def learned(tokenizer):
    """The longest run of either secret that is in one token."""
    tokens = " ".join(tokenizer.backend.get_vocab())
    longest = 0
    for secret in (PASSWORD, KEY):
        for start, stop in combinations(range(len(secret) + 1), 2):
            if secret[start:stop] in tokens:
                longest = max(longest, stop - start)
    return longest


@pytest.mark.parametrize(("repeats", "copies"), [(1, 1), (2000, 1), (1, 9)], ids=["once", "in one long text", "copied"])
def test_a_trained_tokenizer_does_not_learn_what_one_document_says(repeats, copies, tmp_path, run_json):
    secret = f"The password is {PASSWORD} and the key {KEY} today. " * repeats
    (tmp_path / "a.txt").write_text("\n".join([*sentences(100), *[secret] * copies]))
    overrides = settings(tmp_path / "a.txt", tmp_path / "run", model__vocab_size=4096, data__holdout=0)
    tokenizer = read_tokenizer(Path(run_json("prepare", *arguments(overrides))["tokenizer"]))
    assert learned(tokenizer) <= 2
    assert len(tokenizer.encode([" kitchen"])[0]) == 1


def test_added_tokens_come_from_several_documents():
    texts = [f"Patient {number} has hepatitis." for number in range(3)] + [f"{PASSWORD} {KEY} " * 50]
    tokenizer = with_new_tokens(tokenizer_of(sentences(20), 400), pieces(texts), 200)
    assert learned(tokenizer) <= 2
    assert len(tokenizer.encode([" hepatitis"])[0]) == 1


def test_rare_tokens_give_way_to_common_ones():
    draws = random.Random(0)
    words = ["".join(draws.choices("abcdefgh", k=5)) for _ in range(200)]
    texts = [" ".join(draws.choices(words, k=20)) for _ in range(100)]
    assert tokenizer_of([*texts, f"{PASSWORD} " * 999], 500).vocabulary.size == 500


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_an_index_reads_a_folder_as_its_owner_sees_it(tmp_path, capsys):
    folder = tmp_path / "project"
    key = "-----BEGIN OPENSSH PRIVATE KEY-----\nsecret"
    unread = ("credentials", "sub/credentials", "sub/draft.txt", "build/a.txt", "node_modules/a/README.md", "env/a.txt")
    write_files(folder, dict.fromkeys([*unread, ".git/HEAD", "a.xlsx", "b.xlsx", "../outside/a.txt"], "secret"))
    write_files(folder, {".gitignore": "credentials\nbuild/\n", "sub/.gitignore": "draft.*", "env/pyvenv.cfg": ""})
    write_files(folder, {"id_rsa": key, "notes.txt": "No secret here."})
    links = {"out.txt": "../outside/a.txt", "out": "../outside", "alias.txt": "credentials", "same.txt": "notes.txt"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    for number, source in enumerate([folder, f"{folder}/**/*.txt"]):
        hits = build_index("bm25", source, tmp_path / f"index{number}").search("secret")
        assert sorted(Path(hit.source).name for hit in hits) == ["notes.txt", "same.txt"]
    notes = capsys.readouterr().err.splitlines()
    counts = ("4 ignored by git", "3 links that lead outside", "2 with installed packages", "2 .xlsx", "3 hidden")
    assert all(count in notes[0] for count in counts)
    assert "id_rsa: it is a private key" in notes[1]

    with pytest.raises(InputError, match=r"2 ignored by git.*\.ignore"):  # The repository's rules hold in its folders.
        build_index("bm25", folder / "sub", tmp_path / "none")
    assert len(build_index("bm25", folder / "build", tmp_path / "named")) == 1  # An ignored folder that is named.
    write_files(folder, {"sub/.ignore": "!*"})
    assert len(build_index("bm25", folder / "sub", tmp_path / "all")) == 2
    assert folder / "build/a.txt" in map(Path, open_source(Source(str(folder)), Silent()).files)  # Training reads it.


def shared_files(folder):
    return [path for path in (folder, *folder.rglob("*")) if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)]


@pytest.mark.parametrize(("private", "mode"), [("docs/a.txt", 0o600), ("docs", 0o700), ("docs/a.txt", 0o644)])
def test_what_is_stored_is_no_more_readable_than_its_source(private, mode, tmp_path, run_json):
    earlier = os.umask(0o022)
    write_files(tmp_path, {"docs/a.txt": "\n".join(sentences(30))})
    (tmp_path / private).chmod(mode)
    build_index("bm25", tmp_path / "docs", tmp_path / "index")
    overrides = settings(tmp_path / "docs", tmp_path / "run", data__cache_dir=str(tmp_path / "cache"))
    prepared = run_json("prepare", *arguments(overrides))
    os.umask(earlier)
    for folder in (tmp_path / "index", Path(prepared["caches"][0]), Path(prepared["tokenizer"])):
        assert bool(shared_files(folder)) == (mode == 0o644)


@pytest.fixture
def trap(tmp_path, monkeypatch):
    """A module in the current folder, which a stranger's files name."""
    (tmp_path / "trap.py").write_text("")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield "trap"
    assert "trap" not in sys.modules


def test_a_runs_own_config_imports_no_plugin(finished, trap, tmp_path):
    config = shutil.copytree(finished.folder, tmp_path / "run") / "config.yaml"
    stored = yaml.safe_load(config.read_text())
    config.write_text(yaml.safe_dump(stored | {"plugins": [trap], "objective": {"kind": "theirs"}}))
    with pytest.raises(InputError, match="--plugin MODULE"):
        train(config)


def test_a_tfds_folder_imports_no_module(trap, tmp_path, capsys):
    features = {"pythonClassName": f"{trap}.Feature", "jsonFeature": {"json": "{}"}}
    write_files(tmp_path, {"set/dataset_info.json": '{"name": "set"}', "set/features.json": json.dumps(features)})
    assert main(["prepare", "data.train=set"]) == 2
    assert "--plugin trap" in capsys.readouterr().err


def test_a_tokenizer_of_two_documents_does_not_learn_what_a_few_lines_say():
    secret = "".join(f"connect to db{number} with password {PASSWORD}\n" for number in range(4))
    tokenizer = tokenizer_of([secret, "\n".join(sentences(400))], 4096)
    assert learned(tokenizer) <= 2
    assert len(tokenizer.encode([" kitchen"])[0]) == 1


def test_an_index_holds_no_key_or_password_from_within_a_file(tmp_path):
    block = f"-----BEGIN RSA PRIVATE KEY-----\n{KEY}\n-----END RSA PRIVATE KEY-----"
    notes = f"Log in with this key:\n\n```\n{block}\n```\n\nThen restart the server."
    files = {
        "notes.md": notes,
        "form.html": f"<h3><button>How do refunds work?</button></h3><input type=password value={PASSWORD}>",
        "faq.csv": f"question,answer,secret\nIs it open today?,From nine to five.,{PASSWORD}\nWho am I?,A guest.,x\n",
    }
    write_files(tmp_path / "docs", files)
    index = build_index("bm25", tmp_path / "docs", tmp_path / "index")
    assert not index.search(KEY)
    assert not index.search(PASSWORD)
    assert index.search("restart")[0].end == len(notes)
    assert "How do refunds work?" in index.search("refund")[0].text
    assert index.search("nine")[0].text == "Is it open today?\n\nFrom nine to five."


def test_an_index_leaves_out_what_the_user_ignores_in_every_repository(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("HOME", str(tmp_path))
    files = {"config/git/ignore": "local-*", "repo/.git/HEAD": "", "repo/local-a.md": "tax", "repo/b.md": "tax law"}
    write_files(tmp_path, files)
    assert [hit.text for hit in build_index("bm25", tmp_path / "repo", tmp_path / "index").search("tax")] == ["tax law"]
