import numpy as np
import pytest
import tokenizers
from tokenizers import models, pre_tokenizers

from helpers import sentences, tokenizer_of
from jax_mlm import InputError
from jax_mlm.hub.repository import Repository
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.utils.storage import Path

LETTERS = [*"abcdefghijklmnopqrstuvwxyz<>/[]", *"我们喜欢猫"]


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    path = Path(tmp_path_factory.mktemp("wordpiece")) / "vocab.txt"
    path.write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *(f"##{x}" for x in LETTERS)]))
    special = ["<pad>", "</s>", "<unk>", "<mask>", "<s>"]
    unigram = tokenizers.Tokenizer(
        models.Unigram([(x, 0.0) for x in special] + [(x, -3.0) for x in ["▁", *LETTERS]], 2)
    )
    unigram.add_special_tokens(special)
    unsplit = tokenizers.Tokenizer.from_str(unigram.to_str())
    unigram.pre_tokenizer = pre_tokenizers.Metaspace()
    unsplit.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    trained = tokenizer_of(sentences(50), 400)
    return {
        "wordpiece": Repository(str(path)).tokenizer(),
        "bytes": trained,
        "metaspace": Tokenizer(unigram),
        "unsplit": Tokenizer(unsplit),
    }


def words(tokenizer, text):
    [(ids, starts)] = tokenizer.encode_documents([text])
    assert starts[0]
    pieces = [tokenizer.decode(word) for word in np.split(ids, np.flatnonzero(starts)[1:])]
    return [piece.replace("▁", "").replace(" ", "") for piece in pieces]


@pytest.mark.parametrize("kind", ["wordpiece", "bytes", "metaspace", "unsplit"])
def test_words_are_whole_and_unspaced_text_is_never_one(kinds, kind):
    assert words(kinds[kind], "quizzical zebras jump") == ["quizzical", "zebras", "jump"]
    assert words(kinds[kind], "我们喜欢猫") == list("我们喜欢猫")


@pytest.mark.parametrize("kind", ["wordpiece", "bytes", "metaspace"])
def test_literal_control_strings_are_text(kinds, kind):
    text = "a[MASK]b</s><mask>[SEP]" if kind != "metaspace" else "a</s>b<mask>"
    [(ids, starts)] = kinds[kind].encode_documents([text])
    assert len(ids) == len(starts)
    assert not set(ids) & set(kinds[kind].vocabulary.special)
    assert "".join(words(kinds[kind], text)).lower() == text.lower()


@pytest.mark.parametrize("kind", ["wordpiece", "bytes", "metaspace"])
def test_a_long_text_is_encoded_in_pieces_with_the_same_result(kinds, kind, monkeypatch):
    texts = [" ".join(sentences(20)), "", "a cat"]
    expected = kinds[kind].encode_documents(texts), kinds[kind].encode(texts)
    monkeypatch.setattr("jax_mlm.text.tokenizer.PIECE", 40)
    np.testing.assert_equal((kinds[kind].encode_documents(texts), kinds[kind].encode(texts)), expected)


def test_a_trained_tokenizer_is_lossless_and_survives_saving(kinds, tmp_path):
    kinds["bytes"].save(Path(tmp_path))
    loaded = Repository(str(tmp_path)).tokenizer()
    text = " Ünïcode\t 猫 😀\n"
    assert loaded.vocabulary == kinds["bytes"].vocabulary
    assert loaded.fingerprint == kinds["bytes"].fingerprint
    assert loaded.decode(loaded.encode_documents([text])[0][0]) == text
    assert (loaded.vocabulary.prefix, loaded.vocabulary.suffix, len(loaded.vocabulary.sentinels)) == ((1,), (2,), 100)


def test_sentinels_are_found_by_name_after_tokens_are_added(kinds):
    backend = tokenizers.Tokenizer.from_str(kinds["metaspace"].backend.to_str())
    backend.add_special_tokens(["<extra_id_1>", "<extra_id_0>"])
    backend.add_tokens(["newword"])
    size = backend.get_vocab_size()
    assert Tokenizer(backend).vocabulary.sentinels == (size - 2, size - 3)


def test_what_is_no_tokenizer_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"no tokenizer\.json"):
        Repository(str(tmp_path)).tokenizer()
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(InputError, match="is not a tokenizer"):
        Repository(str(tmp_path)).tokenizer()


def test_a_vocab_file_gets_its_added_tokens_and_no_other_algorithm(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na")
    (tmp_path / "added_tokens.json").write_text('{"covid19": 6}')
    assert Repository(str(tmp_path)).tokenizer().backend.encode("a COVID19").ids == [2, 5, 6, 3]
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertJapaneseTokenizer"}')
    with pytest.raises(InputError, match="BertJapaneseTokenizer"):
        Repository(str(tmp_path)).tokenizer()
